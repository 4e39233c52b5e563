"""The `tensorrt` backend."""

import math
from collections.abc import Callable
from typing import Any

from pidnet_deploy.artifacts.card import Shape, format_size
from pidnet_deploy.artifacts.plan import details, how_to_rebuild
from pidnet_deploy.core import cache
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.runtime.base import Options
from pidnet_deploy.runtime.gpu.driver import CaptureError, GpuMemoryError, Memory
from pidnet_deploy.runtime.gpu.session import GpuModel, GpuSession
from pidnet_deploy.runtime.gpu.trt import library
from pidnet_deploy.runtime.model_file import ModelFile


class TensorRtModel(GpuModel):
    """A deserialised plan."""

    backend = "tensorrt"

    def __init__(self, file: ModelFile, options: Options) -> None:
        card = file.plan_card
        super().__init__(card, options)  # finds the GPU first: without one, TensorRT can crash
        self.precision = card.precision
        self._plan = details(card)
        self.max_batch = self._plan.maximum[0]
        rebuild = how_to_rebuild(file.path, card)
        try:
            self.library = library(self._plan.module)
        except PidnetError as error:
            raise PidnetError(f"{error}. {rebuild}") from error
        trt = self.library.module
        refusal = (
            f"{self.library.name} {self.library.version} on {self.gpu.describe()}"
            f" cannot run {file.path}"
        )
        self.library.forget_errors()
        self.library.check_driver()
        self._user_managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        with self.gpu.current():
            self._runtime = self.library.start(trt.Runtime)
            if self.library.rtx:
                validity, flags = self._runtime.get_engine_validity(file.source.data)
                if validity == trt.EngineValidity.INVALID:
                    known = trt.EngineInvalidityDiagnostics.__members__.items()
                    reasons = ", ".join(name for name, flag in known if flags & int(flag))
                    raise PidnetError(f"{refusal}: {reasons}. {rebuild}")
            self._engine = self._runtime.deserialize_cuda_engine(file.source.data)
            if self._engine is None:
                raise self.library.failure(refusal, rebuild)
            self._config = self._rtx_config() if self.library.rtx else None

    def input_shape(self, shape: Shape) -> Shape:
        batch, height, width = super().input_shape(shape)
        least, most = self._plan.minimum, self._plan.maximum
        if not (least[1] <= height <= most[1] and least[2] <= width <= most[2]):
            raise PidnetError(
                f"the image is {height}x{width}, and this plan takes {format_size(least[1:])} to"
                f" {format_size(most[1:])}; build it with a wider --min-shape and --max-shape"
            )
        return max(batch, least[0]), height, width

    def new_session(self, shape: Shape) -> GpuSession:
        self.library.forget_errors()
        # TensorRT's own allocation would be for the profile's largest shape, in every session.
        settings = self._user_managed if self._config is None else self._config
        context = self._engine.create_execution_context(settings)
        if context is None:
            failure = self.library.failure("TensorRT cannot start; is the GPU out of memory?")
            raise GpuMemoryError(str(failure))
        session = TensorRtSession(self, shape, context)
        session.parents = self._config, self._engine, self._runtime
        self._save_kernels()
        return session

    def close(self) -> None:
        self._save_kernels()  # RTX goes on specialising kernels in the background
        del self._config, self._engine

    def _rtx_config(self) -> Any:
        """TensorRT-RTX compiles its kernels at load. Keep them for the next start."""
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self._user_managed)
        config.cuda_graph_strategy = self.library.module.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._kernel_cache = config.create_runtime_cache()
        self._entry = cache.entry("rtx", self._plan.sha256, self.gpu.describe())
        if stored := cache.load(self._entry):
            self._kernel_cache.deserialize(stored)  # which ignores a stale one
        config.set_runtime_cache(self._kernel_cache)
        return config

    def _save_kernels(self) -> None:
        if self._config is not None and (kernels := self._kernel_cache.serialize()) is not None:
            cache.save(self._entry, bytes(kernels))


class TensorRtSession(GpuSession):
    """An execution context, with its activations and its CUDA graph."""

    parents: object  # TensorRT's objects that must outlive the context, even after `close`

    def __init__(self, model: TensorRtModel, shape: Shape, context: Any) -> None:
        super().__init__(model, shape)
        self._context, self._library = context, model.library
        self._tensors = {"image": self.input, "logits": self.logits}
        if model.card.output == "mask":
            self._tensors["mask"] = self.mask = Memory(model.gpu, math.prod(shape))
        elif model.card.output == "probabilities":
            size = 4 * len(model.card.classes) * math.prod(shape)
            self._tensors["probabilities"] = Memory(model.gpu, size)
        ready = context.set_input_shape("image", (*shape, 3)) and all(
            context.set_tensor_address(name, x.address) for name, x in self._tensors.items()
        )
        if not ready or not (needed := context.update_device_memory_size_for_shapes()):
            raise model.library.failure(f"TensorRT refused an input of {format_size(shape)}")
        self._activations = Memory(model.gpu, needed)
        context.set_device_memory(self._activations.address, needed)

        self._replay: Callable[[], None] | None = None
        self.launch()  # the first run sets up what a capture cannot
        self.stream.wait()
        if not model.library.rtx:  # RTX captures by itself, once it has compiled for this shape
            try:
                self._replay = self.stream.capture(self.launch)
            except CaptureError as error:
                error.warn()

    def launch(self) -> None:
        if self._replay:
            self._replay()
        elif not self._context.execute_async_v3(self.stream.handle):
            raise self._library.failure("TensorRT failed to run the plan")
