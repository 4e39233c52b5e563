"""Finding the networks in a checkpoint, whatever its trainer wrapped them in."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.models.architecture import Architecture, StateDict
from pidnet_deploy.models.network import Network

_log = logging.getLogger(__name__)
_FEWEST_TENSORS = 20  # that a network has
_MOST_NETWORKS = 16
_USUAL = re.compile(r"(model|state_dict|model_state_dict)\.")  # where trainers keep the weights
_LOSS = re.compile("loss|criteri|metric", re.IGNORECASE)


class Found(NamedTuple):
    """Tensors that an architecture recognises as its own. They may be incomplete."""

    prefix: str
    architecture: Architecture[Any]
    state: StateDict  # under our keys
    original_keys: dict[str, str]  # the file's own for each, without the prefix

    @property
    def name(self) -> str:
        """Return what follows `#` in a path, to choose this network."""
        return self.prefix.removesuffix(".") or "."

    def without_extras(self, modules: set[str]) -> "Found":
        """Leave out losses, counters and the like. An unknown layer stays, and is then refused."""
        groups: dict[str, list[str]] = {}
        for key in self.state:
            groups.setdefault(key.partition(".")[0], []).append(key)
        extras = {
            key
            for group, keys in groups.items()
            if group not in modules and not _has_layer(group, {k: self.state[k] for k in keys})
            for key in keys
        }
        return self._replace(state={k: v for k, v in self.state.items() if k not in extras})


def find_networks(tensors: StateDict, architectures: Sequence[Architecture[Any]]) -> list[Found]:
    """Try every prefix under which there are enough tensors, the shortest first."""
    counts = Counter(key[: dot.end()] for key in tensors for dot in re.finditer(r"^|\.", key))
    prefixes = sorted((p for p, count in counts.items() if count >= _FEWEST_TENSORS), key=len)
    found: list[Found] = []
    for prefix in prefixes:
        if len(found) == _MOST_NETWORKS:
            break
        inside = {key[len(prefix) :]: x for key, x in tensors.items() if key.startswith(prefix)}
        for architecture in reversed(architectures):
            names = architecture.translate_keys([*inside])
            if names and len({*names.values()}) == len(names):
                state = {ours: inside[theirs] for theirs, ours in names.items()}
                state = architecture.implied_tensors(state, [*inside]) | state
                found.append(Found(prefix, architecture, state, {v: k for k, v in names.items()}))
                break
    return found


def choose_network(
    found: Sequence[Found], build: Callable[[Found], Network], file: object, wanted: str | None
) -> Network:
    """Return the one complete network. Of several, take the usual one and say so, or else ask."""
    if wanted is not None:
        chosen = [each for each in found if each.name == wanted]
        found = chosen or [each for each in found if each.name.startswith(f"{wanted}.")] or found
        if not (chosen or found[0].name.startswith(f"{wanted}.")):
            names = ", ".join(f"#{each.name}" for each in found)
            raise PidnetError(f"{file} has no network under {wanted!r}; it has {names}")
    complete, errors = list[tuple[Found, Network]](), list[PidnetError]()
    for each in found:
        try:
            if not any(_same(each.state, other.state) for other, _ in complete):
                complete.append((each, build(each)))
        except PidnetError as error:
            errors.append(error)
    if not complete:
        raise errors[0]
    usual = [pair for pair in complete if _USUAL.match(pair[0].prefix)]
    if len(complete) > 1 and len(usual) != 1:
        choices = " or ".join(f"'{file}#{each.name}'" for each, _ in complete)
        raise PidnetError(f"{file} holds more than one copy of the network; pass {choices}")
    taken = (usual or complete)[0]
    if others := [f"'{file}#{each.name}'" for each, _ in complete if each is not taken[0]]:
        _log.warning(
            "Taking %s from %s. For its other weights, pass %s.",
            taken[0].name,
            file,
            " or ".join(others),
        )
    elif not usual and (damaged := [each.name for each in found if _USUAL.match(each.prefix)]):
        _log.warning("Taking %s from %s, as %s does not load.", taken[0].name, file, damaged[0])
    return taken[1]


def _has_layer(name: str, tensors: StateDict) -> bool:
    layer = any(x.ndim > 1 or key.endswith((".weight", ".bias")) for key, x in tensors.items())
    return layer and not _LOSS.search(name)


def _same(one: StateDict, other: StateDict) -> bool:
    return one.keys() == other.keys() and all(
        x.layout == torch.strided and not x.is_meta and torch.equal(x, other[key])
        for key, x in one.items()
    )
