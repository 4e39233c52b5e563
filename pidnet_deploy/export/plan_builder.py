"""Calls to TensorRT's builder, the same for TensorRT 10, 11 and TensorRT-RTX."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pidnet_deploy.artifacts.card import Card, Shape
from pidnet_deploy.core import cache, progress
from pidnet_deploy.core.errors import PidnetError, summary
from pidnet_deploy.core.files import read_bytes, write_bytes
from pidnet_deploy.runtime.gpu.driver import Gpu
from pidnet_deploy.runtime.gpu.trt import Library


@dataclass(frozen=True)
class Settings:
    """The options of a build."""

    gpu: Gpu | None  # TensorRT-RTX needs none
    profile: tuple[Shape, Shape, Shape]
    workspace_mib: int | None
    timing_cache: Path | None
    targets: Sequence[int]  # for TensorRT-RTX, SM numbers
    progress: bool


def serialise(library: Library, graph: bytes, card: Card, settings: Settings) -> bytes:
    """Build a plan. This runs on another thread, so that Ctrl-C reaches this one and cancels it."""
    cancelled = threading.Event()

    def work() -> bytes:
        with settings.gpu.current() if settings.gpu else nullcontext():
            return _build(library, graph, card, settings, cancelled)

    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(work).result()
        finally:
            cancelled.set()


def parse(library: Library, builder: Any, graph: bytes) -> tuple[Any, Any]:
    """Return TensorRT's network, and the parser that owns its weights."""
    trt = library.module
    strong = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(strong if library.strongly_typed else 0)
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse(graph):
        reason = summary(RuntimeError(parser.get_error(0)))
        raise PidnetError(f"{library.name} {library.version} cannot read the graph: {reason}")
    return network, parser


def configure(library: Library, builder: Any, card: Card, settings: Settings) -> Any:
    """Return the builder's configuration."""
    trt = library.module
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and not FP32
    if not library.strongly_typed and card.precision != "fp32":
        config.set_flag(trt.BuilderFlag.FP16)  # in an INT8 plan, for all that is not quantised
        if card.precision == "int8":
            config.set_flag(trt.BuilderFlag.INT8)
    if settings.workspace_mib is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_mib << 20)
    if card.size is None or card.batch is None:
        profile = builder.create_optimization_profile()
        profile.set_shape("image", *((*shape, 3) for shape in settings.profile))
        config.add_optimization_profile(profile)
        # Without this, some activations keep the size that the profile's largest shape needs.
        resize = getattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10", None)
        if resize is not None:
            config.set_preview_feature(resize, True)
    if settings.targets:
        known = [name[2:] for name in trt.ComputeCapability.__members__ if name.startswith("SM")]
        config.num_compute_capabilities = len(settings.targets)
        for index, target in enumerate(settings.targets):
            if str(target) not in known:
                raise PidnetError(
                    f"TensorRT-RTX {library.version} builds for SM {', '.join(known)}, not"
                    f" {target}; use TensorRT for that GPU, or name other targets with --sm"
                )
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{target}"), index)
    return config


def _build(
    library: Library, graph: bytes, card: Card, settings: Settings, cancelled: threading.Event
) -> bytes:
    library.forget_errors()
    if settings.gpu and not library.rtx:  # TensorRT-RTX builds without the driver
        library.check_driver()
    builder = library.start(library.module.Builder)
    network, _parser = parse(library, builder, graph)
    config = configure(library, builder, card, settings)
    timings = None if library.rtx else _TimingCache(library, config, settings)
    with progress.bar("Building", settings.progress, unit="step") as bar:
        config.progress_monitor = _progress_monitor(library.module, bar, cancelled)
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise library.failure(f"{library.name} {library.version} could not build the plan")
    if timings:
        timings.save()
    return bytes(plan)


class _TimingCache:
    """The kernel timings of earlier builds, in the user's file or in our cache."""

    def __init__(self, library: Library, config: Any, settings: Settings) -> None:
        self._file = settings.timing_cache
        self._entry = cache.entry("timing", library.version, settings.gpu and settings.gpu.name)
        if self._file:
            stored = read_bytes(self._file) if self._file.exists() else b""
        else:
            stored = cache.load(self._entry) or b""
        self._config = config
        if not self._attach(stored):
            if self._file:
                raise library.failure(f"{self._file} is no timing cache for this GPU and release")
            self._attach(b"")

    def _attach(self, stored: bytes) -> bool:
        timings = self._config.create_timing_cache(stored)
        return timings is not None and self._config.set_timing_cache(timings, False)

    def save(self) -> None:
        data = bytes(self._config.get_timing_cache().serialize())
        if self._file:
            write_bytes(self._file, data)
        else:
            cache.save(self._entry, data)


def _progress_monitor(trt: Any, bar: Any, cancelled: threading.Event) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            bar.total = (bar.total or 0) + steps
            bar.set_postfix_str(phase[:40], refresh=False)

        def step_complete(self, phase: str, step: int) -> bool:
            bar.update()
            return not cancelled.is_set()

        def phase_finish(self, phase: str) -> None:
            pass

    return Monitor()
