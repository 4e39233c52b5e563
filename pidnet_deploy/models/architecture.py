"""What an architecture tells the rest of the package. Importing one must not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple

import msgspec

from pidnet_deploy.artifacts.card import MEAN, STD, Card, Weights
from pidnet_deploy.artifacts.classes import Classes
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.models.config import Config, ConfigT

if TYPE_CHECKING:
    from torch import Tensor, nn

    from pidnet_deploy.models.network import Network

CUSTOM = "custom"  # the variant of a network whose widths or depths are no preset's
StateDict = dict[str, "Tensor"]


class Download(NamedTuple):
    """A published file."""

    url: str
    sha256: str  # whole, or the first digits where the publisher gives no more


class HeadSpec(NamedTuple):
    """One of a network's heads. Only training runs the auxiliary and boundary ones."""

    role: Literal["main", "auxiliary", "boundary"]
    module: str  # the name of the network's attribute that holds it
    last_conv: str  # its full path in the state dict, such as "head.scores.conv"


class Architecture(ABC, Generic[ConfigT]):
    """A family of networks."""

    name: str  # the id that cards store
    label: str  # for people
    config_type: type[ConfigT]
    presets: Mapping[str, ConfigT]  # by variant; no two architectures share a variant's name
    aliases: Mapping[str, str] = {}  # other names of presets
    downloads: Mapping[str, Mapping[str, Download]] = {}  # such as ["cityscapes"]["s"]
    heads: tuple[HeadSpec, ...]  # the main one first; a network sets those that it lacks to None
    output_stride: int
    align_corners: bool  # in the upsampling from the logits to the mask
    mean, std = MEAN, STD

    @abstractmethod
    def build(self, config: ConfigT, classes: int, auxiliary: bool) -> Network:
        """Return an untrained network. `auxiliary` adds the heads that only training runs."""

    @abstractmethod
    def translate_keys(self, keys: list[str]) -> dict[str, str] | None:
        """Return {its key: ours} for the tensors to load, or None for another architecture's."""

    @abstractmethod
    def read_config(self, state: StateDict, foreign: bool) -> ConfigT:
        """Infer the config from the tensors' shapes. `foreign` says that keys were translated.

        Where a tensor is absent, guess: the strict load that follows names what is missing.
        """

    def title(self, variant: str) -> str:
        """Name a variant for people, in one word."""
        return f"{self.label}-{variant if variant == CUSTOM else variant.upper()}"

    def implied_tensors(self, state: StateDict, original_keys: list[str]) -> StateDict:
        """Return the tensors that another project's layout leaves out, such as zero biases."""
        return {}

    def backbone_variant(self, state: StateDict) -> str | None:
        """If these are an image classifier's weights, name the variant with that backbone."""
        return None

    def build_classifier(self, config: ConfigT, classes: int) -> nn.Module:
        """Return the image classifier that pre-trains the network's backbone."""
        raise PidnetError(f"{self.name} cannot be trained as a classifier")

    def merge_layers(self, network: Any) -> None:
        """Apply this architecture's own exact rewrites, as a step of `fusion.fuse`."""

    @property
    def class_layers(self) -> tuple[str, ...]:
        """Return the key prefixes of the tensors that have a row for each class."""
        return tuple(f"{head.last_conv}." for head in self.heads if head.role != "boundary")

    def identify(self, config: ConfigT) -> Variant:
        """Name a config after the preset that it equals or is an ablation of, or else custom.

        An ablation has a preset's widths and depths, with some of its layers swapped or removed.
        """
        names = [name for name, preset in self.presets.items() if config == preset]
        names += [name for name, preset in self.presets.items() if config.is_ablation_of(preset)]
        return Variant(self, names[0] if names else CUSTOM, config)


class Variant(NamedTuple):
    """One network of an architecture, without its classes and weights."""

    architecture: Architecture[Any]
    name: str
    config: Config

    @property
    def title(self) -> str:
        """Name the network for people."""
        return self.architecture.title(self.name)

    @property
    def weights_preset(self) -> str:
        """Name the preset whose published weights it can start from: s, for s-simple."""
        presets = self.architecture.presets.items()
        return next((name for name, other in presets if self.config.is_ablation_of(other)), CUSTOM)

    @property
    def stored_config(self) -> dict[str, Any]:
        """Return the config as a card holds it."""
        return msgspec.json.decode(msgspec.json.encode(self.config))

    def build(self, classes: int, *, auxiliary: bool = True) -> Network:
        """Return an untrained network, which has no card yet."""
        return self.architecture.build(self.config, classes, auxiliary)

    def card(self, classes: Classes, weights: Weights, **fields: Any) -> Card:
        """Return a card for this network, with any other `fields` of `Card`."""
        return Card(
            architecture=self.architecture.name,
            variant=self.name,
            title=self.title,
            config=self.stored_config,
            output_stride=self.architecture.output_stride,
            align_corners=self.architecture.align_corners,
            mean=self.architecture.mean,
            std=self.architecture.std,
            classes=tuple(classes),
            palette=tuple(classes.values()),
            weights=weights,
            **fields,
        )
