"""Strict loading of checkpoints into the network, and our own checkpoint format."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from pidnet_deploy.artifacts.card import METADATA_KEY, Card, Colour, Weights, stored_card
from pidnet_deploy.artifacts.classes import (
    CITYSCAPES,
    Classes,
    ClassList,
    as_binary,
    binary,
    default_classes,
    rename_classes,
    with_colours,
)
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import sha256
from pidnet_deploy.core.limits import check_class_count
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.containers import pack, unpack
from pidnet_deploy.models.keys import translate
from pidnet_deploy.models.named import IN_MEMORY, Source, find_original
from pidnet_deploy.models.network import PIDNet, normalise
from pidnet_deploy.models.variants import VARIANTS, Variant, find_variant

_FIRST, _LAST = "stem.0.conv.weight", "head.scores.conv.weight"
CLASS_SCORES = ("head.scores.conv.", "detail_head.scores.conv.")  # a row for each class
_AUXILIARY = ("detail_head.", "boundary_head.")


class BackboneOnlyError(PidnetError):
    """The file is a classifier's. It carries what a training run can start from."""

    def __init__(self, message: str, state: dict[str, Tensor], variant: Variant) -> None:
        super().__init__(message)
        self.state, self.variant = state, variant


def load(source: Source, classes: ClassList | None = None) -> PIDNet:
    """Build the network that the weights describe."""
    with torch.random.fork_rng(devices=[]):  # building draws numbers; leave the caller's alone
        model = _read(source) if source.file else _random(source)
    model.card = rename_classes(model.card, classes)
    return model.eval()


def serialise(model: PIDNet) -> bytes:
    """Return safetensors, with the card in its metadata."""
    return pack(model.state_dict(), {METADATA_KEY: model.card.to_json()})


def present_weights(model: PIDNet) -> Weights:
    """Return the weights that a model was loaded from, unless it has been changed since.

    A changed one is known by the hash of the file that `save_model` would write.
    """
    with suppress(PidnetError):
        before = load(find_original(model.card, Path(), None, False)).state_dict()
        now = model.state_dict()
        if all(k in before and torch.equal(now[k].cpu().float(), before[k].float()) for k in now):
            return model.card.weights
    return Weights(IN_MEMORY, sha256(serialise(model)))


def variant_of(card: Card) -> Variant:
    """Return the network that a card describes."""
    return find_variant(card.variant).switched(card.network)


def _new_card(variant: Variant, classes: Classes, source: Source, *, assumed: bool | None) -> Card:
    return Card(
        variant=variant.name,
        classes=tuple(classes),
        palette=tuple(classes.values()),
        classes_assumed=assumed,
        weights=source.weights,
    )


def _random(source: Source) -> PIDNet:
    variant = VARIANTS[source.variant or "s"]
    torch.default_generator.manual_seed(0)
    model = PIDNet(variant, len(CITYSCAPES), auxiliary=False)
    model.card = _new_card(variant, CITYSCAPES, source, assumed=None)
    # Untrained activations grow past FP16's range unless BN has real statistics. Those are taken
    # from one pass, with a floor under the variances because pooled maps hardly vary.
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum, norm.eps = 1.0, 1.0
    scenes = torch.stack([torch.tensor(street_scene((128, 256), seed)) for seed in range(2)])
    with torch.no_grad():
        model.train()(normalise(scenes, model.card))
    for norm in norms:
        norm.momentum, norm.eps = 0.1, 1e-5
        norm.get_buffer("running_var").add_(1.0)
    return model


