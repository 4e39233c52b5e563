"""The `tensorrt` backend."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from pidnet_deploy.artifacts.card import Shape, format_size
from pidnet_deploy.artifacts.plan import details, how_to_rebuild
from pidnet_deploy.core import cache
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.runtime.artefact import Artefact
from pidnet_deploy.runtime.base import Request
from pidnet_deploy.runtime.gpu.driver import CaptureError, GpuMemoryError, Memory, Stream
from pidnet_deploy.runtime.gpu.pipeline import GpuEngine, NetworkBinding
from pidnet_deploy.runtime.gpu.trt import library


class TensorRtEngine(GpuEngine):
    """Runs a plan, with one execution context and one CUDA graph in each lane."""

    backend = "tensorrt"

    def __init__(self, artefact: Artefact, request: Request) -> None:
        card = artefact.plan_card
        super().__init__(card, request)  # finds the GPU first: without one, TensorRT can crash
        self.precision = card.precision
        self._plan = details(card)
        self._kernel_cache: Any = None
        rebuild = how_to_rebuild(artefact.path, card)
        try:
            self._library = library(self._plan.module)
        except PidnetError as error:
            raise PidnetError(f"{error}. {rebuild}") from error
        trt = self._library.module
        refusal = (
            f"{self._library.name} {self._library.version} on {self.hardware.describe()}"
            f" cannot run {artefact.path}"
        )
        self._library.forget_errors()
        self._library.check_driver()
        self._user_managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        with self.hardware.current():
            self._runtime = self._library.start(trt.Runtime)
            if self._library.rtx:
                validity, flags = self._runtime.get_engine_validity(artefact.source.data)
                if validity == trt.EngineValidity.INVALID:
                    known = trt.EngineInvalidityDiagnostics.__members__.items()
                    reasons = ", ".join(name for name, flag in known if flags & int(flag))
                    raise PidnetError(f"{refusal}: {reasons}. {rebuild}")
            self._engine = self._runtime.deserialize_cuda_engine(artefact.source.data)
            if self._engine is None:
                raise self._library.failure(refusal, rebuild)
            self._config = self._rtx_config() if self._library.rtx else None

    @property
    def most_images(self) -> int:
        return self._plan.maximum[0]

    def input_shape(self, images: Sequence[Pixels]) -> Shape:
        batch, height, width = super().input_shape(images)
        least, most = self._plan.minimum, self._plan.maximum
        if not (least[1] <= height <= most[1] and least[2] <= width <= most[2]):
            raise PidnetError(
                f"the image is {height}x{width}, and this plan takes {format_size(least[1:])} to"
                f" {format_size(most[1:])}; build it with a wider --min-shape and --max-shape"
            )
        return max(batch, least[0]), height, width

    def bind(self, shape: Shape, image: Memory, stream: Stream) -> NetworkBinding:
        self._library.forget_errors()
        # TensorRT's own allocation would be for the profile's largest shape, in every lane.
        options = self._user_managed if self._config is None else self._config
        context = self._engine.create_execution_context(options)
        if context is None:
            failure = self._library.failure("TensorRT cannot start; is the GPU out of memory?")
            raise GpuMemoryError(str(failure))
        classes = len(self.card.classes)
        sizes = {
            "logits": 4 * shape[0] * classes * math.prod(self.card.logits_size(shape[1:])),
            "mask": math.prod(shape),
            "probabilities": 4 * classes * math.prod(shape),
        }
        buffers: dict[str, Memory] = {
            name: Memory(self.hardware, sizes[name]) for name in {"logits", self.card.output}
        }
        ready = context.set_input_shape("image", (*shape, 3)) and all(
            context.set_tensor_address(name, memory.address)
            for name, memory in {"image": image, **buffers}.items()
        )
        if not ready or not (needed := context.update_device_memory_size_for_shapes()):
            raise self._library.failure(f"TensorRT refused an input of {format_size(shape)}")
        activations = Memory(self.hardware, needed)
        context.set_device_memory(activations.address, activations.size)
        library = self._library

        def enqueue() -> None:
            if not context.execute_async_v3(stream.handle):
                raise library.failure("TensorRT failed to run the plan")

        enqueue()  # the first run sets up what a capture cannot
        stream.wait()
        self._save_kernels()
        launch: Callable[[], None] = enqueue
        if not library.rtx:  # RTX captures by itself, once it has compiled this shape's kernels
            try:
                launch = stream.capture(enqueue)
            except CaptureError as error:
                error.warn()
        mask = buffers["mask"].address if "mask" in buffers else None
        return NetworkBinding(
            launch, buffers["logits"].address, mask, (context, buffers, activations)
        )

    def close(self) -> None:
        with self.hardware.current():
            self._save_kernels()  # RTX goes on specialising kernels in the background
            super().close()
            self._config = self._kernel_cache = self._engine = None

    def _rtx_config(self) -> Any:
        """TensorRT-RTX compiles its kernels at load. Keep them for the next start."""
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self._user_managed)
        config.cuda_graph_strategy = self._library.module.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._kernel_cache = config.create_runtime_cache()
        self._entry = cache.entry("rtx", self._plan.sha256, self.hardware.describe())
        if stored := cache.load(self._entry):
            self._kernel_cache.deserialize(stored)  # which ignores a stale one
        config.set_runtime_cache(self._kernel_cache)
        return config

    def _save_kernels(self) -> None:
        if self._config is not None and (kernels := self._kernel_cache.serialize()) is not None:
            cache.save(self._entry, bytes(kernels))
