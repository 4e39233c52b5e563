"""Starting a run from earlier weights."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn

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
        rows = matching_rows(self._classes, classes)
        for key in [key for key in state if key.startswith(class_layers)]:
            if rows:
                state[key] = _rows_for(state[key], rows)
            else:
                del state[key]
        fitting = {k: v for k, v in state.items() if k in own and v.shape == own[k].shape}
        model.load_state_dict(fitting, strict=False)

        _log.info("Starting from %s.", self._name)
        if self._classes and f"{class_layers[0]}weight" not in fitting:
            _log.info("It has other classes, so the last layer of each head is replaced.")
            own = {key: tensor for key, tensor in own.items() if not key.startswith(class_layers)}
        elif new := [name for name, row in zip(classes, rows or [], strict=False) if row is None]:
            _log.info(
                "These classes are new, and the others keep what they learned: %s.", ", ".join(new)
            )
        for name, row in zip(classes, rows or [], strict=False):
            old = name if row is None or are_numbers(self._classes) else self._classes[row]
            if canonical(old) != canonical(name):
                _log.info("The class %s continues from %s.", name, old)
        if new := checkpoints.missing_modules(own, fitting):
            _log.info("These layers are new: %s.", ", ".join(new))


def matching_rows(before: Sequence[str], now: Sequence[str]) -> list[int | None] | None:
    """Return each class's row in the earlier last layer, or None if the classes are unrelated.

    Classes are matched by name. Among others that match, one whose name changed keeps its row.
    Unnamed classes keep their ids, unless there are fewer of them now.
    """
    if not before:
        return None
    if are_numbers(before) or are_numbers(now):
        kept = [n if n < len(before) else None for n in range(len(now))]
        return kept if len(now) >= len(before) else None
    theirs = {canonical(name): index for index, name in enumerate(before)}
    rows = [theirs.get(canonical(name)) for name in now]
    if all(row is None for row in rows):
        return None
    gone = [n for n in range(len(before)) if n not in rows]
    if len(gone) == rows.count(None) <= len(now) / 2:
        renamed = iter(gone)
        return [next(renamed) if row is None else row for row in rows]
    if 2 * sum(row == n for n, row in enumerate(rows)) > len(before):  # most stay in their places
        return [n if row is None and n in gone else row for n, row in enumerate(rows)]
    return rows


def _rows_for(tensor: Tensor, rows: Sequence[int | None]) -> Tensor:
    """A new class starts as the mean of those that were dropped, whose pixels it may well get.

    With none, it is the mean of all. That is never the highest score, so it changes no mask yet.
    """
    dropped = [n for n in range(len(tensor)) if n not in rows]
    new = (tensor[dropped] if dropped else tensor).mean(0)
    return torch.stack([new if row is None else tensor[row] for row in rows])
