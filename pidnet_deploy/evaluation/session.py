"""Running an unmodified ONNX graph on ONNX Runtime or OpenVINO, for checks."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.onnx_file import IMAGE
from pidnet_deploy.core.errors import require


def open_session(graph: bytes) -> Callable[[NDArray[np.uint8]], dict[str, NDArray[Any]]]:
    """Return a function from a batch of images to every output by name.

    The `export` extra cannot require ONNX Runtime, whose CPU and GPU builds overwrite each other.
    It requires OpenVINO, which is used where neither is installed.
    """
    if find_spec("onnxruntime"):
        runtime = require("onnxruntime", "cpu")
        options = runtime.SessionOptions()
        options.log_severity_level = 3
        session = runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda images: dict(zip(names, session.run(names, {IMAGE: images}), strict=True))
    core = require("openvino", "export").Core()
    compiled = core.compile_model(
        core.read_model(graph), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    return lambda images: {n: value for port, value in compiled(images).items() for n in port.names}
