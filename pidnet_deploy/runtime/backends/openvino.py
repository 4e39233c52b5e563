"""The `openvino` backend, on the CPU."""

import io
import os

from pidnet_deploy.artifacts.card import NOT_ON_OPENVINO, Size
from pidnet_deploy.codegen.target import host
from pidnet_deploy.core import cache
from pidnet_deploy.core.errors import PidnetError, UnsupportedError, require, summary
from pidnet_deploy.core.workers import ThreadPool, Workers
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.runtime.base import Batch, HostModel, HostSession, Options, PhaseTimer
from pidnet_deploy.runtime.model_file import ModelFile

_HINTS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "f32"}


class OpenVinoModel(HostModel):
    """Runs the graph up to the logits."""

    backend = "openvino"

    def __init__(self, file: ModelFile, options: Options) -> None:
        core = require("openvino", "cpu").Core()
        # The thread that loads the CPU plugin gets a signal stack, which can be left dangling when
        # several cores are freed. On the main thread, the next Ctrl-C would then be a crash.
        version = ThreadPool(1).submit(core.get_versions, "CPU").wait()["CPU"].build_number
        graph, card = file.network
        if card.config.get(NOT_ON_OPENVINO):
            raise UnsupportedError(f"it does not reproduce the network in {file.path}")
        super().__init__(card, options)
        self.precision = card.precision
        if card.precision != "int8" and options.precision != "int8":
            wanted = options.precision or card.precision
            in_hardware = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
            self.precision = wanted if wanted.upper() in in_hardware else "fp32"
        settings = {
            "INFERENCE_PRECISION_HINT": _HINTS[self.precision],  # its default is BF16 or FP16
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": options.threads,
            "ENABLE_CPU_PINNING": False,  # the application's threads share these cores
        }
        isa_limit = os.environ.get("ONEDNN_MAX_CPU_ISA")
        key = file.source.weights.sha256, settings, version, host(), isa_limit
        entry = cache.entry("openvino", *key, cache.source_hash())
        try:
            if stored := cache.load(entry):
                self.compiled = core.import_model(stored, "CPU", settings)
            else:
                model = core.read_model(graph.SerializeToString())
                self.compiled = core.compile_model(model, "CPU", settings)
                self.compiled.export_model(blob := io.BytesIO())
                cache.save(entry, blob.getvalue())
        except RuntimeError as error:
            raise PidnetError(f"OpenVINO cannot load {file.path}: {summary(error)}") from error

    def new_session(self, size: Size, workers: Workers) -> HostSession:
        request = self.compiled.create_infer_request()

        def run(batch: Batch, timer: PhaseTimer) -> Logits:
            try:
                return request.infer([batch], share_inputs=True)[0]
            except RuntimeError as error:
                raise PidnetError(f"OpenVINO failed: {summary(error)}") from error

        return run
