"""A PyTorch model to an ONNX graph."""

import numpy as np
import onnx
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.artifacts.onnx_file import IMAGE, IR_VERSION, LOGITS, OPSET, declare
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.graph import rename
from pidnet_deploy.conversion.translate import translate
from pidnet_deploy.core.version import VERSION
from pidnet_deploy.models.fusion import fold_input_scale, fuse
from pidnet_deploy.models.network import PIDNet


def network_graph(model: PIDNet, card: Card) -> onnx.ModelProto:
    """Return the fused FP32 graph from uint8 images to the logits."""
    fused = fuse(model)
    fold_input_scale(fused)
    result = onnx.helper.make_model(
        onnx.GraphProto(name=card.file_stem),
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="pidnet-deploy",
        producer_version=VERSION,
    )
    builder = Builder(result.graph)
    x = builder.op("Cast", "input.float", IMAGE, to=onnx.TensorProto.FLOAT)
    # While the channels are still last, so that runtimes fold the transpose into the first conv.
    # A whole row of means lets them subtract in long runs.
    means = np.tile(255 * np.array(card.mean), (card.size[1] if card.size else 1, 1))
    x = builder.op("Sub", "input.centred", x, builder.constant("input.mean", means))
    x = builder.op("Transpose", "input.planes", x, perm=[0, 3, 1, 2])
    rename(result.graph, translate(fused, builder, x), LOGITS)
    declare(result, replace(card, output="logits", precision="fp32"))
    return result
