"""PIDNet's config, and the presets S, M, L and S-Simple."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.models.config import (
    Block,
    Config,
    Stage,
    StridedStage,
    Width,
    basic_stage,
    bottleneck,
)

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


def _preset(c: int, m: int, n: int, pyramid: int, head: int) -> PIDNetConfig:
    """Follow the authors' rule: a base width C, and m or n blocks in a stage."""
    return PIDNetConfig(
        stem=(c, c),
        stage1=basic_stage(c, m),
        stage2=basic_stage(2 * c, m, "conv"),
        context3=basic_stage(4 * c, n, "conv"),
        context4=basic_stage(8 * c, n, "conv"),
        context5=(bottleneck(16 * c), bottleneck(16 * c, "identity")),
        detail3=basic_stage(2 * c, m),
        detail4=basic_stage(2 * c, m),
        detail5=bottleneck(4 * c),
        boundary3=Block((c,), c, "conv"),
        boundary4=bottleneck(2 * c),
        boundary5=bottleneck(4 * c),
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