def _read(source: Source) -> PIDNet:
    file = source.file
    contents = unpack(source.data, file)
    if "average.stem.0.conv.weight" in contents.tensors:
        raise PidnetError(f"{file} is the state of a run; use best.safetensors beside it")
    names = translate(list(contents.tensors))
    state = {ours: contents.tensors[theirs] for theirs, ours in names.items()}
    if len(state) != len(names):
        raise PidnetError(f"{file} holds more than one copy of the network; save just one")
    if _FIRST not in state or state[_FIRST].ndim != 4 or not any(map(_is_context, state)):
        raise PidnetError(f"{file} is not a PIDNet checkpoint: its keys are {_some([*names])}")
    if any("i_branch_layers." in key for key in names):  # mmsegmentation's stem has no biases
        for layer in ("stem.0.conv", "stem.1.conv"):
            state.setdefault(f"{layer}.bias", torch.zeros(len(state[_FIRST])))

    card = stored_card(contents.metadata, file)
    variant = variant_of(card) if card else _variant_in(state, file)
    if source.variant not in (None, variant.name):
        raise PidnetError(
            f"{file} holds PIDNet-{variant.name.upper()}, not the variant {source.variant} that"
            " was asked for; leave --variant out"
        )
    if _LAST not in state and not any(key.startswith("boundary") for key in state):
        raise BackboneOnlyError(
            f"{file} holds ImageNet weights, which can only start a training run: the boundary"
            " branch, the pyramid and the segmentation head are missing",
            state,
            variant,
        )
    count = len(state[_LAST]) if _LAST in state and state[_LAST].ndim else 1
    check_class_count(count, str(file))
    one_output = count == 1
    if one_output:
        state, count = _with_background(state), 2
    model = PIDNet(variant, count, auxiliary=any(key.startswith(_AUXILIARY) for key in state))
    _check_fit(state, model.state_dict(), {ours: theirs for theirs, ours in names.items()}, file)
    model.load_state_dict(state, strict=False)  # only BN's batch counters can be absent now

    if card is None:
        named = _classes_of(contents.dataset_meta, count, file)
        classes = named or (binary() if one_output else default_classes(count))
        published = source.weights.path is None
        model.card = _new_card(variant, classes, source, assumed=not (named or published))
    elif len((card := as_binary(card)).classes) == count:
        model.card = replace(card, weights=source.weights, precision="fp32")
    else:
        raise PidnetError(f"the card of {file} does not describe its tensors")
    return model


def _with_background(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Put a logit of 0 before a head's only one.

    The argmax of the two is then that logit's threshold at 0, and their softmax is its sigmoid.
    """
    return state | {
        key: torch.cat([torch.zeros_like(tensor), tensor])
        for key, tensor in state.items()
        if key.startswith(CLASS_SCORES) and tensor.shape[:1] == (1,)
        if tensor.layout == torch.strided
    }


def _is_context(key: str) -> bool:
    return key.startswith("context4.")


def _variant_in(state: dict[str, Tensor], file: object) -> Variant:
    width = len(state[_FIRST])
    depth = len({key.split(".")[2] for key in state if key.startswith("stem.2.")})
    for variant in VARIANTS.values():
        if (variant.width, variant.depth) == (width, depth):
            return variant
    raise PidnetError(
        f"{file} is not PIDNet-S, M or L: its stem has width {width} and depth {depth}"
    )


def _check_fit(
    state: dict[str, Tensor], wanted: dict[str, Tensor], theirs: dict[str, str], file: object
) -> None:
    missing = [key for key in wanted if key not in state and "num_batches_tracked" not in key]
    if missing:
        raise PidnetError(
            f"{file} is incomplete; these are missing: {_some(parts(missing, state))}"
        )
    if extra := [theirs[key] for key in state if key not in wanted]:
        raise PidnetError(f"{file} has tensors that PIDNet does not: {_some(extra)}")
    for key, tensor in state.items():
        name, shape = theirs.get(key, key), wanted[key].shape
        if "num_batches_tracked" in key and tensor.numel() == 1:
            continue
        if tensor.shape != shape:
            raise PidnetError(f"{name} in {file} is {tuple(tensor.shape)}, not {tuple(shape)}")
        if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
            raise PidnetError(f"{name} in {file} is not a plain float tensor")
        values = tensor.float()
        if not values.isfinite().all() or (key.endswith("_var") and (values < 0).any()):
            raise PidnetError(f"{name} in {file} holds NaN, infinite or impossible values")


def parts(missing: list[str], state: dict[str, Tensor]) -> list[str]:
    """Name, for each missing key, the largest module around it that is absent as a whole."""

    def around(key: str) -> list[str]:
        words = key.split(".")
        return [".".join(words[:length]) for length in range(1, len(words) + 1)]

    present = {name for key in state for name in around(key)}
    return [*dict.fromkeys(next(n for n in around(key) if n not in present) for key in missing)]


def _some(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _classes_of(meta: dict[str, Any], count: int, file: object) -> Classes | None:
    try:
        names = msgspec.convert(meta.get("classes") or [], list[str])
        colours = msgspec.convert(meta.get("palette") or [], list[Colour])
    except msgspec.ValidationError as error:
        raise PidnetError(f"the class list in {file} is damaged: {error}") from error
    if not names:
        return None
    fitting = colours if len(colours) == len(names) else [None] * len(names)
    if len(classes := with_colours(names, fitting, file)) != count:
        raise PidnetError(f"{file} names {len(names)} classes and its head has {count}")
    return classes
