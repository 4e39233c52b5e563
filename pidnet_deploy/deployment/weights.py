"""The weights that a run chooses among: their names in tables and files, and their classes."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.artifacts.classes import ClassList, are_numbers, canonical
from pidnet_deploy.conversion.foreign.normalisation import Stated, refuse_for_checkpoints
from pidnet_deploy.conversion.foreign.original import Original
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike
from pidnet_deploy.export import open_weights

_MAX_WEIGHTS = 16


@dataclass(frozen=True, eq=False)
class Model:
    """One set of weights. No other in the run has its `name` or its `file_stem`."""

    source: PathLike  # as the user gave it
    card: Card
    name: str
    file_stem: str
    fit: Callable[[Size], Size]  # to a size near this that the network runs at


def list_weights(weights: PathLike | Sequence[PathLike]) -> list[PathLike]:
    """Validate a `weights` argument, which is one file or name, or several."""
    if isinstance(weights, str | os.PathLike):
        return [weights]
    if not isinstance(weights, Sequence) or isinstance(weights, bytes):
        kind = type(weights).__name__
        raise PidnetError(f"weights must be a path, a name or a list of those, not {kind}")
    if not 1 <= len(weights) <= _MAX_WEIGHTS:
        raise PidnetError(f"--weights takes 1 to {_MAX_WEIGHTS} weights, not {len(weights)}")
    return [*weights]


def load_models(
    sources: Sequence[PathLike],
    variant: str | None,
    classes: ClassList | None,
    stated: Stated,
    size: Size | None,
    progress: bool,
) -> list[Model]:
    """Read each set of weights once, and refuse those that cannot be compared with the first."""
    found: dict[str, tuple[int, PathLike, Card]] = {}
    fits: dict[str, Callable[[Size], Size]] = {}
    for position, source in enumerate(sources, 1):
        model = open_weights(source, variant, classes, stated, size, progress)
        card = model.card
        if isinstance(model, Original):
            fits[card.weights.sha256] = model.nearest_size
        found.setdefault(card.weights.sha256, (position, source, card))
    if not fits:
        refuse_for_checkpoints(stated)
    uses = Counter(card.weights.name for _, _, card in found.values())
    models = []
    for position, source, card in found.values():
        name = card.weights.name  # folders would tell two files apart, but reports hold none
        name += f" #{position}" if uses[name] > 1 else ""
        stem = hashed_stem(card) if len(found) > 1 else card.file_stem
        models.append(Model(source, card, name, stem, fits.get(card.weights.sha256, lambda x: x)))
    for other in models[1:]:
        class_ids(other, models[0])
    if len(models) > 1 and any(model.card.weights.random for model in models):
        raise PidnetError("random weights have no accuracy to compare; pass them alone")
    return models


def hashed_stem(card: Card) -> str:
    """Start a file's name so that it differs from that of other weights with the same title."""
    return f"{card.file_stem}_{card.weights.sha256[:8]}"


def class_ids(model: Model, target: Model) -> list[int]:
    """Return the id in `target` of each class of `model`. Unnamed classes keep their ids."""
    ours, theirs = ([*map(canonical, each.card.classes)] for each in (model, target))
    refusal = f"{model.name} and {target.name} cannot be compared"
    if len(ours) != len(theirs):
        raise PidnetError(f"{refusal}: they have {len(ours)} and {len(theirs)} classes")
    if ours == theirs or are_numbers(ours) or are_numbers(theirs):
        return [*range(len(ours))]
    if extra := [name for name in model.card.classes if canonical(name) not in theirs]:
        raise PidnetError(f"{refusal}: only the first has the classes {', '.join(extra)}")
    if model.card.classes_assumed or target.card.classes_assumed:
        raise PidnetError(f"{refusal}: one names no classes, and the other's order is unusual")
    return [theirs.index(name) for name in ours]
