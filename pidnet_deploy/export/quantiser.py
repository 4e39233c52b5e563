"""INT8 by ONNX Runtime's quantiser, as standard Q/DQ nodes.

Activations are unsigned, so one that follows a ReLU has all 256 levels. Weights use 7 bits: a CPU
without VNNI adds pairs of products in 16 bits, and 2 * 255 * 64 is the most that fits.
"""

import copy
import logging
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from pidnet_deploy.artifacts.onnx_file import IMAGE, LOGITS, prune
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.graph import UseDef
from pidnet_deploy.core.errors import PidnetError, require
from pidnet_deploy.export.qdq import Pair, bypass, pairs
from pidnet_deploy.export.rounding import round_weights

_ZERO = 128  # the pixel value that stands for the mean


class Quantiser:
    """Calibrates an FP32 graph that ends at the logits, and then quantises any set of its convs."""

    def __init__(self, model: onnx.ModelProto, batches: Iterable[NDArray[np.uint8]]) -> None:
        self._runtime = require("onnxruntime", "cpu")
        self._tools = require("onnxruntime.quantization", "cpu")
        self._float = onnx.shape_inference.infer_shapes(model)
        self.convs = [node.name for node in model.graph.node if node.op_type == "Conv"]
        self._ranges = self._calibrate(iter(batches))

    def quantise(self, convs: Collection[str]) -> onnx.ModelProto:
        """Return a copy in which these convs, and the additions after them, are INT8."""
        model, ranges = copy.deepcopy(self._float), copy.deepcopy(self._ranges)
        links = UseDef(model.graph)
        for node in model.graph.node:
            if node.name in convs:
                rounded = round_weights(links.constant(node.input[1]))
                links.constants[node.input[1]].CopyFrom(
                    numpy_helper.from_array(rounded, node.input[1])
                )
        first = self.convs[0] in convs
        if first:
            centred = _share_one_mean(model.graph)
            low, high = (np.array([value - _ZERO], np.float32) for value in (0, 255))
            ranges[centred] = self._tools.calibrate.TensorData(lowest=low, highest=high)
        types = self._tools.QuantType
        with _quiet():
            quantiser = self._tools.QDQQuantizer(
                model,
                per_channel=True,
                reduce_range=True,
                weight_qType=types.QInt8,
                activation_qType=types.QUInt8,
                tensors_range=ranges,
                nodes_to_quantize=_with_followers(model.graph, convs),
                nodes_to_exclude=[],
                op_types_to_quantize=["Conv", "Add", "Relu", "Split"],
                extra_options={},
            )
            quantiser.quantize_model()
            quantiser.model.topological_sort()
        result: onnx.ModelProto = quantiser.model.model
        del result.metadata_props[:]
        del result.opset_import[1:]  # it declares its own domains, and uses none
        result.metadata_props.extend(self._float.metadata_props)
        bypass(result.graph, _harmful_pairs(result.graph))
        if first:
            _read_pixels_directly(result.graph)
        prune(result.graph)
        return result

    def _calibrate(self, batches: Iterator[NDArray[np.uint8]]) -> Any:
        class Reader:
            def get_next(self) -> dict[str, NDArray[np.uint8]] | None:
                return next(({IMAGE: batch} for batch in batches), None)

        try:
            with tempfile.TemporaryDirectory() as folder, _quiet():
                onnx.save(self._float, Path(folder, "float.onnx"))
                calibrator = self._tools.create_calibrator(
                    Path(folder, "float.onnx"),
                    ["Conv", "Add", "Relu", "Split"],
                    augmented_model_path=str(Path(folder, "watched.onnx")),
                    # The mean of each image's extremes, so that one odd image sets no range.
                    extra_options={"moving_average": True},
                )
                # In its own session's order, every tensor lives until the end of a run.
                options = self._runtime.SessionOptions()
                options.execution_order = self._runtime.ExecutionOrder.PRIORITY_BASED
                options.graph_optimization_level = (
                    self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
                )
                calibrator.infer_session = self._runtime.InferenceSession(
                    calibrator.augmented_model_path, options, providers=["CPUExecutionProvider"]
                )
                calibrator.collect_data(Reader())
        except OSError as error:
            raise PidnetError(f"calibration cannot write a temporary file: {error}") from error
        return calibrator.compute_data()


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep the quantiser's calls to the root logger from configuring the application's logging."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def _with_followers(graph: onnx.GraphProto, convs: Collection[str]) -> list[str]:
    """Add the residual additions, ReLUs and splits that a runtime fuses with these convs."""
    links, names = UseDef(graph), []
    for node in graph.node:
        if node.name in convs:
            names.append(node.name)
            for kind in ("Add", "Relu", "Split"):
                users = links.users[node.output[0]]
                if (
                    len(users) == 1
                    and users[0].op_type == kind
                    and users[0].input[0] in node.output
                ):
                    node = users[0]
                    names.append(node.name)
    return names


def _harmful_pairs(graph: onnx.GraphProto) -> list[Pair]:
    """Rounding the logits only moves the mask's edges. OpenVINO pads a pool of bytes wrongly."""
    users = UseDef(graph).users
    return [
        pair
        for pair in pairs(graph)
        if pair.output == LOGITS
        or any(user.op_type == "AveragePool" for user in users[pair.output])
    ]


def _share_one_mean(graph: onnx.GraphProto) -> str:
    """Move the three means into the first conv's bias, and return that conv's input.

    The pixels then are the quantised input as they stand, with `_ZERO` as their zero point. Only
    the padding differs: it is that grey, in place of the mean colour.
    """
    links = UseDef(graph)
    conv = next(node for node in graph.node if node.op_type == "Conv")
    centre, builder = next(node for node in graph.node if node.op_type == "Sub"), Builder(graph)
    mean, weight, bias = map(links.constant, (centre.input[1], *conv.input[1:]))
    shifted = bias + (weight * (_ZERO - mean[0, :, None, None])).sum((1, 2, 3))
    conv.input[2] = builder.constant(conv.input[2], shifted)
    centre.input[1] = builder.constant("input.zero", _ZERO)
    return conv.input[0]


def _read_pixels_directly(graph: onnx.GraphProto) -> None:
    """Write the cast and the subtraction as a DQ, which runtimes cancel against the Q after it."""
    centre, quantise = (
        next(node for node in graph.node if node.op_type == kind)
        for kind in ("Sub", "QuantizeLinear")
    )
    inputs = [IMAGE, *quantise.input[1:]]
    centre.CopyFrom(onnx.helper.make_node("DequantizeLinear", inputs, centre.output, centre.name))
