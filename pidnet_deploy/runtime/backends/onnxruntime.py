"""The `onnxruntime` backend, on the CPU or through its CUDA provider."""

import logging
import os
from collections import Counter
from functools import partial
from typing import Any

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.artifacts.onnx_file import IMAGE, LOGITS, OPSET
from pidnet_deploy.conversion.graph import relabel_opset
from pidnet_deploy.conversion.half import to_fp16
from pidnet_deploy.core.errors import PidnetError, install_hint, require, summary
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.reference import Logits
from pidnet_deploy.runtime.base import Batch, HostModel, HostSession, Options, PhaseTimer
from pidnet_deploy.runtime.model_file import ModelFile

_log = logging.getLogger(__name__)
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_SIZE_OPERATORS = ("Shape", "Concat")  # which compute a dynamic graph's sizes, best on the CPU


class OnnxRuntimeModel(HostModel):
    """Runs the graph up to the logits."""

    backend = "onnxruntime"
    concurrent = True

    def __init__(self, file: ModelFile, options: Options) -> None:
        runtime = require("onnxruntime", "cpu" if options.gpu is None else "gpu")
        graph, card = file.network
        super().__init__(card, options)
        self.precision = card.precision
        providers: list[Any] = [_CPU]
        if options.gpu is None:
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
            providers.insert(0, (_CUDA, {"device_id": options.gpu, "use_tf32": 0}))
            relabel_opset(graph, OPSET)
            if (card.precision, options.precision) == ("fp32", "fp16"):
                to_fp16(graph)
                self.precision = "fp16"

        settings = runtime.SessionOptions()
        settings.log_severity_level = 4  # failures arrive as exceptions
        settings.intra_op_num_threads = options.threads
        # Otherwise its threads spin after each run, on the cores that the mask kernel needs.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if options.gpu is not None:
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        load = partial(runtime.InferenceSession, providers=providers, enable_fallback=False)
        self._load = partial(load, graph.SerializeToString(), settings)
        try:
            loaded = self._load()
        except Exception as error:  # its errors share no base class
            raise PidnetError(f"ONNX Runtime cannot load {file.path}: {summary(error)}") from error
        self._by_process = {os.getpid(): loaded}
        if options.gpu is not None and _CUDA not in loaded.get_providers():
            raise PidnetError(
                "ONNX Runtime could not start CUDA; check that its CUDA and cuDNN are installed"
            )
        if options.gpu is not None and (left := _operators_on_cpu(loaded)):
            _log.warning(
                "ONNX Runtime %s has no CUDA kernel for %s. They run on the CPU, which is slow;"
                " upgrade onnxruntime-gpu, or choose another backend",
                runtime.__version__,
                ", ".join(f"{count} {kind} nodes" for kind, count in left.items()),
            )

    def new_session(self, size: Size, workers: Workers) -> HostSession:
        return self._run  # ONNX Runtime allocates for each call

    def _run(self, batch: Batch, timer: PhaseTimer) -> Logits:
        try:
            if os.getpid() not in self._by_process:  # its threads do not survive a fork
                self._by_process[os.getpid()] = self._load()
            return self._by_process[os.getpid()].run([LOGITS], {IMAGE: batch})[0]
        except Exception as error:
            raise PidnetError(f"ONNX Runtime failed on {self.device}: {summary(error)}") from error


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
