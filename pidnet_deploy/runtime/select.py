"""Choosing the backend and the device for an artefact."""

from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import get_args

from pidnet_deploy.artifacts.card import Precision, Size, format_size
from pidnet_deploy.artifacts.plan import source_of
from pidnet_deploy.core.devices import parse_device
from pidnet_deploy.core.errors import PidnetError, UnsupportedError, choose, install_hint, require
from pidnet_deploy.core.files import Kind
from pidnet_deploy.core.limits import check_threads, checked_size
from pidnet_deploy.core.workers import usable_cores
from pidnet_deploy.runtime.artefact import Artefact
from pidnet_deploy.runtime.base import Engine, Request
from pidnet_deploy.runtime.gpu.driver import NoGpuError, count_gpus, open_gpu


@dataclass(frozen=True)
class Route:
    """One backend on one kind of device."""

    backend: str
    on_gpu: bool
    kinds: tuple[Kind, ...]
    precisions: tuple[Precision, ...]  # that it can compute in, on suitable hardware
    needs: tuple[str, ...]  # modules, all of which `extra` brings
    extra: str
    engine: str  # "module.Class" under this package


_GRAPHS: tuple[Kind, ...] = ("ONNX file", "checkpoint")
_ALL: tuple[Precision, ...] = get_args(Precision)
_FLOATS: tuple[Precision, ...] = ("fp32", "fp16", "bf16")
_ORT, _TORCH = "onnxruntime.OnnxRuntimeEngine", "torch.TorchEngine"
ROUTES = (  # fastest first
    Route("tensorrt", True, ("plan",), _ALL, (), "tensorrt", "tensorrt.TensorRtEngine"),
    Route("cuda", True, _GRAPHS, _FLOATS, ("torch", "triton"), "cuda", "cuda.CudaEngine"),
    Route("onnxruntime", True, _GRAPHS, ("fp32", "fp16"), ("onnxruntime",), "gpu", _ORT),
    Route("torch", True, ("checkpoint",), ("fp32",), ("torch",), "export", _TORCH),
    Route("native", False, _GRAPHS, ("fp32", "int8"), (), "cpu", "native.NativeEngine"),
    Route("openvino", False, _GRAPHS, _ALL, ("openvino",), "cpu", "openvino.OpenVinoEngine"),
    Route("onnxruntime", False, _GRAPHS, ("fp32", "int8"), ("onnxruntime",), "cpu", _ORT),
    Route("torch", False, ("checkpoint",), ("fp32",), ("torch",), "export", _TORCH),
)
BACKENDS = tuple(dict.fromkeys(route.backend for route in ROUTES))


class PlanNeedsGpuError(PidnetError):
    """A plan was opened where it cannot run. The message ends with a command that can."""


def open_engine(
    artefact: Artefact,
    backend: str | None = None,
    device: str | int | None = None,
    precision: Precision | None = None,
    threads: int | None = None,
    size: Size | None = None,
    progress: bool = False,
) -> Engine:
    """Open the fastest engine that meets the request, or say why there is none."""
    choose("backend", backend or BACKENDS[0], BACKENDS)
    choose("precision", precision or "fp32", _ALL)
    check_threads(threads)
    if size is not None:
        size = checked_size(size)
    stored = artefact.precision  # which also validates the file, before any talk of backends
    if precision not in (None, stored) and "int8" in (precision, stored):
        raise PidnetError(
            f"{artefact.path} is {stored.upper()}, and cannot run as {str(precision).upper()};"
            f" export it again {'without' if stored == 'int8' else 'with'} --int8 --calib FOLDER"
        )
    gpu = 0 if device is None else parse_device(device)
    routes = _routes(artefact, backend, None if device is None else gpu is not None, precision)
    wanted = precision or (None if backend else stored)  # a named backend has its own default
    request = Request(gpu, wanted, threads or usable_cores(), size, progress)
    for route in routes:
        try:
            engine = _open(route, artefact, request)
            break
        except UnsupportedError as error:
            if route is routes[-1]:
                advice = "choose another backend" if backend else install_hint("cpu")
                raise PidnetError(f"{route.backend}: {error}; {advice}") from error
    problem = None
    if precision not in (None, engine.precision):
        problem = (
            f"{engine.backend} on {engine.device} would run {artefact.path} as"
            f" {engine.precision.upper()}, not {str(precision).upper()}"
        )
    elif size and engine.size and size != engine.size:
        problem = f"{artefact.path} is fixed at {format_size(engine.size)}; export it at that size"
    if problem:
        engine.close()
        raise PidnetError(problem)
    return engine


