"""Strict loading of a checkpoint of any architecture, and our own checkpoint format."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import nn

from pidnet_deploy.artifacts.card import (
    DEFAULT_SIZE,
    METADATA_KEY,
    Card,
    Colour,
    Weights,
    stored_card,
)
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
from pidnet_deploy.core.limits import MAX_MODEL_BYTES, check_class_count
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.architecture import Architecture, StateDict, Variant
from pidnet_deploy.models.containers import RUN_KEY, Contents, pack, unpack
from pidnet_deploy.models.named import IN_MEMORY, Source, find_original
from pidnet_deploy.models.network import Network, normalise
from pidnet_deploy.models.registry import ARCHITECTURES, find_variant, variant_of
from pidnet_deploy.models.wrappers import Found, choose_network, find_networks

_BN_COUNTER = "num_batches_tracked"  # which checkpoints may lack
_FOREIGN_TENSORS = 10  # with more unknown ones, an incomplete network is another architecture


class BackboneOnlyError(PidnetError):
    """The file holds an image classifier. The error carries its weights, to start training."""

    def __init__(self, message: str, state: StateDict, variant: Variant) -> None:
        super().__init__(message)
        self.state, self.variant = state, variant


def load(source: Source, classes: ClassList | None = None) -> Network:
    """Build the network that the weights describe."""
    with torch.random.fork_rng(devices=[]):  # building draws numbers; leave the caller's alone
        model = _read(source) if source.file else _random(source)
    model.card = rename_classes(model.card, classes)
    if source.weights.path is None and source.weights.name == "cityscapes":
        model.card = replace(model.card, size=DEFAULT_SIZE)  # that of the data's frames
    return model.eval()


def serialise(model: Network) -> bytes:
    """Return safetensors, with the card in its metadata."""
    return pack(model.state_dict(), {METADATA_KEY: model.card.to_json()})


def current_weights(model: Network) -> Weights:
    """Return the name and hash of the weights that a model holds now.

    If it was changed after loading, that is the hash of the file that `save_model` would write.
    """
    with suppress(PidnetError):
        before = load(find_original(model.card, Path(), None, False)).state_dict()
        now = model.state_dict()
        if all(k in before and torch.equal(now[k].cpu().float(), before[k].float()) for k in now):
            return model.card.weights
    return Weights(IN_MEMORY, sha256(serialise(model)))


def _random(source: Source) -> Network:
    variant = find_variant(str(source.variant))
    torch.default_generator.manual_seed(0)
    model = variant.build(len(CITYSCAPES), auxiliary=False)
    model.card = variant.card(CITYSCAPES, source.weights)
    estimate_bn_statistics(model)
    return model


def estimate_bn_statistics(model: Network) -> None:
    """Keep an untrained network's activations within FP16's range, by a pass over drawn scenes.

    The variances get a floor of 1, because pooled maps hardly vary.
    """
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum, norm.eps = 1.0, 1.0
    scenes = torch.stack([torch.tensor(street_scene((128, 256), seed)) for seed in range(2)])
    with torch.no_grad():
        model.train()(normalise(scenes, model.card))
    for norm in norms:
        norm.momentum, norm.eps = 0.1, 1e-5
        norm.get_buffer("running_var").add_(1.0)


def _read(source: Source) -> Network:
    file = source.file
    contents = unpack(source.data, file)
    if RUN_KEY in contents.metadata:
        raise PidnetError(f"{file} is the state of a run; use best.safetensors beside it")
    card = stored_card(contents.metadata, file)
    candidates = [variant_of(card, file).architecture] if card else ARCHITECTURES
    if not (found := find_networks(contents.tensors, candidates)):
        known = " or ".join(architecture.label for architecture in candidates)
        keys = _first_few([*contents.tensors])
        raise PidnetError(f"{file} is not a {known} checkpoint: its keys are {keys}")
    build = partial(_build, source=source, card=card, contents=contents)
    return choose_network(found, build, file, source.part)


def _build(found: Found, source: Source, card: Card | None, contents: Contents) -> Network:
    """Return the network of some tensors, if they are exactly one."""
    file, variant = source.file, variant_of(card, source.file) if card else None
    _, architecture, state, original_keys = (
        found if card else found.without_extras(_modules(found.architecture))
    )
    backbone = architecture.backbone_variant(state)
    if backbone:
        variant = find_variant(backbone)
    elif variant is None:
        foreign = any(ours != theirs for ours, theirs in original_keys.items())
        variant = architecture.identify(architecture.read_config(state, foreign))
        if variant.config not in architecture.presets.values():
            variant = _preset_with_more_layers(architecture, state) or variant
    if source.variant not in (None, variant.name):
        raise PidnetError(
            f"{file} holds {variant.title}, not the variant {source.variant} that was asked for;"
            " leave --variant out"
        )
    if backbone:
        raise BackboneOnlyError(
            f"{file} holds ImageNet weights, which can only start a training run: they have a"
            " backbone and no segmentation head",
            state,
            variant,
        )

    last = state.get(f"{architecture.heads[0].last_conv}.weight")
    count = len(last) if last is not None and last.ndim else 1
    check_class_count(count, str(file))
    one_output = count == 1
    if one_output:
        state, count = _with_background(state, architecture.class_layers), 2
    try:
        model = _matching_network(variant, count, state, original_keys, file)
    except PidnetError as error:
        if card is None:
            raise
        raise PidnetError(f"the card of {file} does not describe its tensors: {error}") from error
    _assign_tensors(model, state, original_keys, file)

    if card is None:
        named = _classes_of(contents.dataset_meta, count, file)
        classes = named or (binary() if one_output else default_classes(count))
        published = source.weights.path is None
        model.card = variant.card(classes, source.weights, classes_assumed=not (named or published))
    elif len((card := as_binary(card)).classes) == count:
        model.card = replace(card, weights=source.weights, precision="fp32")
    else:
        raise PidnetError(f"the card of {file} does not describe its tensors")
    return model


@cache
def _modules(architecture: Architecture[Any]) -> set[str]:
    """Name the top-level modules that any of an architecture's presets has."""
    with torch.device("meta"):
        models = [
            architecture.identify(config).build(2) for config in architecture.presets.values()
        ]
    return {name for model in models for name, _ in model.named_children()}


