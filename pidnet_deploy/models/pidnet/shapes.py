"""Reading PIDNet's config from the shapes of a checkpoint's tensors."""

from pidnet_deploy.models.architecture import StateDict
from pidnet_deploy.models.config import Block, width_after
from pidnet_deploy.models.pidnet.config import PIDNetConfig
from pidnet_deploy.models.shapes import Shapes


def read_config(state: StateDict, foreign: bool) -> PIDNetConfig:
    """Infer the config. A layer that is absent gets the width that a preset would give it.

    The authors' code and mmsegmentation always build Pag, a Bag and every stage. A `foreign`
    checkpoint that lacks one is therefore incomplete, not an ablation.
    """
    shapes, min_depth = Shapes(state), int(foreign)
    stem = shapes.width("stem.0"), shapes.width("stem.1")
    stage2 = shapes.stage("stem.3.", None)
    trunk = stage2[-1].width

    detail3: tuple[Block, ...] = ()
    if foreign or shapes.has("fork.detail.", "detail3."):
        first = shapes.block("fork.detail", trunk)
        detail3 = first, *shapes.stage("detail3.", first.width, 0)
    at3 = width_after(detail3, trunk)
    detail4 = shapes.stage("detail4.", at3, min_depth)
    at4 = width_after(detail4, at3)
    detail5 = shapes.block("detail5", at4)
    boundary3 = shapes.block("fork.boundary", trunk)
    boundary4 = shapes.block("boundary4", boundary3.width)

    serial = shapes.has(*(f"pyramid.mix.{n}." for n in range(4)))  # DAPPM has a conv for each path
    widest_pool = shapes.has("pyramid.scales.3.", "pyramid.mix.3.")
    shared = max(shapes.width("pyramid.mix") // (4 if widest_pool else 3), 1)
    paths = [shapes.width(f"pyramid.mix.{n}", shared) for n in range(4)]
    if not widest_pool:
        paths[3] = paths[2]

    pag = foreign or shapes.has("pag3.key.", "pag3.query.", "pag4.key.", "pag4.query.")
    light_bag = foreign or shapes.has("bag.")
    head_width = shapes.width("head.hidden")
    return PIDNetConfig(
        stem=stem,
        stage1=shapes.stage("stem.2.", stem[1], min_depth),
        stage2=stage2,
        context3=shapes.stage("context3.", None),
        context4=shapes.stage("context4.", None),
        context5=shapes.stage("context5.", None),
        detail3=detail3,
        detail4=detail4,
        detail5=detail5,
        boundary3=boundary3,
        boundary4=boundary4,
        boundary5=shapes.block("boundary5", boundary4.width, detail5.width),
        lateral="pag" if pag else "add" if shapes.has("pag3.", "pag4.") else "none",
        pag_widths=(shapes.width("pag3.key", -(-at3 // 2)), shapes.width("pag4.key", -(-at4 // 2))),
        pyramid="dappm" if serial else "pappm",
        pyramid_width=shapes.width("pyramid.base"),
        pyramid_paths=(paths[0], paths[1], paths[2], paths[3]),
        widest_pool=widest_pool,
        fusion="bag" if shapes.has("bag.mix.") else "light-bag" if light_bag else "add",
        fusion_width=shapes.width("bag.mix", shapes.width("bag.detail", detail5.width)),
        head_width=head_width,
        detail_head_width=shapes.width("detail_head.hidden", head_width),
        boundary_head_width=shapes.width("boundary_head.hidden", stem[0]),
    )
