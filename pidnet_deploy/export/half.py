"""FP16, carried in the graph's own types."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from pidnet_deploy.errors import PidnetError
from pidnet_deploy.export.builder import Builder
from pidnet_deploy.export.graph import LOGITS, rename


def to_fp16(model: onnx.ModelProto) -> None:
    """Convert an FP32 graph that ends at the logits. They are handed out as FP32."""
    graph = model.graph
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor)
            if np.abs(values).max(initial=0) > np.finfo(np.float16).max:
                raise PidnetError(f"{tensor.name} is too large for FP16; use FP32")
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), tensor.name))
    for node in graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT):
                attribute.i = TensorProto.FLOAT16
    del graph.value_info[:]
    rename(graph, LOGITS, "logits.fp16")
    Builder(graph).op("Cast", LOGITS, "logits.fp16", to=TensorProto.FLOAT)
