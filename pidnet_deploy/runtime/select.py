"""Choosing the backend and the device for a model file."""

import logging
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import get_args

from pidnet_deploy.artifacts.card import ORIGINAL, Precision, SizeOption, format_size
from pidnet_deploy.artifacts.plan import source_of
from pidnet_deploy.compiler.ir import UnsupportedNodeError
from pidnet_deploy.core.devices import parse_device
from pidnet_deploy.core.errors import (
    PidnetError,
    UnsupportedError,
    check_choice,
    install_hint,
    require,
)
from pidnet_deploy.core.files import Kind
from pidnet_deploy.core.limits import check_threads, checked_size
from pidnet_deploy.core.workers import usable_cores
from pidnet_deploy.runtime.base import CompiledModel, Options
from pidnet_deploy.runtime.gpu.driver import NoGpuError, count_gpus, open_gpu
from pidnet_deploy.runtime.model_file import ModelFile

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    """One backend on one kind of device."""

    name: str
    on_gpu: bool
    kinds: tuple[Kind, ...]
    precisions: tuple[Precision, ...]  # that it can compute in, on suitable hardware
    needs: tuple[str, ...]  # modules, all of which `extra` brings
    extra: str
    model_class: str  # in the module backends/NAME.py


_GRAPHS: tuple[Kind, ...] = ("ONNX file", "checkpoint")
_ALL: tuple[Precision, ...] = get_args(Precision)
_FLOATS: tuple[Precision, ...] = ("fp32", "fp16", "bf16")
_ORT = "OnnxRuntimeModel"
REGISTRY = (  # fastest first
    Backend("tensorrt", True, ("plan",), _ALL, (), "tensorrt", "TensorRtModel"),
    Backend("cuda", True, _GRAPHS, _FLOATS, ("torch", "triton"), "cuda", "CudaModel"),
    Backend("onnxruntime", True, _GRAPHS, ("fp32", "fp16"), ("onnxruntime",), "gpu", _ORT),
    Backend("torch", True, ("checkpoint",), ("fp32",), ("torch",), "export", "TorchModel"),
    Backend("native", False, (*_GRAPHS, "CPU engine"), ("fp32", "int8"), (), "cpu", "NativeModel"),
    Backend("openvino", False, _GRAPHS, _ALL, ("openvino",), "cpu", "OpenVinoModel"),
    Backend("onnxruntime", False, _GRAPHS, ("fp32", "int8"), ("onnxruntime",), "cpu", _ORT),
    Backend("torch", False, ("checkpoint",), ("fp32",), ("torch",), "export", "TorchModel"),
)
BACKENDS = tuple(dict.fromkeys(candidate.name for candidate in REGISTRY))


class PlanNeedsGpuError(PidnetError):
    """A plan was opened where it cannot run. The message ends with a command that can."""


def compile_model(
    file: ModelFile,
    backend: str | None = None,
    device: str | int | None = None,
    precision: Precision | None = None,
    threads: int | None = None,
    size: SizeOption = None,
    progress: bool = False,
) -> CompiledModel:
    """Compile a file with the fastest backend that meets the options, or say why none does."""
    check_choice("backend", backend or BACKENDS[0], BACKENDS)
    check_choice("precision", precision or "fp32", _ALL)
    check_threads(threads)
    if size is not None and not (isinstance(size, str) and size == ORIGINAL):
        size = checked_size(size)
    stored = file.precision  # also validates the file, so that its errors come first
    if precision not in (None, stored) and "int8" in (precision, stored):
        raise PidnetError(
            f"{file.path} is {stored.upper()}, and cannot run as {str(precision).upper()};"
            f" export it again {'without' if stored == 'int8' else 'with'} --int8 --calib FOLDER"
        )
    gpu = 0 if device is None else parse_device(device)
    candidates = _candidates(file, backend, None if device is None else gpu is not None, precision)
    wanted = precision or (None if backend else stored)  # a named backend has its own default
    options = Options(gpu, wanted, threads or usable_cores(), size, progress)
    for candidate in candidates:
        try:
            model = _compile(candidate, file, options)
            break
        except UnsupportedError as error:
            if candidate is candidates[-1]:
                advice = "choose another backend" if backend else install_hint("cpu")
                raise PidnetError(f"{candidate.name}: {error}; {advice}") from error
            if isinstance(error, UnsupportedNodeError):  # unlike old hardware, this is a surprise
                _log.warning("%s: %s. Trying a slower backend", candidate.name, error)
    problem = None
    if precision not in (None, model.precision):
        problem = (
            f"{model.backend} on {model.device} would run {file.path} as"
            f" {model.precision.upper()}, not {str(precision).upper()}"
        )
    elif size and model.size and size != model.size:
        advice = "with --size dynamic, or use tiles" if size == ORIGINAL else "at that size"
        problem = f"{file.path} is fixed at {format_size(model.size)}; export it {advice}"
    if problem:
        model.close()
        raise PidnetError(problem)
    return model


