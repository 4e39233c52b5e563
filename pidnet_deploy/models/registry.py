"""The architectures that this release knows, and looking up their variants."""

from typing import Any

import msgspec

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.models import bisenet, ddrnet, pidnet
from pidnet_deploy.models.architecture import CUSTOM, Architecture, Variant

# A checkpoint's keys are offered to the last first, so a new entry can claim keys like PIDNet's.
ARCHITECTURES: list[Architecture[Any]] = [
    pidnet.PIDNetArchitecture(),
    ddrnet.DDRNetArchitecture(),
    bisenet.BiSeNetArchitecture(),
]
DEFAULT_VARIANT = "s"  # also that of the packaged weights


def preset_names() -> list[str]:
    """List the variants that can be asked for by name."""
    return [preset for architecture in ARCHITECTURES for preset in architecture.presets]


def find_variant(name: str) -> Variant:
    """Look up a preset by its name or its title, such as "s", "M" or "PIDNet-L"."""
    for architecture in ARCHITECTURES:
        names = {preset: preset for preset in architecture.presets} | dict(architecture.aliases)
        for known, preset in names.items():
            if _letters(name) in (_letters(known), _letters(architecture.title(known))):
                return Variant(architecture, preset, architecture.presets[preset])
    if name == CUSTOM:
        raise PidnetError(f"the variant {CUSTOM} has no widths of its own; pass its checkpoint")
    raise PidnetError(f"unknown variant {name!r}; choose from {', '.join(preset_names())}")


def variant_of(card: Card, source: object) -> Variant:
    """Return the network that a card describes. `source` names its file in errors."""
    architecture = next((each for each in ARCHITECTURES if each.name == card.architecture), None)
    if architecture is None:
        raise PidnetError(
            f"{source} has the architecture {card.architecture}, which this release does not know;"
            " upgrade pidnet-deploy"
        )
    try:
        config = msgspec.convert(card.config, architecture.config_type)
    except msgspec.ValidationError as error:
        raise PidnetError(f"the card of {source} is damaged: in its config, {error}") from error
    if card.variant != CUSTOM and not config.is_ablation_of(architecture.presets.get(card.variant)):
        raise PidnetError(f"the card of {source} is damaged: its config is not {card.variant}'s")
    if card.output_stride != architecture.output_stride:
        raise PidnetError(f"the card of {source} is damaged: its output stride is wrong")
    return Variant(architecture, card.variant, config)


def _letters(name: object) -> str:
    return str(name).lower().replace("-", "").replace("_", "")
