"""What an ONNX file is made from: a network in PyTorch, or a foreign ONNX file."""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING

import onnx
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import NOT_ON_OPENVINO, Card
from pidnet_deploy.artifacts.onnx_file import LOGITS, declare
from pidnet_deploy.conversion import half, outputs
from pidnet_deploy.conversion.foreign.convert import foreign_graph
from pidnet_deploy.conversion.foreign.original import Original
from pidnet_deploy.core.errors import CheckError, PidnetError, require, summary
from pidnet_deploy.evaluation.onnx_check import matches_logits, open_on_openvino, open_session
from pidnet_deploy.export.check import Outputs, check_against, torch_logits
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.imaging.scene import street_scene

if TYPE_CHECKING:
    from pidnet_deploy.models.network import Network


_log = logging.getLogger(__name__)


def checked_graph(model: Network | Original, card: Card) -> tuple[onnx.ModelProto, Card, float]:
    """Return the finished float graph, its card, and the relative error of its logits."""
    if isinstance(model, Original):
        graph, card = foreign_graph(model, card)
        data = _finish(graph, card)
        error, on_openvino = _check_foreign(model, data, card)
        if not on_openvino:
            _log.warning("OpenVINO does not reproduce %s, so it will not be used", model.path)
            declare(graph, card := replace(card, config=card.config | {NOT_ON_OPENVINO: True}))
        return graph, card, error
    simplifier = require("onnxsim", "export")
    from pidnet_deploy.conversion.convert import network_graph

    graph, _ = simplifier.simplify(network_graph(model, card))
    del graph.metadata_props[:]  # the simplifier's own statistics
    run = open_session(_finish(graph, card))
    return graph, card, check_against(partial(torch_logits, model), run, card)


def _finish(graph: onnx.ModelProto, card: Card) -> bytes:
    if card.precision == "fp16":
        half.to_fp16(graph)
    outputs.add_outputs(graph, card)
    return graph.SerializeToString()


def _check_foreign(original: Original, graph: bytes, card: Card) -> tuple[float, bool]:
    """Check the logits against the original's, and that its own output follows from those.

    Return their error, and whether OpenVINO gives them too: it differs on a few rare operators.
    """
    assert card.size is not None
    unchanged = open_session(original.wrapped(card, upsampled=False).SerializeToString())

    def expected(images: Pixels) -> Outputs:
        batches = (image[None].repeat(original.batch or 1, 0) for image in images)
        return [unchanged(batch)[LOGITS][0] for batch in batches]

    scene = street_scene(card.size, 0)
    if not matches_logits(original.mask(scene), expected(scene[None])[0], card.align_corners):
        raise CheckError(
            f"the output of {original.path} does not follow from the scores that were found in"
            " it; export it again so that it ends at its class scores"
        )
    try:
        found = check_against(expected, open_session(graph), card)
    except PidnetError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        if card.batch != (own := original.batch or 1):
            raise PidnetError(
                f"{original.path} runs only with a batch of {own}; pass --batch-size {own} to"
                " pidnet-export, or export it again from its framework with the batch that you need"
            ) from error
        raise CheckError(
            f"{original.path} does not run as {card.precision.upper()} once it is converted"
            f" ({summary(error)}); nothing was written"
        ) from error
    try:
        check_against(expected, open_on_openvino(graph), card)
    except (CheckError, RuntimeError):
        return found, False
    return found, True