def offers(on_gpu: bool) -> list[tuple[str, Precision, str]]:
    """List each backend and precision that could run an ONNX file here, with any install hint."""
    return [
        (candidate.name, precision, "" if _usable(candidate) else install_hint(candidate.extra))
        for candidate in REGISTRY
        if candidate.on_gpu == on_gpu and "ONNX file" in candidate.kinds
        for precision in candidate.precisions
        if _computes_in(candidate, precision)
        if on_gpu or precision != "bf16" or _cpu_has("avx512bf16", "amx-bf16", "bf16")
    ]


def _compile(candidate: Backend, file: ModelFile, options: Options) -> CompiledModel:
    if candidate.on_gpu:
        _check_gpu(file, options.gpu or 0)
    for name in candidate.needs:
        require(name, candidate.extra)
    module = import_module(f"{__package__}.backends.{candidate.name}")
    options = options if candidate.on_gpu else replace(options, gpu=None)
    return getattr(module, candidate.model_class)(file, options)


def _candidates(
    file: ModelFile, backend: str | None, on_gpu: bool | None, precision: Precision | None
) -> list[Backend]:
    """List the backends to try, best first."""
    candidates = [candidate for candidate in REGISTRY if file.kind in candidate.kinds]
    supported = ", ".join(dict.fromkeys(candidate.name for candidate in candidates))
    candidates = [candidate for candidate in candidates if backend in (None, candidate.name)]
    if not candidates:
        advice = "; build a plan with pidnet-build-engine" if backend == "tensorrt" else ""
        raise PidnetError(
            f"the {file.kind} {file.path} runs on {supported}, not on {backend}{advice}"
        )
    who = f"the {backend} backend cannot" if backend else "no backend can"
    where = {None: "", True: " on a GPU", False: " on the CPU"}[on_gpu]
    candidates = [candidate for candidate in candidates if on_gpu in (None, candidate.on_gpu)]
    wanted = precision or file.precision
    able = [candidate for candidate in candidates if _computes_in(candidate, wanted)]
    if precision is None and wanted == "fp16":  # as a last resort, an FP16 file runs as FP32
        able += [candidate for candidate in candidates if candidate not in able]
    candidates = able
    if not candidates:
        raise PidnetError(f"{who} run the {file.kind} {file.path}{where} as {wanted.upper()}")
    # Intel's AMX has several times VNNI's INT8 rate, and only the stock runtimes use it.
    if wanted == "int8" and _cpu_has("amx-int8"):
        candidates.sort(key=lambda candidate: candidate.name == "native")
    usable = [*filter(_usable, candidates)]
    if not (usable or backend or on_gpu) and file.kind != "plan" and candidates[-1].on_gpu:
        raise PidnetError(
            f"this CPU has no {wanted.upper()} arithmetic, and no GPU backend can run here"
        )
    # If none is usable, return one anyway: opening it raises an error that says what is missing.
    return usable or [min(candidates, key=lambda candidate: candidate.on_gpu)]


def _computes_in(candidate: Backend, precision: Precision) -> bool:
    if precision == "fp16" and not candidate.on_gpu and not _cpu_has("avx512fp16", "fullfp16"):
        return False
    return precision in candidate.precisions


def _cpu_has(*features: str) -> bool:
    from pidnet_deploy.codegen.target import host

    return any(map(host().has, features))


def _usable(candidate: Backend) -> bool:
    if not all(map(find_spec, candidate.needs)):
        return False
    if not candidate.on_gpu:
        return True
    try:
        count_gpus()
    except PidnetError:
        return False
    if "torch" in candidate.needs:
        return bool(require("torch", candidate.extra).cuda.is_available())
    if "onnxruntime" in candidate.needs:
        return "CUDAExecutionProvider" in require("onnxruntime", "gpu").get_available_providers()
    return True


def _check_gpu(file: ModelFile, index: int) -> None:
    try:
        open_gpu(index)
    except NoGpuError as error:
        if file.kind != "plan":
            raise
        raise PlanNeedsGpuError(
            f"{file.path} is a TensorRT plan, and {error}. Check its ONNX file here instead:\n"
            f"  pidnet-bench --engine {source_of(file.path, file.plan_card)}"
        ) from error
