"""A PyTorch model to an ONNX graph, and the check that the two agree."""

import numpy as np
import onnx
import torch
from msgspec.structs import replace

from pidnet_deploy.accuracy.comparison import Comparator, Prediction
from pidnet_deploy.accuracy.gate import GATES
from pidnet_deploy.card import Card
from pidnet_deploy.errors import CheckError
from pidnet_deploy.export.builder import Builder
from pidnet_deploy.export.graph import IMAGE, IR_VERSION, LOGITS, OPSET, declare, rename
from pidnet_deploy.export.output_check import follows_from_logits
from pidnet_deploy.export.session import open_session
from pidnet_deploy.export.translate import translate
from pidnet_deploy.models.fusion import fold_input_scale, fuse
from pidnet_deploy.models.network import PIDNet, normalise
from pidnet_deploy.scene import street_scene
from pidnet_deploy.version import VERSION

_DYNAMIC_SIZES = ((192, 256), (129, 203))


def network_graph(model: PIDNet, card: Card) -> onnx.ModelProto:
    """Return the fused FP32 graph from uint8 images to the logits."""
    fused = fuse(model)
    fold_input_scale(fused)
    result = onnx.helper.make_model(
        onnx.GraphProto(name=f"pidnet_{card.variant}"),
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


def check_against(model: PIDNet, graph: bytes, card: Card) -> float:
    """Run a graph beside the unfused model, and return the relative error of its logits."""
    # A network that has had little training is so unsure that rounding alone changes its masks.
    gate = replace(GATES[card.precision], min_agreement=0, max_class_loss=None)
    comparator, run = Comparator(card.classes, card.size), open_session(graph)
    for size in [card.size] if card.size else _DYNAMIC_SIZES:
        batch = card.batch or 2
        scenes = np.stack([street_scene(size, seed) for seed in range(min(batch, 2))])
        with torch.inference_mode():
            expected = model(normalise(torch.from_numpy(scenes), card)).numpy()
        order = np.arange(batch) % 2
        outputs = run(scenes[order])
        for pair in zip(outputs[LOGITS], expected[order], strict=True):
            ours, theirs = (Prediction(each.argmax(0).astype(np.uint8), each) for each in pair)
            comparator.add(ours, theirs)
        if failures := gate.failures(comparator.result()):
            raise CheckError(
                f"the {card.precision.upper()} graph does not match PyTorch:"
                f" {'; '.join(failures)}; nothing was written"
            )
        last = outputs[card.output][-1], outputs[LOGITS][-1]
        if card.output != "logits" and not follows_from_logits(*last):
            raise CheckError(
                f"the graph's {card.output} does not follow from its logits; nothing was written"
            )
    return comparator.result().logit_error or 0.0
