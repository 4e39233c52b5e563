"""Checking an unmodified ONNX graph, by running it on ONNX Runtime or OpenVINO."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pidnet_deploy.core.errors import CheckError, require
from pidnet_deploy.core.files import read_bytes
from pidnet_deploy.imaging import reference
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.runtime.segmenter import Segmenter

_DYNAMIC_SIZE = (360, 480)


def open_session(graph: bytes) -> Callable[[NDArray[Any]], dict[str, NDArray[Any]]]:
    """Return a function from a batch of images to every output by name.

    The `export` extra cannot require ONNX Runtime, whose CPU and GPU builds overwrite each other.
    It requires OpenVINO, which is used where neither is installed.
    """
    if find_spec("onnxruntime"):
        runtime = require("onnxruntime", "cpu")
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # failures arrive as exceptions
        session = runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        image, names = session.get_inputs()[0], [output.name for output in session.get_outputs()]
        return lambda x: dict(zip(names, session.run(names, {image.name: x}), strict=True))
    return open_on_openvino(graph)


def open_on_openvino(graph: bytes) -> Callable[[NDArray[Any]], dict[str, NDArray[Any]]]:
    """Do as `open_session` does, on OpenVINO in FP32."""
    core = require("openvino", "export").Core()
    compiled = core.compile_model(
        core.read_model(graph), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    return lambda images: {n: value for port, value in compiled(images).items() for n in port.names}


def matches_logits(output: NDArray[Any], logits: reference.Logits, align_corners: bool) -> bool:
    """Say whether a mask or probabilities are those of the upsampled logits, within rounding."""
    size = output.shape[-2], output.shape[-1]
    planes = (reference.bilinear(plane, size, align_corners=align_corners) for plane in logits)
    tolerance = 1e-3 * max(1, np.abs(logits).max())
    if output.ndim == 2:
        best = np.full(size, -np.inf, np.float32)
        chosen = best.copy()
        for index, scores in enumerate(planes):
            np.maximum(best, scores, out=best)
            np.copyto(chosen, scores, where=output == index)
        return bool((best - chosen).max() <= tolerance)
    expected = np.stack([*planes])
    np.exp(expected - expected.max(0), out=expected)
    expected /= expected.sum(0)
    return bool(np.abs(expected - output).max() <= tolerance)


def check_onnx_output(engine: Segmenter, image: Pixels) -> list[str]:
    """Check a file's mask or probabilities, which only other programs read. Return any notes."""
    card = engine.card
    if engine.kind != "ONNX file" or card.output == "logits":
        return []
    if not any(map(find_spec, ("onnxruntime", "openvino"))):
        return [f"the file's own {card.output} output was not checked, which needs the cpu extra"]
    from pidnet_deploy.artifacts.onnx_file import LOGITS  # slow, and not needed for a plan

    height, width = card.size or _DYNAMIC_SIZE
    pixels = np.asarray(Image.fromarray(image).resize((width, height)))
    outputs = open_session(read_bytes(engine.path))(np.stack([pixels] * (card.batch or 1)))
    if outputs[LOGITS].shape[1] == 1:
        return [
            f"the file's own {card.output} output has no background, and is right only through"
            " Segmenter; export it again for other programs"
        ]
    if not matches_logits(outputs[card.output][0], outputs[LOGITS][0], card.align_corners):
        raise CheckError(
            f"the {card.output} output of {engine.path} does not follow from its logits;"
            " export it again"
        )
    return []
