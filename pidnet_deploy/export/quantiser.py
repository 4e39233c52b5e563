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

from pidnet_deploy.artifacts.onnx_file import IMAGE, LOGITS, prune
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.graph import UseDef
from pidnet_deploy.core.errors import PidnetError, require
from pidnet_deploy.export.blocks import conv_nodes, input_nodes
from pidnet_deploy.export.qdq import QdqPair, bypass, qdq_pairs
from pidnet_deploy.export.rounding import round_weights

_ZERO = 128  # the pixel value that stands for the mean
_OPERATORS = ["Conv", "Add", "Relu", "Split"]  # that are quantised, in the order that runtimes fuse


class Quantiser:
    """Calibrates an FP32 graph that ends at the logits, and then quantises any set of its convs."""

    def __init__(self, model: onnx.ModelProto, batches: Iterable[NDArray[np.uint8]]) -> None:
        self._runtime = require("onnxruntime", "cpu")
        self._tools = require("onnxruntime.quantization", "cpu")
        self._float = onnx.shape_inference.infer_shapes(model)
        self.convs = [node.name for node in conv_nodes(model.graph)]
        self._ranges = self._calibrate(iter(batches))

    def quantise(self, convs: Collection[str]) -> onnx.ModelProto:
        """Return a copy in which these convs, and the additions after them, are INT8."""
        model, ranges = copy.deepcopy(self._float), copy.deepcopy(self._ranges)
        use_def = UseDef(model.graph)
        for node in model.graph.node:
            if node.name in convs:
                use_def.set_constant(node.input[1], round_weights(use_def.constant(node.input[1])))
        first = all(conv.name in convs for conv in input_nodes(use_def)[2])
        if first:
            centred = _fold_means_into_bias(model.graph)
            low, high = (np.array([value - _ZERO], np.float32) for value in (0, 255))
            ranges[centred] = self._tools.calibrate.TensorData(lowest=low, highest=high)
        types = self._tools.QuantType
        with _root_logger_untouched():
            quantiser = self._tools.QDQQuantizer(
                model,
                per_channel=True,
                reduce_range=True,
                weight_qType=types.QInt8,
                activation_qType=types.QUInt8,
                tensors_range=ranges,
                nodes_to_quantize=_with_fused_nodes(model.graph, convs),
                nodes_to_exclude=[],
                op_types_to_quantize=_OPERATORS,
                extra_options={},
            )
            quantiser.quantize_model()
            quantiser.model.topological_sort()
        result: onnx.ModelProto = quantiser.model.model
        del result.metadata_props[:]
        del result.opset_import[1:]  # it declares its own domains, and uses none
        result.metadata_props.extend(self._float.metadata_props)
        bypass(result.graph, _unwanted_pairs(result.graph))
        if first:
            _read_pixels_directly(result.graph)
        prune(result.graph)
        return result

    def _calibrate(self, batches: Iterator[NDArray[np.uint8]]) -> Any:
        class Reader:
            def get_next(self) -> dict[str, NDArray[np.uint8]] | None:
                return next(({IMAGE: batch} for batch in batches), None)

        try:
            with tempfile.TemporaryDirectory() as folder, _root_logger_untouched():
                onnx.save(self._float, Path(folder, "float.onnx"))
                calibrator = self._tools.create_calibrator(
                    Path(folder, "float.onnx"),
                    _OPERATORS,
                    augmented_model_path=str(Path(folder, "augmented.onnx")),
                    # The mean of each image's extremes, so that one odd image sets no range.
                    extra_options={"moving_average": True},
                )
                # In the default execution order, every tensor lives until the end of a run.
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
def _root_logger_untouched() -> Iterator[None]:
    """Keep the quantiser's calls to the root logger from configuring the application's logging."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def _with_fused_nodes(graph: onnx.GraphProto, convs: Collection[str]) -> list[str]:
    """Add the residual additions, ReLUs and splits that a runtime fuses with these convs."""
    use_def, names = UseDef(graph), []
    for node in graph.node:
        if node.name in convs:
            names.append(node.name)
            for kind in _OPERATORS[1:]:
                users = use_def.users[node.output[0]]
                if (
                    len(users) == 1
                    and users[0].op_type == kind
                    and users[0].input[0] in node.output
                ):
                    node = users[0]
                    names.append(node.name)
    return names


def _unwanted_pairs(graph: onnx.GraphProto) -> list[QdqPair]:
    """List the Q/DQ pairs on the logits and before average pools.

    Rounding the logits only moves the mask's edges, and OpenVINO pads a uint8 pool wrongly.
    """
    users = UseDef(graph).users
    return [
        pair
        for pair in qdq_pairs(graph)
        if pair.output == LOGITS
        or any(user.op_type == "AveragePool" for user in users[pair.output])
    ]


def _fold_means_into_bias(graph: onnx.GraphProto) -> str:
    """Move the three means into the bias of each conv that reads the image, and return its input.

    The pixels then are the quantised input as they stand, with `_ZERO` as their zero point. Only
    the padding differs: it is that grey, in place of the mean colour.
    """
    use_def = UseDef(graph)
    (subtract, transpose, convs), builder = input_nodes(use_def), Builder(graph)
    offset = _ZERO - use_def.constant(subtract.input[1])[0, :, None, None]
    for conv in convs:
        weight, *bias = map(use_def.constant, conv.input[1:])
        shifted = sum(bias) + (weight * offset).sum((1, 2, 3))
        conv.input[2:] = [builder.constant(conv.input[-1], shifted)]
    subtract.input[1] = builder.constant("input.zero", _ZERO)
    return transpose.output[0]


def _read_pixels_directly(graph: onnx.GraphProto) -> None:
    """Write the cast and the subtraction as a DQ, which runtimes cancel against the Q after it."""
    subtract, _, (quantise, *_) = input_nodes(UseDef(graph))  # that Q is now before the convs
    inputs, outputs = [IMAGE, *quantise.input[1:]], subtract.output
    subtract.CopyFrom(onnx.helper.make_node("DequantizeLinear", inputs, outputs, subtract.name))