def offers(on_gpu: bool) -> list[tuple[str, Precision, str]]:
    """List each backend and precision that could run an ONNX file here, and what it lacks."""
    return [
        (route.backend, precision, "" if _usable(route) else install_hint(route.extra))
        for route in ROUTES
        if route.on_gpu == on_gpu and "ONNX file" in route.kinds
        for precision in route.precisions
        if _computes_in(route, precision)
    ]


def _open(route: Route, artefact: Artefact, request: Request) -> Engine:
    if route.on_gpu:
        _check_gpu(artefact, request.gpu or 0)
    for module in route.needs:
        require(module, route.extra)
    module, _, name = route.engine.rpartition(".")
    kind = getattr(import_module(f"{__package__}.backends.{module}"), name)
    return kind(artefact, request if route.on_gpu else replace(request, gpu=None))


def _routes(
    artefact: Artefact, backend: str | None, on_gpu: bool | None, precision: Precision | None
) -> list[Route]:
    """List the routes to try, best first."""
    routes = [route for route in ROUTES if artefact.kind in route.kinds]
    able = ", ".join(dict.fromkeys(route.backend for route in routes))
    routes = [route for route in routes if backend in (None, route.backend)]
    if not routes:
        advice = "; build a plan with pidnet-build-engine" if backend == "tensorrt" else ""
        raise PidnetError(
            f"the {artefact.kind} {artefact.path} runs on {able}, not on {backend}{advice}"
        )
    who = f"the {backend} backend cannot" if backend else "no backend can"
    where = {None: "", True: " on a GPU", False: " on the CPU"}[on_gpu]
    routes = [route for route in routes if on_gpu in (None, route.on_gpu)]
    wanted = precision or artefact.precision
    keeping = [route for route in routes if _computes_in(route, wanted)]
    widening = [route for route in routes if not precision and wanted == "fp16"]  # the last resort
    routes = [*dict.fromkeys(keeping + widening)]
    if not routes:
        raise PidnetError(
            f"{who} run the {artefact.kind} {artefact.path}{where} as {wanted.upper()}"
        )
    # Intel's AMX has several times VNNI's INT8 rate, and only the stock runtimes use it.
    if wanted == "int8" and _cpu_has("amx-int8"):
        routes.sort(key=lambda route: route.backend == "native")
    usable = [*filter(_usable, routes)]
    if not (usable or backend or on_gpu) and artefact.kind != "plan" and routes[-1].on_gpu:
        raise PidnetError(
            f"this CPU has no {wanted.upper()} arithmetic, and no GPU backend can run here"
        )
    # With none usable, one is opened all the same, and says what it lacks.
    return usable or [min(routes, key=lambda route: route.on_gpu)]


def _computes_in(route: Route, precision: Precision) -> bool:
    if precision == "fp16" and not route.on_gpu and not _cpu_has("avx512fp16", "fullfp16"):
        return False
    return precision in route.precisions


def _cpu_has(*features: str) -> bool:
    from pidnet_deploy.compiler.cpu.target import host

    return any(map(host().has, features))


def _usable(route: Route) -> bool:
    if not all(map(find_spec, route.needs)):
        return False
    if not route.on_gpu:
        return True
    try:
        count_gpus()
    except PidnetError:
        return False
    if "torch" in route.needs:
        return bool(require("torch", route.extra).cuda.is_available())
    if "onnxruntime" in route.needs:
        return "CUDAExecutionProvider" in require("onnxruntime", "gpu").get_available_providers()
    return True


def _check_gpu(artefact: Artefact, index: int) -> None:
    try:
        open_gpu(index)
    except NoGpuError as error:
        if artefact.kind != "plan":
            raise
        raise PlanNeedsGpuError(
            f"{artefact.path} is a TensorRT plan, and {error}. Check its ONNX file here instead:\n"
            f"  pidnet-bench --engine {source_of(artefact.path, artefact.plan_card)}"
        ) from error
