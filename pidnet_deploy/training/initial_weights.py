"""Starting a run from earlier weights."""

import logging
from collections.abc import Sequence

from torch import nn

from pidnet_deploy.artifacts.classes import are_numbers, canonical
from pidnet_deploy.models import checkpoints
from pidnet_deploy.models.named import Source
from pidnet_deploy.models.registry import variant_of

_log = logging.getLogger(__name__)


class InitialWeights:
    """A whole checkpoint, or the backbone in an image classifier's."""

    def __init__(self, source: Source) -> None:
        self._name = source.weights.describe()
        self._classes: Sequence[str] = ()
        self.lineage: dict[str, bool] = {}
        try:
            model = checkpoints.load(source)
            self._state, self._classes = model.state_dict(), model.card.classes
            self.lineage = model.card.lineage()
            self.variant = variant_of(model.card, source.file)
        except checkpoints.BackboneOnlyError as backbone:
            self._state, self.variant = backbone.state, backbone.variant

    def copy_into(self, model: nn.Module, classes: Sequence[str]) -> None:
        """Copy every tensor of the same key and shape, and log the layers that stay new."""
        state, own = dict(self._state), model.state_dict()
        class_layers = self.variant.architecture.class_layers
        theirs = {canonical(name): index for index, name in enumerate(self._classes)}
        unnamed = are_numbers(classes) or are_numbers(self._classes)
        order = [theirs.get(canonical(name)) for name in classes]
        for key in [key for key in state if key.startswith(class_layers)]:
            if None not in order and not unnamed:
                state[key] = state[key][order]
            elif not (unnamed and len(classes) == len(self._classes)):
                del state[key]
        fitting = {k: v for k, v in state.items() if k in own and v.shape == own[k].shape}
        model.load_state_dict(fitting, strict=False)

        _log.info("Starting from %s.", self._name)
        if self._classes and f"{class_layers[0]}weight" not in fitting:
            _log.info("It has other classes, so the last layer of each head is replaced.")
            own = {key: tensor for key, tensor in own.items() if not key.startswith(class_layers)}
        if new := checkpoints.missing_modules(own, fitting):
            _log.info("These layers are new: %s.", ", ".join(new))
