"""A PyTorch model to an ONNX graph."""

import numpy as np
import onnx
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.artifacts.onnx_file import IR_VERSION, LOGITS, NORMALISED, OPSET, declare
from pidnet_deploy.conversion.builder import Builder, centred_planes
from pidnet_deploy.conversion.graph import UseDef, rename
from pidnet_deploy.conversion.translate import translate
from pidnet_deploy.core.version import VERSION
from pidnet_deploy.models.fusion import fuse
from pidnet_deploy.models.network import Network


def network_graph(model: Network, card: Card) -> onnx.ModelProto:
    """Return the fused FP32 graph from uint8 images to the logits."""
    result = _empty_model(card)
    builder = Builder(result.graph)
    x = centred_planes(builder, 255 * np.array(card.mean), card.size)
    rename(result.graph, translate(fuse(model), builder, x), LOGITS)
    fold_input_scale(result.graph, x, model.card)
    declare(result, replace(card, output="logits", precision="fp32"))
    return result


def plain_graph(model: Network, card: Card) -> onnx.ModelProto:
    """Return the fused FP32 graph from normalised float NCHW images to the logits."""
    result = _empty_model(card)
    rename(result.graph, translate(fuse(model), Builder(result.graph), NORMALISED), LOGITS)
    declare(result, card)
    shape = card.batch or "batch", 3, *(card.size or ("height", "width"))
    planes = onnx.helper.make_tensor_value_info(NORMALISED, onnx.TensorProto.FLOAT, shape)
    result.graph.input[0].CopyFrom(planes)
    return result


def _empty_model(card: Card) -> onnx.ModelProto:
    return onnx.helper.make_model(
        onnx.GraphProto(name=card.file_stem),
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="pidnet-deploy",
        producer_version=VERSION,
    )


def fold_input_scale(graph: onnx.GraphProto, pixels: str, card: Card) -> None:
    """Move the division by `255 * std` into the convs that read the centred pixels.

    The mean cannot be folded as well: those convs pad with zeros after normalisation.
    """
    use_def = UseDef(graph)
    for conv in use_def.users[pixels]:
        if conv.op_type != "Conv":
            raise NotImplementedError(f"{conv.name} reads the image, which only a conv may")
        weight = use_def.constant(conv.input[1])
        use_def.set_constant(conv.input[1], weight / (255 * np.array(card.std))[:, None, None])
