"""From weights to a checked ONNX file."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, PACKAGED, Card, Output, Size
from pidnet_deploy.artifacts.classes import ClassList, read_classes, rename_classes
from pidnet_deploy.artifacts.other_formats import torchscript_card
from pidnet_deploy.conversion.foreign.normalisation import Stated, refuse_for_checkpoints
from pidnet_deploy.core.errors import PidnetError, check_choice
from pidnet_deploy.core.files import Kind, PathLike, output_path, read_bytes, write_bytes
from pidnet_deploy.core.limits import check_size, checked_size
from pidnet_deploy.data.dataset import Dataset
from pidnet_deploy.models import build_model, check_model
from pidnet_deploy.models.named import locate, remember

if TYPE_CHECKING:
    from pidnet_deploy.conversion.foreign.original import Original
    from pidnet_deploy.models.network import Network

Format = Literal["onnx", "plain-onnx", "torchscript", "ncnn"]
_ENDINGS = {
    "onnx": ".onnx",
    "plain-onnx": ".plain.onnx",
    "torchscript": ".torchscript",
    "ncnn": ".param",
}
_MAX_ELEMENTS = 2**31 - 1  # of one tensor, in TensorRT


@dataclass(frozen=True)
class Exported:
    """A written file. It can be passed wherever a path can."""

    path: Path
    card: Card
    error: float  # of the worst class's logits against the original's, relative; before INT8

    def __fspath__(self) -> str:
        return str(self.path)


def export_onnx(
    weights: PathLike | Network = PACKAGED,
    path: PathLike | None = None,
    *,
    variant: str | None = None,
    classes: ClassList | None = None,
    size: Size | Literal["dynamic"] | None = None,
    batch_size: int | Literal["dynamic"] = 1,
    precision: Literal["fp32", "fp16", "int8"] = "fp32",
    calib: PathLike | Dataset | None = None,
    bits: int | None = None,
    tensorrt: bool = False,
    output: Output | None = None,
    format: Format = "onnx",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    progress: bool = False,
) -> Exported:
    """Fuse, convert, simplify and check a model, and then write it.

    Args:
        weights: A checkpoint, a weights name, a model from `load_model`, or an ONNX file from
            other tools, with float NCHW in and class scores out.
        path: The file to write; by default named after the network, such as `pidnet_s.onnx`.
        variant: As for `load_model`.
        classes: As for `load_model`.
        size: (height, width); by default the weights' own, or 1024x2048.
        batch_size: The number of images in one call.
        precision: The arithmetic inside the graph. Its input and outputs do not change.
        calib: For INT8, a folder of images like those that the model will see.
        bits: The depth of the data in those images, if they are 16-bit files.
        tensorrt: Write INT8 in TensorRT's form, for builders other than `build_engine`.
        output: What the graph computes beside the logits; by default the mask.
        format: The others are for other runtimes: normalised float NCHW in, and logits out.
        mean: For such an ONNX file, the mean that it expects of RGB pixels from 0 to 1.
        std: And their std.
        bgr: It reads BGR. The mean and the std are still given in RGB order.
        progress: Show bars on stderr.
    """
    check_choice("precision", precision, ("fp32", "fp16", "int8"))
    check_choice("format", format, get_args(Format))
    output = output or ("mask" if format == "onnx" else "logits")
    check_choice("output", output, get_args(Output))
    if format != "onnx" and (precision, output) != ("fp32", "logits"):
        raise PidnetError(f"{format} is FP32 and ends at the logits; its own tools can quantise it")
    if format == "ncnn" and (size == "dynamic" or batch_size != 1):
        raise PidnetError("ncnn's form has one size and one image; give --size HxW, and no batch")
    if size is not None and size != "dynamic":
        size = checked_size(size)
    if batch_size != "dynamic" and type(batch_size) is not int:
        raise PidnetError(f'batch_size must be a number or "dynamic", not {batch_size!r}')
    fixed_size = size if isinstance(size, tuple) else (1, 1)
    check_size(*fixed_size, "the size", 1 if batch_size == "dynamic" else batch_size)
    if tensorrt and precision != "int8":
        raise PidnetError("only INT8 has a form of its own for TensorRT")
    from pidnet_deploy.data.reader import open_calibration

    dataset = open_calibration(calib, precision, bits)
    given = None if size == "dynamic" else size
    model = open_weights(weights, variant, classes, (mean, std, bgr), given, progress)
    from pidnet_deploy.artifacts.onnx_file import cut_at_logits
    from pidnet_deploy.conversion.foreign.original import Original
    from pidnet_deploy.conversion.outputs import add_outputs
    from pidnet_deploy.export.sources import checked_graph

    if not isinstance(model, Original):
        refuse_for_checkpoints((mean, std, bgr))
        card = model.card.exported(
            None if size == "dynamic" else size or model.card.size or DEFAULT_SIZE
        )
    elif format != "onnx":
        raise PidnetError(f"{format} is made from a checkpoint, and {model.path} is an ONNX file")
    elif size == "dynamic" or not (size := size or model.card.size):
        raise PidnetError(f"{model.path} is imported at one size; pass --size HxW")
    else:
        card = model.card_at(size)
    card = replace(
        card,
        batch=None if batch_size == "dynamic" else batch_size,
        precision="fp32" if dataset else precision,
        output=output,
    )
    values = (card.batch or 1) * len(card.classes) * math.prod(card.size or ())
    if output == "probabilities" and values > _MAX_ELEMENTS:
        raise PidnetError(f"the probabilities would be more than {_MAX_ELEMENTS:,} values")
    path = _checked_path(path or f"{card.file_stem}{_ENDINGS[format]}", format, weights, classes)
    if format != "onnx" and not isinstance(model, Original):
        from pidnet_deploy.export.plain import write_plain

        return Exported(path, card, write_plain(model, card, format, path))

    graph, card, error = checked_graph(model, card)
    if dataset:
        from pidnet_deploy.export.int8 import to_int8

        cut_at_logits(graph)
        graph, calibration = to_int8(graph, card, dataset, tensorrt=tensorrt, progress=progress)
        card = replace(card, precision="int8", calibration=calibration)
        add_outputs(graph, card)
    write_bytes(path, graph.SerializeToString())
    return Exported(path, card, error)


def open_weights(
    weights: PathLike | Network,
    variant: str | None,
    classes: ClassList | None,
    stated: Stated,
    size: Size | None,
    progress: bool,
) -> Network | Original:
    """Load a network, or a foreign ONNX file with the normalisation that the user has `stated`."""
    if not isinstance(weights, str | os.PathLike):
        return _copy_for_export(weights, classes)
    if classes is not None:  # a fault in them need not wait for torch
        read_classes(classes)
    source = locate(weights, variant, progress=progress)
    model: Network | Original
    if source.is_onnx:
        from pidnet_deploy.conversion.foreign.original import Original

        model = Original(source, stated, classes, size)
    else:
        model = build_model(source, classes)
    remember(source.weights, source.file)
    return model


def _checked_path(value: PathLike, format: Format, *inputs: object) -> Path:
    if format == "ncnn" and Path(value).suffix != ".param":
        raise PidnetError(f"ncnn's files are NAME.param and NAME.bin; name the first, not {value}")
    kind: Kind | None = None if format == "ncnn" else "ONNX file"
    if format == "torchscript":  # which starts as a checkpoint does
        is_earlier = os.path.isfile(value) and torchscript_card(read_bytes(Path(value)))
        kind = "checkpoint" if is_earlier else None
    return output_path(value, kind, *inputs)


def _copy_for_export(model: Network, classes: ClassList | None) -> Network:
    from pidnet_deploy.models.checkpoints import current_weights

    check_model(model)
    result = copy.deepcopy(model).cpu().float().eval()
    result.card = replace(rename_classes(model.card, classes), weights=current_weights(model))
    return result
