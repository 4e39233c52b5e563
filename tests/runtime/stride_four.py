"""A network that is not PIDNet: one conv with stride 4, whose mask has unaligned corners."""

import json

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn import functional

from pidnet_deploy.imaging import reference
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.placement import Placement

SIZE, LOGITS_SIZE = (50, 70), (13, 18)
_WEIGHT = np.random.default_rng(0).normal(size=(5, 3, 3, 3)).astype(np.float32)
_WEIGHT -= _WEIGHT.mean((1, 2, 3), keepdims=True)  # so that brightness favours no class
_WEIGHT /= 255
_CARD = {
    "format_version": 2,
    "architecture": "conv",
    "variant": "custom",
    "title": "Conv",
    "config": {"width": 5},
    "output_stride": 4,
    "align_corners": False,
    "classes": [*"abcde"],
    "palette": [[n, n, n] for n in range(5)],
    "size": SIZE,
    "batch": 1,
    "precision": "fp32",
    "output": "logits",
    "weights": {"name": "conv", "sha256": "0" * 64},
}


def write(path, **changes):
    """Write the ONNX file. A change to None leaves that key out of its card."""
    nodes = [
        helper.make_node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["planes", "weight"], ["logits"], strides=[4, 4], pads=[1] * 4),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.UINT8, [1, *SIZE, 3])
    scores = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 5, *LOGITS_SIZE])
    weight = numpy_helper.from_array(_WEIGHT, "weight")
    graph = helper.make_graph(nodes, "conv", [image], [scores], [weight])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    card = {key: value for key, value in (_CARD | changes).items() if value is not None}
    helper.set_model_props(model, {"pidnet_card": json.dumps(card)})
    onnx.save(model, path)
    return path


def network(image):
    planes = torch.tensor(image).permute(2, 0, 1)[None].float()
    return functional.conv2d(planes, torch.tensor(_WEIGHT), stride=4, padding=1)[0].numpy()


def assert_right(mask, image):
    """Compare with the reference, and show that alignment makes a difference."""
    placement = Placement.fit(image.shape[:2], SIZE)
    scores = network(reference.preprocess(Frame.of(image), placement))
    assert (mask == reference.mask(scores, placement, align_corners=False)).mean() > 0.995
    assert (mask == reference.mask(scores, placement, align_corners=True)).mean() < 0.95
