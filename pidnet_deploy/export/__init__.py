"""From weights to a checked ONNX file."""

from __future__ import annotations

import copy
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args
from zipfile import BadZipFile, ZipFile

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, PACKAGED, Card, Output, Size
from pidnet_deploy.artifacts.classes import ClassList, rename_classes
from pidnet_deploy.core.errors import PidnetError, check_choice, require
from pidnet_deploy.core.files import Kind, PathLike, output_path, write_bytes
from pidnet_deploy.core.limits import check_size, checked_size
from pidnet_deploy.data.dataset import Dataset
from pidnet_deploy.models import check_model, load_model

if TYPE_CHECKING:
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
    error: float  # of the worst class's logits against PyTorch's, relative; before INT8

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
    progress: bool = False,
) -> Exported:
    """Fuse, convert, simplify and check a model, and then write it.

    Args:
        weights: A checkpoint, a weights name, or a model from `load_model`.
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
    if isinstance(weights, str | os.PathLike):
        model = load_model(weights, variant, classes=classes, progress=progress)
    else:
        model = _copy_for_export(weights, classes)
    simplifier = require("onnxsim", "export")
    from pidnet_deploy.artifacts.onnx_file import cut_at_logits
    from pidnet_deploy.conversion import convert, half, outputs
    from pidnet_deploy.evaluation.onnx_check import open_session
    from pidnet_deploy.export.check import check_against

    card = replace(
        model.card.exported(None if size == "dynamic" else size or model.card.size or DEFAULT_SIZE),
        batch=None if batch_size == "dynamic" else batch_size,
        precision="fp32" if dataset else precision,
        output=output,
    )
    values = (card.batch or 1) * len(card.classes) * math.prod(card.size or ())
    if output == "probabilities" and values > _MAX_ELEMENTS:
        raise PidnetError(f"the probabilities would be more than {_MAX_ELEMENTS:,} values")
    path = _checked_path(path or f"{card.file_stem}{_ENDINGS[format]}", format, weights, classes)
    if format != "onnx":
        from pidnet_deploy.export.plain import write_plain

        return Exported(path, card, write_plain(model, card, format, path))

    graph, _ = simplifier.simplify(convert.network_graph(model, card))
    del graph.metadata_props[:]  # the simplifier's own statistics
    if precision == "fp16":
        half.to_fp16(graph)
    outputs.add_outputs(graph, card)
    data = graph.SerializeToString()
    error = check_against(model, open_session(data), card)
    if dataset:
        from pidnet_deploy.export.int8 import to_int8

        cut_at_logits(graph)
        graph, calibration = to_int8(graph, card, dataset, tensorrt=tensorrt, progress=progress)
        card = replace(card, precision="int8", calibration=calibration)
        outputs.add_outputs(graph, card)
        data = graph.SerializeToString()
    write_bytes(path, data)
    return Exported(path, card, error)


def _checked_path(value: PathLike, format: Format, *inputs: object) -> Path:
    if format == "ncnn" and Path(value).suffix != ".param":
        raise PidnetError(f"ncnn's files are NAME.param and NAME.bin; name the first, not {value}")
    kind: Kind | None = None if format == "ncnn" else "ONNX file"
    if format == "torchscript":  # which starts as a checkpoint does
        kind = None
        with suppress(OSError, BadZipFile), ZipFile(value) as earlier:
            if any(name.endswith("/extra/card.json") for name in earlier.namelist()):
                kind = "checkpoint"
    return output_path(value, kind, *inputs)


def _copy_for_export(model: Network, classes: ClassList | None) -> Network:
    from pidnet_deploy.models.checkpoints import current_weights

    check_model(model)
    result = copy.deepcopy(model).cpu().float().eval()
    result.card = replace(rename_classes(model.card, classes), weights=current_weights(model))
    return result
