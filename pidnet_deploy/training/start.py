"""Starting a run from earlier weights."""

import logging
from collections.abc import Sequence

from torch import nn

from pidnet_deploy.artifacts.classes import are_numbers, canonical
from pidnet_deploy.models import checkpoints
from pidnet_deploy.models.named import Source
from pidnet_deploy.models.variants import Variant

_log = logging.getLogger(__name__)


class Start:
    """Weights that have been read: a whole checkpoint, or a classifier's part of one."""

    def __init__(self, source: Source) -> None:
        self._name = source.weights.describe()
        self._classes: Sequence[str] = ()
        self.variant: Variant
        try:
            model = checkpoints.load(source)
            self._state, self._classes = model.state_dict(), model.card.classes
            self.variant = checkpoints.variant_of(model.card)
        except checkpoints.BackboneOnlyError as backbone:
            self._state, self.variant = backbone.state, backbone.variant

    def fill(self, model: nn.Module, classes: Sequence[str]) -> None:
        """Copy all that fits, and say what stays new."""
        state, own = dict(self._state), model.state_dict()
        theirs = {canonical(name): index for index, name in enumerate(self._classes)}
        unnamed = are_numbers(classes) or are_numbers(self._classes)
        order = [theirs.get(canonical(name)) for name in classes]
        for key in [key for key in state if key.startswith(checkpoints.CLASS_SCORES)]:
            if None not in order and not unnamed:
                state[key] = state[key][order]
            elif not (unnamed and len(classes) == len(self._classes)):
                del state[key]
        fitting = {k: v for k, v in state.items() if k in own and v.shape == own[k].shape}
        model.load_state_dict(fitting, strict=False)

        new = [key for key in own if key not in fitting and "num_batches" not in key]
        _log.info("Starting from %s.", self._name)
        if self._classes and checkpoints.CLASS_SCORES[0] + "weight" in new:
            _log.info("It has other classes, so the last layer of each head is replaced.")
            new = [key for key in new if not key.startswith(checkpoints.CLASS_SCORES)]
        if new:
            _log.info("These layers are new: %s.", ", ".join(checkpoints.parts(new, fitting)))
