"""From an ONNX file to a plan and its card, or to a CPU engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Card, Output, Plan, Shape, format_size
from pidnet_deploy.artifacts.plan import card_path, check_card_path, write_plan
from pidnet_deploy.core import locations
from pidnet_deploy.core.devices import parse_device
from pidnet_deploy.core.errors import PidnetError, check_choice, install_hint
from pidnet_deploy.core.files import (
    PathLike,
    as_path,
    output_path,
    printable,
    read_bytes,
    sha256,
    write_bytes,
)
from pidnet_deploy.data.dataset import Dataset
from pidnet_deploy.export.profile import ShapeOption, resolve_profile
from pidnet_deploy.models.named import remember
from pidnet_deploy.runtime.gpu import trt
from pidnet_deploy.runtime.gpu.driver import Gpu, NoGpuError, open_gpu

if TYPE_CHECKING:
    from onnx import ModelProto

_MAX_WORKSPACE_MIB = 2**22
_LARGE_TENSORS_FROM = (10, 11)  # before this release of TensorRT, one holds under 2**31 values


@dataclass(frozen=True)
class Built:
    """A written engine. It can be passed wherever a path can."""

    path: Path
    card: Card

    def __fspath__(self) -> str:
        return str(self.path)


def build_engine(
    onnx: PathLike,
    path: PathLike | None = None,
    *,
    precision: Literal["fp32", "fp16", "int8"] | None = None,
    calib: PathLike | Dataset | None = None,
    bits: int | None = None,
    output: Output | None = None,
    min_shape: ShapeOption = None,
    opt_shape: ShapeOption = None,
    max_shape: ShapeOption = None,
    workspace_mib: int | None = None,
    device: str | int | None = None,
    timing_cache: PathLike | None = None,
    rtx: bool = False,
    sm: Sequence[int] = (),
    progress: bool = False,
) -> Built:
    """Build a plain TensorRT plan, and write its card to `<plan>.json`.

    Args:
        onnx: A file from `export_onnx`.
        path: The file to write; by default the ONNX file's name with `.plan`.
        precision: By default the ONNX file's.
        calib: To make INT8 from an FP32 file, a folder of images to calibrate on.
        bits: The depth of the data in those images, if they are 16-bit files.
        output: What the plan computes beside the logits. By default it ends at the logits, which
            are all that `Segmenter` needs, whatever the ONNX file outputs. The `model.plan` of a
            Triton repository gets the output that its config lists.
        min_shape: For a dynamic file, (height, width) or (batch, height, width).
        opt_shape: The shape that the plan is tuned for.
        max_shape: The largest shape.
        workspace_mib: The most scratch memory that a layer may use.
        device: The GPU to build for.
        timing_cache: A file of kernel timings to read and update, in place of the cached one.
        rtx: Use TensorRT-RTX although TensorRT is installed too.
        sm: The architectures that TensorRT-RTX builds for, such as (86, 89).
        progress: Show a bar on stderr.
    """
    from pidnet_deploy.artifacts.onnx_file import cut_at_logits
    from pidnet_deploy.conversion.half import to_fp16
    from pidnet_deploy.conversion.outputs import add_outputs
    from pidnet_deploy.conversion.splits import separate_convs
    from pidnet_deploy.export.plan_builder import Settings, serialise
    from pidnet_deploy.export.qdq import to_tensorrt_form

    source = as_path(onnx, "the ONNX file")
    graph, card = _read_onnx(source)
    path = output_path(path or source.with_suffix(".plan"), "plan", source, timing_cache)
    output_path(card_path(path), None, source, timing_cache)
    check_card_path(path)
    check_choice("precision", precision or "fp32", ("fp32", "fp16", "int8"))
    if precision and card.precision not in (precision, "fp32"):
        raise PidnetError(
            f"{source} is {card.precision.upper()}; export in FP32 to build {precision.upper()}"
        )
    if card.precision == "int8" and calib:
        raise PidnetError(f"{source} is calibrated already; leave --calib out")
    from pidnet_deploy.data.reader import open_calibration

    dataset = None if card.precision == "int8" else open_calibration(calib, precision, bits)
    if workspace_mib is not None and not 1 <= workspace_mib <= _MAX_WORKSPACE_MIB:
        raise PidnetError(f"the workspace must be from 1 to {_MAX_WORKSPACE_MIB:,} MiB")
    profile = resolve_profile(card, min_shape, opt_shape, max_shape)
    if profile[1][1:] != card.trained_size:  # the user has given other sizes
        card = replace(card, trained_size=None)
    card = replace(card, output=_choose_output(output, path, card, profile))

    library, gpu = _choose_builder(device, rtx or bool(sm))
    if library.rtx and "int8" in (precision, card.precision):
        raise PidnetError(
            "TensorRT-RTX has no INT8 activations, so its plan would only look like INT8. Build"
            " with TensorRT on the target GPU, or build --fp16 from an FP32 file"
        )
    if library.rtx and timing_cache:
        raise PidnetError(
            "TensorRT-RTX times no kernels while building; leave the timing cache out"
        )
    _check_tensor_size(library, card, profile[2])
    targets = sorted({*sm})
    if library.rtx and gpu and not targets:
        targets = [10 * gpu.capability[0] + gpu.capability[1]]

    cut_at_logits(graph)
    if dataset:
        from pidnet_deploy.export.int8 import to_int8

        graph, calibration = to_int8(graph, card, dataset, tensorrt=True, progress=progress)
        card = replace(card, calibration=calibration)
    elif card.precision == "int8":
        to_tensorrt_form(graph.graph)
    else:
        separate_convs(graph.graph)
    # What INT8 leaves unquantised is FP16 too. A weakly typed builder has a flag for that.
    typed_int8 = "int8" in (precision, card.precision) and library.strongly_typed
    if typed_int8 or (card.precision, precision) == ("fp32", "fp16"):
        to_fp16(graph)
    card = replace(card, precision=precision or card.precision)
    add_outputs(graph, card)
    timings = Path(timing_cache) if timing_cache else None
    settings = Settings(gpu, profile, workspace_mib, timings, targets, progress)
    data = serialise(library, graph.SerializeToString(), card, settings)

    target = f"SM {', '.join(map(str, targets))}" if targets else "RTX GPUs from SM 80 on"
    if gpu and not library.rtx:
        target = gpu.describe()
    plan = Plan(
        sha256(data), library.name, library.version, target, printable(source.name), *profile
    )
    card = replace(card, plan=plan)
    write_plan(path, data, card)
    locations.record(plan.sha256, source)
    return Built(path, card)


def build_cpu_engine(
    onnx: PathLike, path: PathLike | None = None, *, cpu_target: str = "native"
) -> Built:
    """Compile an ONNX file of a fixed size to machine code, for the C++ library.

    Args:
        onnx: An FP32 or INT8 file from `export_onnx`.
        path: The file to write; by default the ONNX file's name with `.cpu`.
        cpu_target: The oldest processor that must run it, such as "x86-64-v3"; by default this one.
    """
    from pidnet_deploy.artifacts.onnx_file import cut_at_logits
    from pidnet_deploy.codegen.target import named
    from pidnet_deploy.compiler.cpu.aot import compile_ahead

    target = named(cpu_target)
    source = as_path(onnx, "the ONNX file")
    graph, card = _read_onnx(source)
    path = output_path(path or source.with_suffix(".cpu"), "CPU engine", source)
    if card.size is None or card.precision == "fp16":
        raise PidnetError(
            f"a CPU engine has one size and is FP32 or INT8, unlike {source}; export it with"
            " --size HxW and without --fp16"
        )
    cut_at_logits(graph)
    write_bytes(path, compile_ahead(graph, card, card.size, target))
    return Built(path, card)


def _read_onnx(source: Path) -> tuple[ModelProto, Card]:
    from onnx.numpy_helper import to_array

    from pidnet_deploy.artifacts.onnx_file import parse_model

    graph, card = parse_model(read_bytes(source), source)
    for tensor in graph.graph.initializer:
        if not np.isfinite(to_array(tensor)).all():
            raise PidnetError(f"{tensor.name} in {source} holds NaN or infinity; export it again")
    remember(card.weights)  # the engine's card will not repeat an older file's path
    return graph, card.without_folders()


def _choose_output(
    output: Output | None, path: Path, card: Card, profile: Sequence[Shape]
) -> Output:
    """Return the plan's output. In a Triton repository, check the plan against the config."""
    from pidnet_deploy.export.triton_config import plan_requirements

    if output is not None:
        check_choice("output", output, get_args(Output))
    if (server := plan_requirements(path)) is None:
        return output or "logits"
    if output not in (None, server.output):
        raise PidnetError(
            f"{server.config} serves this plan and lists the {server.output}; build with --output"
            f" {server.output}, or export the repository again with --output {output}"
        )
    minimum, largest = profile[0], profile[-1]
    if server.size and not minimum[1:] == largest[1:] == server.size:
        raise PidnetError(
            f"{server.config} serves this plan at {format_size(server.size)}; build it from the"
            " model.onnx beside it"
        )
    if server.classes not in (None, card.classes):
        raise PidnetError(
            f"{server.config} lists other classes; build the plan from the model.onnx beside it"
        )
    if server.batch and (minimum[0] > 1 or largest[0] < server.batch):
        smallest, most = format_size((1, *minimum[1:])), format_size((server.batch, *largest[1:]))
        advice = f"build with --min-shape {smallest} --max-shape {most}"
        raise PidnetError(
            f"{server.config} serves this plan in batches of 1 to {server.batch}; "
            + ("build it from the model.onnx beside it" if card.batch else advice)
        )
    return server.output


