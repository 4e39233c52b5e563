"""DDRNet's config, its presets, and reading it from a checkpoint's tensors."""

from msgspec.structs import replace

from pidnet_deploy.models.architecture import StateDict
from pidnet_deploy.models.config import (
    Block,
    BoundaryConfig,
    Config,
    Stage,
    StridedStage,
    Width,
    basic_stage,
    bottleneck,
    width_after,
)
from pidnet_deploy.models.shapes import Shapes


class DDRNetConfig(Config, frozen=True, kw_only=True):
    """Every width and depth. The steps are numbered as in PIDNet."""

    stem: tuple[Width, Width]
    stage1: Stage
    stage2: StridedStage
    context3: StridedStage
    context4: StridedStage
    context5: StridedStage
    detail3: Stage
    detail4: Stage
    detail5: Block  # its width is also that of the pyramid's output
    down4_width: Width  # between the two convs that bring detail down to 1/32
    pyramid_width: Width
    pyramid_paths: tuple[Width, Width, Width, Width]
    head_width: Width
    detail_head_width: Width
    boundary: BoundaryConfig | None = None  # ADB and Bag, in place of the last sum


def _preset(c: int) -> DDRNetConfig:
    return DDRNetConfig(
        stem=(c, c),
        stage1=basic_stage(c, 2),
        stage2=basic_stage(2 * c, 2, "conv"),
        context3=basic_stage(4 * c, 2, "conv"),
        context4=basic_stage(8 * c, 2, "conv"),
        context5=(bottleneck(16 * c),),
        detail3=basic_stage(2 * c, 2),
        detail4=basic_stage(2 * c, 2),
        detail5=bottleneck(4 * c),
        down4_width=4 * c,
        pyramid_width=128,
        pyramid_paths=(128, 128, 128, 128),
        head_width=2 * c,
        detail_head_width=2 * c,
    )


PRESETS = {"ddrnet-23-slim": _preset(32), "ddrnet-23": _preset(64)}
PRESETS |= {
    f"{name}-adb-bag": replace(plain, boundary=BoundaryConfig.of(plain.stem[0], 4 * plain.stem[0]))
    for name, plain in PRESETS.items()
}


def read_config(state: StateDict, foreign: bool) -> DDRNetConfig:
    """Infer the config. A `foreign` checkpoint that lacks a stage is incomplete."""
    shapes, min_depth = Shapes(state), int(foreign)
    stem, stage2 = (shapes.width("stem.0"), shapes.width("stem.1")), shapes.stage("stem.3.", None)
    detail3 = shapes.stage("detail3.", stage2[-1].width, min_depth)
    detail4 = shapes.stage("detail4.", at3 := width_after(detail3, stage2[-1].width), min_depth)
    detail5, head_width = (
        shapes.block("detail5", width_after(detail4, at3)),
        shapes.width("head.hidden"),
    )
    paths = [shapes.width(f"pyramid.mix.{n}") for n in range(4)]
    return DDRNetConfig(
        stem=stem,
        stage1=shapes.stage("stem.2.", stem[1], min_depth),
        stage2=stage2,
        context3=shapes.stage("context3.", None),
        context4=shapes.stage("context4.", None),
        context5=shapes.stage("context5.", None),
        detail3=detail3,
        detail4=detail4,
        detail5=detail5,
        down4_width=shapes.width("down4.0"),
        pyramid_width=shapes.width("pyramid.base"),
        pyramid_paths=(paths[0], paths[1], paths[2], paths[3]),
        head_width=head_width,
        detail_head_width=shapes.width("detail_head.hidden", head_width),
        boundary=shapes.boundary(stage2[-1].width, detail5.width),
    )
