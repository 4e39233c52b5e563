"""The `openvino` backend, on the CPU."""

import io
import os
import threading

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.compiler.cpu.target import host
from pidnet_deploy.core import cache
from pidnet_deploy.core.errors import PidnetError, require, summary
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.runtime.artefact import Artefact
from pidnet_deploy.runtime.base import PhaseTimer, Request
from pidnet_deploy.runtime.host import HostEngine

_HINTS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "f32"}


class OpenVinoEngine(HostEngine):
    """Runs the graph up to the logits."""

    backend = "openvino"

    def __init__(self, artefact: Artefact, request: Request) -> None:
        core = require("openvino", "cpu").Core()
        graph, card = artefact.network
        super().__init__(card, request)
        self.precision = card.precision
        if card.precision != "int8" and request.precision != "int8":
            wanted = request.precision or card.precision
            in_hardware = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
            self.precision = wanted if wanted.upper() in in_hardware else "fp32"
        settings = {
            "INFERENCE_PRECISION_HINT": _HINTS[self.precision],  # its default is BF16 or FP16
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": request.threads,
            "ENABLE_CPU_PINNING": False,  # the application's threads share these cores
        }
        version, processor = core.get_versions("CPU")["CPU"].build_number, host()
        key = (
            artefact.source.weights.sha256,
            settings,
            version,
            processor,
            os.environ.get("ONEDNN_MAX_CPU_ISA"),
        )
        entry = cache.entry("openvino", *key, cache.code_stamp())
        try:
            if stored := cache.load(entry):
                compiled = core.import_model(stored, "CPU", settings)
            else:
                model = core.read_model(graph.SerializeToString())
                compiled = core.compile_model(model, "CPU", settings)
                compiled.export_model(blob := io.BytesIO())
                cache.save(entry, blob.getvalue())
        except RuntimeError as error:
            raise PidnetError(f"OpenVINO cannot load {artefact.path}: {summary(error)}") from error
        self.request = compiled.create_infer_request()
        self._turn = threading.Lock()  # one call already uses every thread

    def logits(self, batch: NDArray[np.uint8], timer: PhaseTimer) -> Logits:
        try:
            with self._turn:
                logits: Logits = self.request.infer([batch], share_inputs=True)[0]
        except RuntimeError as error:
            raise PidnetError(f"OpenVINO failed: {summary(error)}") from error
        return logits
