"""One small graph for each kernel and each way of reading a map, at odd widths."""

import numpy as np

from tests.compiler.graphs import GraphWriter


def _stem(w):
    return w.conv(w.map("Relu", w.conv(w.image, 12, stride=2)), 20, stride=2)


def _residual(w):
    x = w.conv(w.image, 37, 1)
    return w.map("Relu", w.map("Add", w.conv(w.map("Relu", w.conv(x, 5)), 37), x))


def _attention(w):
    detail = w.conv(w.image, 20, stride=2)
    value, key = w.split(w.conv(detail, 32, 1, 2), 20, 12)
    product = w.map("Mul", w.conv(detail, 12, 1), w.resize(key, detail))
    share = w.map("Sigmoid", w.sum(product))
    return w.map("Add", detail, w.map("Mul", share, w.resize(value, detail)))


def _sum_of_24_of_32(w):
    return w.sum(w.split(w.conv(w.image, 32), 24, 8)[0])


def _pyramid(w):
    x = w.conv(w.image, 5, stride=2)
    pooled = [w.resize(w.pool(x, *form), x) for form in ((3, 1), (5, 2), (17, 8), (0, 1))]
    return w.conv(w.map("Mul", w.concat(*pooled), w.normal(20, 1, 1)), 8, group=4)


def _gates(w):
    x = w.conv(w.image, 20, 1, 2)
    by_channel = w.map("Mul", x, w.map("Sigmoid", w.conv(w.pool(x, 0, 1), 20, 1)))
    return w.map("Mul", by_channel, w.conv(x, 1))


def _any_size(w):
    x = w.conv(w.image, 3, 1)
    sizes = w.node("Concat", w.node("Shape", x, end=2), np.int64([7, 40]), axis=0)
    return w.concat(
        w.image, w.resize(w.conv(w.map("Resize", x, "", "", sizes, mode="linear"), 2), x)
    )


def _resnet_stem(w):
    x = w.conv(w.image, 12, 7, 2)
    pooled = w.map("MaxPool", x, stride=4, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return w.map("Add", x, w.resize(w.conv(pooled, 12, 5), x, mode="nearest", **rule))


def _mobile(w):
    x = w.map("HardSwish", w.conv(w.image, 20, stride=2, dilation=2))
    x = w.map("Clip", w.conv(x, 20, 5, group=20, dilation=2), np.float32(0), np.float32(1))
    x = w.conv(x, 20, stride=2, group=20)
    gate = w.map("HardSigmoid", w.conv(w.pool(x, 0, 1), 20, 1), alpha=1 / 6)
    x = w.map("Mul", w.map("Mul", x, w.map("Sigmoid", x)), gate)
    return w.map("LeakyRelu", w.map("Mul", w.map("HardSigmoid", x), x), alpha=0.1)


def _atrous(w):
    x = w.conv(w.image, 16, 1)
    branches = [w.conv(x, 5, dilation=rate) for rate in (2, 12)]
    small = w.conv(x, 5, stride=2, dilation=36)
    return w.concat(*branches, w.resize(small, x, coordinate_transformation_mode="align_corners"))


def u_net(size, int8=False):
    """Return the operators that need a fixed size."""
    w = GraphWriter(size=size)
    x, window = w.conv(w.image, 5), {"kernel_shape": [2, 2], "strides": [2, 2], "stride": 2}
    x = w.quantize(x) if int8 else x
    deep = w.conv(w.concat(*(w.map(kind, x, **window) for kind in ("MaxPool", "AveragePool"))), 12)
    deep = w.quantize(deep) if int8 else deep
    up = w.map("DepthToSpace", deep, blocksize=2, channels=3, stride=1)
    return w.finish(w.concat(x, w.resize(up, x)))


CASES = {
    "depthwise convs and activations": _mobile,
    "dilated convs and aligned corners": _atrous,
    "large convs, max pooling and nearest resizing": _resnet_stem,
    "stem": _stem,
    "residual": _residual,
    "attention": _attention,
    "sum of 24 of 32 channels": _sum_of_24_of_32,
    "pyramid": _pyramid,
    "gates": _gates,
    "any size": _any_size,
}


def case_graph(name):
    writer = GraphWriter()
    return writer.finish(CASES[name](writer))
