"""BiSeNet's config, its presets, and reading it from a checkpoint's tensors."""

from msgspec.structs import replace

from pidnet_deploy.models.architecture import StateDict
from pidnet_deploy.models.config import (
    BoundaryConfig,
    Config,
    Stage,
    StridedStage,
    Width,
    basic_stage,
)
from pidnet_deploy.models.shapes import Shapes

_AUXILIARY_WIDTH = 64


class BiSeNetConfig(Config, frozen=True, kw_only=True):
    """Every width and depth."""

    stem: Width  # of the ResNet, whose four stages end at 1/4 to 1/32 size
    stage1: Stage
    stage2: StridedStage
    stage3: StridedStage
    stage4: StridedStage
    context_widths: tuple[Width, Width, Width]  # at 1/32, 1/16 and 1/8 size
    spatial_widths: tuple[Width, Width, Width, Width]
    fusion_width: Width  # of the feature fusion module, or of Bag
    head_width: Width
    auxiliary_widths: tuple[Width, Width]  # of the heads at 1/8 and 1/16 size
    boundary: BoundaryConfig | None = None  # ADB and Bag, in place of the feature fusion module


_R18 = BiSeNetConfig(
    stem=64,
    stage1=basic_stage(64, 2),
    stage2=basic_stage(128, 2, "conv"),
    stage3=basic_stage(256, 2, "conv"),
    stage4=basic_stage(512, 2, "conv"),
    context_widths=(128, 128, 128),
    spatial_widths=(64, 64, 64, 128),
    fusion_width=256,
    head_width=256,
    auxiliary_widths=(_AUXILIARY_WIDTH, _AUXILIARY_WIDTH),
)
PRESETS = {
    "bisenet-r18": _R18,
    "bisenet-r18-adb-bag": replace(_R18, fusion_width=128, boundary=BoundaryConfig.of(32, 128)),
}


def read_config(state: StateDict, foreign: bool) -> BiSeNetConfig:
    """Infer the config. A `foreign` checkpoint that lacks a stage is incomplete."""
    shapes = Shapes(state)
    width, stem = shapes.width, shapes.width("stem")
    spatial = width("spatial.0"), width("spatial.1"), width("spatial.2"), width("spatial.3")
    boundary = shapes.boundary(spatial[2], spatial[3])
    return BiSeNetConfig(
        stem=stem,
        stage1=shapes.stage("stage1.", stem, int(foreign)),
        stage2=shapes.stage("stage2.", None),
        stage3=shapes.stage("stage3.", None),
        stage4=shapes.stage("stage4.", None),
        context_widths=(width("refine32.features"), width("up16"), width("up8")),
        spatial_widths=spatial,
        fusion_width=boundary.fusion_width if boundary else width("fusion.features"),
        head_width=width("head.hidden"),
        auxiliary_widths=(
            width("head8.hidden", _AUXILIARY_WIDTH),
            width("head16.hidden", _AUXILIARY_WIDTH),
        ),
        boundary=boundary,
    )
