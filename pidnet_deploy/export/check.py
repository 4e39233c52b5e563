"""The check that an exported graph agrees with the model that it came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.artifacts.onnx_file import LOGITS
from pidnet_deploy.core.errors import CheckError
from pidnet_deploy.evaluation.comparison import Comparator, Prediction
from pidnet_deploy.evaluation.gate import GATES
from pidnet_deploy.evaluation.onnx_check import matches_logits
from pidnet_deploy.imaging.scene import street_scene

if TYPE_CHECKING:
    from pidnet_deploy.models.network import Network

_DYNAMIC_SIZES = ((192, 256), (129, 203))


Outputs = Sequence[NDArray[Any]]  # the logits of each image


def torch_logits(model: Network, images: NDArray[np.uint8]) -> Outputs:
    """Run the unfused model."""
    import torch

    from pidnet_deploy.models.network import normalise

    with torch.inference_mode():
        return [*model(normalise(torch.from_numpy(images), model.card)).numpy()]


def check_against(
    original: Callable[[NDArray[np.uint8]], Outputs],
    run: Callable[[NDArray[np.uint8]], dict[str, NDArray[Any]]],
    card: Card,
) -> float:
    """Run a graph beside what it was made from, and return the relative error of its logits."""
    # Only logits are gated: in a barely trained network, rounding alone changes the masks.
    gate = replace(GATES[card.precision], min_agreement=0, max_class_loss=None)
    comparator = Comparator(card.classes, card.size, card.output_stride)
    for size in [card.size] if card.size else _DYNAMIC_SIZES:
        batch = card.batch or 2
        scenes = np.stack([street_scene(size, seed) for seed in range(min(batch, 2))])
        expected = np.stack(original(scenes))
        order = np.arange(batch) % 2
        outputs = run(scenes[order])
        for pair in zip(outputs[LOGITS], expected[order], strict=True):
            ours, theirs = (Prediction(each.argmax(0).astype(np.uint8), each) for each in pair)
            comparator.add(ours, theirs)
        if failures := gate.failures(comparator.result()):
            raise CheckError(
                f"the {card.precision.upper()} graph does not match {card.origin}:"
                f" {'; '.join(failures)}; nothing was written"
            )
        last = outputs[card.output][-1], outputs[LOGITS][-1]
        if card.output != "logits" and not matches_logits(*last, card.align_corners):
            raise CheckError(
                f"the graph's {card.output} does not follow from its logits; nothing was written"
            )
    return comparator.result().logit_error or 0.0
