"""The end of the graph: from the logits to a mask or to probabilities, in FP32."""

import numpy as np
import onnx

from pidnet_deploy.artifacts.card import Card, Shape, Size
from pidnet_deploy.artifacts.onnx_file import IMAGE, LOGITS, declare
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.graph import UseDef
from pidnet_deploy.imaging.reference import taps

_STRIP_ROWS = 64


def add_outputs(model: onnx.ModelProto, card: Card, *, strips: bool = True) -> None:
    """Complete a graph that ends at the logits, and give it its card.

    With `strips` and a fixed size, a mask is made a few rows at a time. That takes more nodes, and
    never holds the scores at full size.
    """
    builder = Builder(model.graph)
    if card.output == "probabilities":
        builder.op("Softmax", "probabilities", _upsample(builder, card, card.size), axis=1)
    elif card.output == "mask":
        if strips and card.size:
            classes = _argmax_by_strip(builder, card, card.size)
        else:
            classes = _argmax(builder, _upsample(builder, card, card.size))
        builder.op("Cast", "mask", classes, to=onnx.TensorProto.UINT8)
    declare(model, card)


def largest_tensor(card: Card, shape: Shape) -> int:
    """Count the values in the largest tensor of scores, when outputs are added by default."""
    batch, height, width = shape
    if card.output == "logits":
        height, width = card.logits_size((height, width))
    elif card.output == "mask" and card.size:
        height = max(card.logits_size(card.size)[0], min(height, _STRIP_ROWS))
    return batch * len(card.classes) * height * width


def _upsample(builder: Builder, card: Card, size: Size | None) -> str:
    if size and card.batch:
        sizes = builder.integers("output.sizes", card.batch, len(card.classes), *size)
    elif size:
        sizes = builder.with_size("output", LOGITS, builder.integers("output.size", *size))
    else:
        # TensorRT lets nothing but a Cast read uint8, not even Shape.
        casts = (n.output[0] for n in UseDef(builder.graph).users[IMAGE] if n.op_type == "Cast")
        image_size = builder.op("Shape", "output.size", next(casts, IMAGE), start=1, end=3)
        sizes = builder.with_size("output", LOGITS, image_size)
    return builder.resize("output.up", LOGITS, sizes, align_corners=card.align_corners)


def _argmax(builder: Builder, scores: str) -> str:
    best = builder.op("ArgMax", "output.argmax", scores, axis=1, keepdims=0)
    # TensorRT makes uint8 only from floats.
    return builder.op("Cast", "output.classes", best, to=onnx.TensorProto.FLOAT)


def _argmax_by_strip(builder: Builder, card: Card, size: Size) -> str:
    """Upsample the width, then the height a strip at a time, so that scores stay in cache."""
    height = card.logits_size(size)[0]
    wide = _upsample(builder, card, (height, size[1]))
    rows_axis = builder.integers("output.rows", 2)
    strips = []
    for start in range(0, size[0], _STRIP_ROWS):
        top, bottom, share = (
            values[start : start + _STRIP_ROWS]
            for values in taps(height, size[0], align_corners=card.align_corners)
        )
        read = np.arange(top[0], bottom[-1] + 1)
        matrix = (read == top[:, None]) * (1 - share[:, None])
        matrix += (read == bottom[:, None]) * share[:, None]
        bounds = (builder.integers("output.bound", row) for row in (read[0], read[-1] + 1))
        band = builder.op("Slice", "output.band", wide, *bounds, rows_axis)
        scores = builder.op("MatMul", "output.up", builder.constant("output.taps", matrix), band)
        strips.append(_argmax(builder, scores))
    return builder.op("Concat", "output.strips", *strips, axis=1)