def _check_tensor_size(library: trt.Library, card: Card, largest: Shape) -> None:
    from pidnet_deploy.conversion.outputs import largest_tensor

    limited = not library.rtx and library.release < _LARGE_TENSORS_FROM
    if limited and (values := largest_tensor(card, largest)) >= 2**31:
        raise PidnetError(
            f"--output {card.output} at {format_size(largest)} needs a tensor of {values:,} values,"
            f" too many for TensorRT {library.version}; build for a smaller shape, or with --output"
            " logits"
        )


def _choose_builder(device: str | int | None, rtx: bool) -> tuple[trt.Library, Gpu | None]:
    """Prefer TensorRT. Only TensorRT-RTX builds with no GPU."""
    names = ["tensorrt_rtx"] if rtx else trt.installed()
    index = 0 if device is None else parse_device(device)
    if index is None:
        raise PidnetError("a plan is built for a GPU, not for the CPU; run the ONNX file there")
    try:
        gpu = open_gpu(index)
    except NoGpuError as error:
        if device is not None:
            raise
        if "tensorrt_rtx" not in names:
            raise PidnetError(
                f"{error}. TensorRT builds only on the target GPU; to build for RTX cards with"
                f" none, {install_hint('rtx')}"
            ) from error
        return trt.library("tensorrt_rtx"), None
    return trt.library(names[0]), gpu
