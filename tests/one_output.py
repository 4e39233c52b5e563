"""A model whose head has one output: the packaged weights' road against the sky."""

import onnx
import safetensors.torch
from msgspec.structs import replace

from pidnet_deploy import load_model
from pidnet_deploy.artifacts.onnx_file import cut_at_logits, declare, parse_model
from tests.support import torch_logits


def state_dict():
    state = load_model("camvid").state_dict()
    return {
        k: v[3:4] - v[:1] if "head.scores.conv" in k and len(v) == 11 else v
        for k, v in state.items()
    }


def checkpoint(path):
    safetensors.torch.save_file({k: v.contiguous() for k, v in state_dict().items()}, path)
    return path


def logit(image):
    scores = torch_logits(load_model("camvid"), [image])[0]
    return scores[3:4] - scores[:1]


def as_released_in_0_2(exported, path):
    """Take the background out of an exported file, which leaves one class and one logit."""
    model, card = parse_model(exported.read_bytes(), exported)
    cut_at_logits(model)
    for tensor in model.graph.initializer:
        if tensor.name.startswith("head.scores.conv") and tensor.dims:
            row = onnx.numpy_helper.to_array(tensor)[1:]
            tensor.CopyFrom(onnx.numpy_helper.from_array(row, tensor.name))
    declare(model, replace(card, classes=("road",), palette=((1, 2, 3),), output="logits"))
    onnx.save(model, path)
    return path
