"""Small ONNX graphs for the compiler's tests, written by hand or drawn at random."""

import functools
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from pidnet_deploy import load_model
from pidnet_deploy.compiler.from_onnx import from_onnx

WIDTHS = (1, 2, 5, 8, 12, 16, 20, 24, 32, 37, 48)


class Map(NamedTuple):
    name: str
    channels: int
    stride: int  # 0 for a map of one pixel


@functools.cache
def _any_card():
    return load_model("random").card


class GraphWriter:
    """Each method appends nodes with seeded weights. The last map made is the graph's output."""

    def __init__(self, seed=0, size=None, *, byte_image=False):
        self.rng, self.size = np.random.default_rng(seed), size
        self.graph = onnx.GraphProto(name="test")
        shape = ["batch", *(size or ("height", "width")), 3]
        self.graph.input.append(helper.make_tensor_value_info("image", TensorProto.UINT8, shape))
        if byte_image:
            x = self.node("DequantizeLinear", "image", np.float32(1 / 64), np.uint8(128))
        else:
            x = self.node("Cast", "image", to=TensorProto.FLOAT)
            x = self.node("Sub", x, np.float32([123.5, 116, 104]))
        self._image_scale = 1 if byte_image else 1 / 64
        self.image = self.last = Map(self.node("Transpose", x, perm=[0, 3, 1, 2]), 3, 1)

    def node(self, kind, *inputs, outputs=1, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str | Map):
                name = f"constant{len(self.graph.initializer)}"
                self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
                value = name
            names.append(getattr(value, "name", value))
        name = f"{kind.lower()}{len(self.graph.node)}"
        results = [name, *(f"{name}.{n}" for n in range(1, outputs))]
        self.graph.node.append(helper.make_node(kind, names, results, name, **attributes))
        return results if kind == "Split" else name

    def map(self, kind, *inputs, channels=None, stride=None, **attributes):
        maps = [x for x in inputs if isinstance(x, Map)]
        channels = channels or max(x.channels for x in maps)
        stride = max(x.stride for x in maps) if stride is None else stride
        self.last = Map(self.node(kind, *inputs, **attributes), channels, stride)
        return self.last

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def conv(self, x, outputs, size=3, stride=1, group=1, *, int8=False, dilation=1, **attributes):
        weights = self.normal(outputs, x.channels // group, size, size)
        weights *= (self._image_scale if x is self.image else 1) / weights[0].size ** 0.5
        if int8:
            scales = np.abs(weights).max((1, 2, 3)) / 63
            integers = np.rint(weights / scales[:, None, None, None]).astype(np.int8)
            weights = self.node(
                "DequantizeLinear", integers, scales, 0 * scales.astype("i1"), axis=0
            )
        form = {"strides": [stride] * 2, "pads": [size // 2 * dilation] * 4, "group": group}
        form |= {"dilations": [dilation] * 2} | attributes
        inputs = x, weights, self.normal(outputs) / 4
        return self.map("Conv", *inputs, channels=outputs, stride=x.stride * stride, **form)

    def quantize(self, x, scale=1 / 32, zero=np.uint8(120)):  # noqa: B008
        integers = self.node("QuantizeLinear", x, np.float32(scale), zero)
        return self.map("DequantizeLinear", x._replace(name=integers), np.float32(scale), zero)

    def resize(self, x, like, **attributes):
        size = self.node("Shape", like, start=2)
        sizes = self.node("Concat", self.node("Shape", x, end=2), size, axis=0)
        attributes = {"mode": "linear"} | attributes
        return self.map("Resize", x, "", "", sizes, stride=like.stride, **attributes)

    def pool(self, x, window, stride, **attributes):
        if not window:
            return self.map("GlobalAveragePool", x, stride=0)
        form = {"kernel_shape": [window] * 2, "strides": [stride] * 2, "pads": [window // 2] * 4}
        form |= {"count_include_pad": 1} | attributes
        return self.map("AveragePool", x, stride=x.stride * stride, **form)

    def sum(self, x):
        return self.map("ReduceSum", x, np.int64([1]), channels=1)

    def split(self, x, *widths):
        names = self.node("Split", x, np.int64(widths), outputs=len(widths), axis=1)
        return [Map(name, width, x.stride) for name, width in zip(names, widths, strict=True)]

    def concat(self, *maps):
        return self.map("Concat", *maps, channels=sum(x.channels for x in maps), axis=1)

    def finish(self, output=None):
        """Return the graph and a card that fits it."""
        output, graph = output or self.last, onnx.GraphProto()
        graph.CopyFrom(self.graph)
        graph.output.append(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, None))
        classes = tuple(map(str, range(output.channels)))
        card = replace(
            _any_card(),
            classes=classes,
            palette=((0, 0, 0),) * len(classes),
            size=self.size,
            output_stride=output.stride,
        )
        return graph, card

    def read(self):
        return from_onnx(self.finish()[0])


def random_graph(seed, *, steps=10, int8=False, size=None):
    """Return a graph of every operator that the compiler takes, in any order and at any width."""
    writer = GraphWriter(seed, size, byte_image=int8 and seed % 2)
    rng = writer.rng

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def conv(x, outputs=None, size=None, stride=None, group=1):
        integer = int8 and rng.random() < 0.8
        if integer and x is not writer.image:
            x = writer.quantize(x, zero=pick(np.uint8(120), np.uint8(0), np.int8(0)))
        form = size or pick(1, 3), stride or pick(1, 1, 2), group
        return writer.conv(
            x, outputs or pick(*WIDTHS), *form, int8=integer, dilation=pick(1, 1, 1, 2, 5)
        )

    def partner(x, channels=None):
        """Return an earlier map at the size of `x`."""
        other = pick(*maps)
        if channels not in (None, other.channels):
            other = conv(other, channels, 1, 1)
        return other if other.stride == x.stride else writer.resize(other, x)

    def grouped(x):
        group = pick(*(n for n in range(1, x.channels + 1) if x.channels % n == 0))
        return conv(x, group * pick(1, 1, 3, *[10] * (group < 5)), group=group)

    def split(x):
        if x.channels < 3:
            return x
        first = int(rng.integers(1, x.channels))
        maps.extend(writer.split(x, first, x.channels - first))
        return pick(*maps[-2:])

    def binary(x, other):
        return writer.map(pick("Add", "Sub", "Mul"), *pick((x, other), (other, x)))

    def gate(x, share):
        return binary(x, writer.map("Sigmoid", share))

    changes = (
        conv,
        grouped,
        split,
        split,
        lambda x: writer.map(pick("Relu", "Sigmoid"), x),
        lambda x: writer.map(pick("HardSwish", "HardSigmoid", "LeakyRelu"), x),
        lambda x: conv(x, x.channels, pick(3, 5), group=x.channels),
        lambda x: binary(x, pick(writer.normal(), writer.normal(1, x.channels, 1, 1))),
        lambda x: binary(x, partner(x, x.channels)),
        lambda x: gate(x, writer.sum(partner(x))),
        lambda x: gate(x, partner(x, 1)),
        lambda x: gate(x, conv(writer.pool(x, 0, 1), x.channels, 1, 1)),
        lambda x: writer.concat(*(partner(x) for _ in range(pick(1, 2))), x),
        lambda x: writer.pool(x, pick(3, 5), pick(1, 2)),
        lambda x: writer.resize(x, pick(*maps)),
        lambda x: writer.map("Mul", writer.sum(x), np.float32(1 / x.channels)),
    )
    maps = [conv(writer.image, stride=pick(1, 2, 2))]
    for _ in range(steps):
        x = maps[-1] if rng.random() < 0.8 else pick(*maps)
        maps.append(conv(x) if x.channels > 64 else pick(*changes)(x))
    return writer.finish(maps[-1] if maps[-1].channels <= 256 else conv(maps[-1]))


def random_images(size, count=1):
    return np.random.default_rng(0).integers(0, 256, (count, *size, 3), np.uint8)


def run_onnxruntime(graph, images):
    """Return the NCHW output, computed node by node."""
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(
        None, {"image": images}
    )[0]


def assert_close(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * max(np.abs(expected).max(), 1)


def assert_close_but_for_rounding(found, expected):
    """A value next to a boundary may round to the other byte, and an addend may not be rounded."""
    assert found.shape == expected.shape
    assert np.abs(found - expected).mean() <= 0.02 * max(np.abs(expected).mean(), 1)
    assert_close(found, expected, 0.1)