def _preset_with_more_layers(architecture: Architecture[Any], state: StateDict) -> Variant | None:
    """Find the preset of which these tensors are a part, so that it is refused as incomplete.

    With no card to say that layers were removed on purpose, they were more likely lost, and what
    remains would give wrong masks.
    """
    found = {k: v.shape for k, v in state.items() if not k.startswith(architecture.class_layers)}
    for variant in map(architecture.identify, architecture.presets.values()):
        with torch.device("meta"):
            shapes = {key: tensor.shape for key, tensor in variant.build(1).state_dict().items()}
        if found.items() <= shapes.items():
            return variant
    return None


def _with_background(state: StateDict, class_layers: tuple[str, ...]) -> StateDict:
    """Put a logit of 0 before a head's only one.

    The argmax of the two is then that logit's threshold at 0, and their softmax is its sigmoid.
    """
    return state | {
        key: torch.cat([torch.zeros_like(tensor), tensor])
        for key, tensor in state.items()
        if key.startswith(class_layers) and tensor.shape[:1] == (1,)
        if tensor.layout == torch.strided
    }


def _matching_network(
    variant: Variant, classes: int, state: StateDict, original_keys: dict[str, str], file: object
) -> Network:
    """Return the network, on the meta device, if it has exactly these keys and shapes."""
    other_heads = tuple(f"{head.module}." for head in variant.architecture.heads[1:])
    with torch.device("meta"):
        model = variant.build(classes, auxiliary=any(key.startswith(other_heads) for key in state))
    wanted = model.state_dict()
    extra = [original_keys[key] for key in state if key not in wanted]
    if (missing := missing_modules(wanted, state)) and len(extra) > _FOREIGN_TENSORS:
        known = ", ".join(architecture.label for architecture in ARCHITECTURES)
        raise PidnetError(
            f"{file} holds a network that is none of ours ({known}): it has layers such as"
            f" {_first_few(extra, 3)}"
        )
    if missing:
        raise PidnetError(f"{file} is incomplete; these are missing: {_first_few(missing)}")
    if extra:
        raise PidnetError(f"{file} has tensors that {variant.title} does not: {_first_few(extra)}")
    for key, tensor in state.items():
        found, needed = tuple(tensor.shape), tuple(wanted[key].shape)
        if found != needed and not (key.endswith(_BN_COUNTER) and tensor.numel() == 1):
            raise PidnetError(f"{original_keys.get(key, key)} in {file} is {found}, not {needed}")
    if sum(tensor.nbytes for tensor in wanted.values()) > MAX_MODEL_BYTES:
        raise PidnetError(f"{file} unpacks to more than {MAX_MODEL_BYTES:,} bytes")
    return model


def _assign_tensors(
    model: Network, state: StateDict, original_keys: dict[str, str], file: object
) -> None:
    """Give a network on the meta device its own checked copies of the tensors."""
    own = {key: torch.zeros(t.shape, dtype=t.dtype) for key, t in model.state_dict().items()}
    for key, tensor in state.items():
        name = original_keys.get(key, key)
        right_type = tensor.is_floating_point() or key.endswith(_BN_COUNTER)
        if not right_type or tensor.layout != torch.strided or tensor.is_meta:
            raise PidnetError(f"{name} in {file} is not a plain float tensor")
        values = own[key].copy_(tensor.detach().reshape(own[key].shape))
        if not values.isfinite().all() or (key.endswith("_var") and (values < 0).any()):
            raise PidnetError(f"{name} in {file} holds NaN, infinite or impossible values")
    model.load_state_dict(own, assign=True)


def missing_modules(wanted: StateDict, state: StateDict) -> list[str]:
    """Name, for each key that `state` lacks, the largest module that is absent as a whole."""

    def prefixes(key: str) -> list[str]:
        words = key.split(".")
        return [".".join(words[:length]) for length in range(1, len(words) + 1)]

    missing = [key for key in wanted if key not in state and not key.endswith(_BN_COUNTER)]
    present = {name for key in state for name in prefixes(key)}
    return [*dict.fromkeys(next(n for n in prefixes(key) if n not in present) for key in missing)]


def _first_few(names: list[str], most: int = 6) -> str:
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
