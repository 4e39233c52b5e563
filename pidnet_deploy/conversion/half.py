"""Conversion of a graph's tensors and arithmetic to FP16."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from pidnet_deploy.artifacts.onnx_file import LOGITS
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.graph import rename
from pidnet_deploy.core.errors import PidnetError

_FP16_SCALES_OPSET = 19
_MIN_SCALE = float(np.finfo(np.float16).smallest_subnormal)


def to_fp16(model: onnx.ModelProto) -> None:
    """Convert an FP32 graph that ends at the logits. The logits stay FP32.

    In TensorRT's INT8 form, this converts the scales and all that is not quantised.
    """
    graph = model.graph
    scales = {node.input[1] for node in graph.node if node.op_type == "QuantizeLinear"}
    factors = {name for node in graph.node if node.op_type == "Resize" for name in node.input[2:3]}
    if scales:
        model.opset_import[0].version = max(model.opset_import[0].version, _FP16_SCALES_OPSET)
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and tensor.name not in factors:
            values = numpy_helper.to_array(tensor)
            if np.abs(values).max(initial=0) > np.finfo(np.float16).max:
                raise PidnetError(f"{tensor.name} is too large for FP16; use FP32")
            if tensor.name in scales:  # TensorRT refuses one that has been rounded to 0
                values = np.maximum(values, _MIN_SCALE)
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), tensor.name))
    for node in graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT):
                attribute.i = TensorProto.FLOAT16
    del graph.value_info[:]
    rename(graph, LOGITS, "logits.fp16")
    Builder(graph).op("Cast", LOGITS, "logits.fp16", to=TensorProto.FLOAT)
