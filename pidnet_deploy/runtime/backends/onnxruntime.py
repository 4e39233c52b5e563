"""The `onnxruntime` backend, on the CPU or through its CUDA provider."""

import logging
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.onnx_file import IMAGE, LOGITS, OPSET
from pidnet_deploy.conversion.graph import relabel_opset
from pidnet_deploy.conversion.half import to_fp16
from pidnet_deploy.core.errors import PidnetError, install_hint, require, summary
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.runtime.artefact import Artefact
from pidnet_deploy.runtime.base import PhaseTimer, Request
from pidnet_deploy.runtime.host import HostEngine

_log = logging.getLogger(__name__)
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_SIZE_OPERATORS = ("Shape", "Concat")  # which compute a dynamic graph's sizes, best on the CPU


class OnnxRuntimeEngine(HostEngine):
    """Runs the graph up to the logits."""

    backend = "onnxruntime"

    def __init__(self, artefact: Artefact, request: Request) -> None:
        runtime = require("onnxruntime", "cpu" if request.gpu is None else "gpu")
        graph, card = artefact.network
        super().__init__(card, request)
        self.precision = card.precision
        providers: list[Any] = [_CPU]
        if request.gpu is None:
            if card.precision == "fp16":  # the CPU provider widens FP16 convs
                self.precision = "fp32"
                relabel_opset(graph, 19)  # at 18 it turns FP16 ReLUs into Max, and fuses none
        else:
            if _CUDA not in runtime.get_available_providers():
                raise PidnetError(
                    "this ONNX Runtime has no CUDA provider: uninstall onnxruntime, then "
                    + install_hint("gpu")
                )
            if hasattr(runtime, "preload_dlls"):
                runtime.preload_dlls()
            providers.insert(0, (_CUDA, {"device_id": request.gpu, "use_tf32": 0}))
            relabel_opset(graph, OPSET)
            if (card.precision, request.precision) == ("fp32", "fp16"):
                to_fp16(graph)
                self.precision = "fp16"

        options = runtime.SessionOptions()
        options.log_severity_level = 4  # failures arrive as exceptions
        options.intra_op_num_threads = request.threads
        # Otherwise its threads spin after each run, on the cores that the mask kernel needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if request.gpu is not None:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            self._session = runtime.InferenceSession(
                graph.SerializeToString(), options, providers=providers, enable_fallback=False
            )
        except Exception as error:  # its errors share no base class
            raise PidnetError(
                f"ONNX Runtime cannot load {artefact.path}: {summary(error)}"
            ) from error
        if request.gpu is not None and _CUDA not in self._session.get_providers():
            raise PidnetError(
                "ONNX Runtime could not start CUDA; check that its CUDA and cuDNN are installed"
            )
        if request.gpu is not None and (left := _operators_on_cpu(self._session)):
            _log.warning(
                "ONNX Runtime %s has no CUDA kernel for %s. They run on the CPU, which is slow;"
                " upgrade onnxruntime-gpu, or choose another backend",
                runtime.__version__,
                ", ".join(f"{count} {kind} nodes" for kind, count in left.items()),
            )

    def logits(self, batch: NDArray[np.uint8], timer: PhaseTimer) -> Logits:
        try:
            logits: Logits = self._session.run([LOGITS], {IMAGE: batch})[0]
        except Exception as error:
            raise PidnetError(f"ONNX Runtime failed on {self.device}: {summary(error)}") from error
        return logits


def _operators_on_cpu(session: Any) -> Counter[str]:
    """Count the network's nodes that the CPU provider was given. Older releases do not tell."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return Counter()
    return Counter(
        node.op_type
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == _CPU
        for node in part.get_nodes()
        if node.op_type not in _SIZE_OPERATORS
    )
