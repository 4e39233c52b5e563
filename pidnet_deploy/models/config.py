"""The base of every architecture's config, and the config of a residual block."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from pidnet_deploy.core.errors import PidnetError

MAX_WIDTH = 2**16  # in channels
Width = Annotated[int, Meta(ge=1, le=MAX_WIDTH)]
ConfigT = TypeVar("ConfigT", bound="Config")


class Config(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The widths, depths and choices of layers from which a network is built."""

    def ablated(self: ConfigT, changes: Mapping[str, Any]) -> ConfigT:
        """Apply a recipe's `network` table."""
        if changes:
            raise PidnetError("this architecture has no `network` options; leave them out")
        return self

    def is_ablation_of(self, other: Any) -> bool:
        """Say whether `other`, as it is or with some `network` table, gives this config."""
        return self == other


class Block(Struct, frozen=True, forbid_unknown_fields=True):
    """A residual block: a basic block has one inner width, and a bottleneck has two."""

    inner: Annotated[tuple[Width, ...], Meta(min_length=1, max_length=2)]
    width: Width  # of its output
    shortcut: Literal["identity", "conv"] = "identity"


Stage = Annotated[tuple[Block, ...], Meta(max_length=256)]
StridedStage = Annotated[tuple[Block, ...], Meta(min_length=1, max_length=256)]


def basic_stage(width: int, depth: int, first: Literal["identity", "conv"] = "identity") -> Stage:
    """Return a stage of basic blocks, whose first has this shortcut."""
    return Block((width,), width, first), *[Block((width,), width)] * (depth - 1)


def bottleneck(width: int, shortcut: Literal["identity", "conv"] = "conv") -> Block:
    """Return a bottleneck that is half as wide inside."""
    return Block((width // 2, width // 2), width, shortcut)


class BoundaryConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The boundary branch and Bag of a two-branch network."""

    blocks: tuple[Block, Block, Block]  # the last is as wide as the two branches that Bag merges
    fusion_width: Width
    head_width: Width

    @classmethod
    def of(cls, c: int, width: int) -> "BoundaryConfig":
        """Follow PIDNet-S, for a base width C."""
        return cls((Block((c,), c, "conv"), bottleneck(2 * c), bottleneck(width)), width, c)


def width_after(blocks: Sequence[Block], inputs: int) -> int:
    """Return the output width of a stage, which may be empty."""
    return blocks[-1].width if blocks else inputs
