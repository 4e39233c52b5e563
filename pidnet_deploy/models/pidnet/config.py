"""PIDNet's config, and the presets S, M, L and S-Simple."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.models.config import Block, Config, Stage, Width

StridedStage = Annotated[tuple[Block, ...], Meta(min_length=1, max_length=256)]
_ABLATIONS = ("lateral", "fusion", "pyramid", "widest_pool")  # tables 2 and 3 of the paper


class PIDNetConfig(Config, frozen=True, kw_only=True):
    """Every width and depth. A width is ignored if the network lacks its layer."""

    stem: tuple[Width, Width]  # the two strided convs
    stage1: Stage
    stage2: StridedStage
    context3: StridedStage
    context4: StridedStage
    context5: StridedStage
    detail3: Stage
    detail4: Stage
    detail5: Block  # its width is also that of the pyramid's output
    boundary3: Block
    boundary4: Block
    boundary5: Block
    lateral: Literal["none", "add", "pag"]  # how context enters the detail branch
    pag_widths: tuple[Width, Width]  # of the embeddings, at steps 3 and 4
    pyramid: Literal["pappm", "dappm"]
    pyramid_width: Width  # of the path with no pooling
    pyramid_paths: tuple[Width, Width, Width, Width]  # of the pooled paths, after their 3x3 convs
    widest_pool: bool  # whether the pyramid has its third path, of size 17 and stride 8
    fusion: Literal["add", "light-bag", "bag"]  # how the three branches are merged
    fusion_width: Width
    head_width: Width
    detail_head_width: Width
    boundary_head_width: Width

    def __post_init__(self) -> None:
        if self.boundary5.width != self.detail5.width:
            raise ValueError("`boundary5` and `detail5` must have the same width")

    def ablated(self, changes: Mapping[str, Any]) -> "PIDNetConfig":
        if unknown := [name for name in changes if name not in _ABLATIONS]:
            raise PidnetError(f"`network` has {', '.join(_ABLATIONS)}, and no `{unknown[0]}`")
        try:
            return msgspec.convert(msgspec.to_builtins(self) | dict(changes), PIDNetConfig)
        except msgspec.ValidationError as error:
            raise PidnetError(f"`network` is wrong: {str(error).replace('$.', '')}") from error

    def is_ablation_of(self, other: Any) -> bool:
        choices = {name: getattr(self, name) for name in _ABLATIONS}
        return isinstance(other, PIDNetConfig) and replace(other, **choices) == self


def _basic(width: int, depth: int, first: Literal["identity", "conv"] = "identity") -> Stage:
    return Block((width,), width, first), *[Block((width,), width)] * (depth - 1)


def _bottleneck(width: int, shortcut: Literal["identity", "conv"] = "conv") -> Block:
    return Block((width // 2, width // 2), width, shortcut)


def _preset(c: int, m: int, n: int, pyramid: int, head: int) -> PIDNetConfig:
    """Follow the authors' rule: a base width C, and m or n blocks in a stage."""
    return PIDNetConfig(
        stem=(c, c),
        stage1=_basic(c, m),
        stage2=_basic(2 * c, m, "conv"),
        context3=_basic(4 * c, n, "conv"),
        context4=_basic(8 * c, n, "conv"),
        context5=(_bottleneck(16 * c), _bottleneck(16 * c, "identity")),
        detail3=_basic(2 * c, m),
        detail4=_basic(2 * c, m),
        detail5=_bottleneck(4 * c),
        boundary3=Block((c,), c, "conv"),
        boundary4=_bottleneck(2 * c),
        boundary5=_bottleneck(4 * c),
        lateral="pag",
        pag_widths=(c, c),
        pyramid="pappm",
        pyramid_width=pyramid,
        pyramid_paths=(pyramid, pyramid, pyramid, pyramid),
        widest_pool=True,
        fusion="light-bag",
        fusion_width=4 * c,
        head_width=head,
        detail_head_width=head,
        boundary_head_width=c,
    )


PRESETS = {
    "s": _preset(32, 2, 3, pyramid=96, head=128),
    "m": _preset(64, 2, 3, pyramid=96, head=128),
    "l": replace(
        _preset(64, 3, 4, pyramid=112, head=256),
        boundary3=Block((128,), 128),
        boundary4=Block((128,), 128),
        pyramid="dappm",
        fusion="bag",
    ),
}
PRESETS["s-simple"] = replace(PRESETS["s"], lateral="add", fusion="add")
