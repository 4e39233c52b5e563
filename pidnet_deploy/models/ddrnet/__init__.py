"""DDRNet (Hong, Pan, Sun and Jia, 2021), as an entry of the registry."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pidnet_deploy.models.architecture import Architecture, HeadSpec
from pidnet_deploy.models.ddrnet.config import PRESETS, DDRNetConfig, read_config
from pidnet_deploy.models.keys import DDRNET_PARTS, RESNET, Rules, rewrite

if TYPE_CHECKING:
    from pidnet_deploy.models.ddrnet.network import DDRNet

_AUTHORS: Rules = (
    *RESNET,
    *DDRNET_PARTS,
    (r"^(compression[34]|down3)\.0\.", r"\1.conv."),
    (r"^(compression[34]|down3)\.1\.", r"\1.bn."),
    (r"^down4\.([03])\.", lambda found: f"down4.{int(found[1]) // 3}.conv."),
    (r"^down4\.([14])\.(?!conv)", lambda found: f"down4.{int(found[1]) // 3}.bn."),
    (r"^compression", "up"),
    (r"^detail5\.0\.", "detail5."),
    (r"^spp\.compression\.", "spp.compress."),
    (r"^spp\.", "pyramid."),
    (r"^seghead_extra\.", "detail_head."),
)


class DDRNetArchitecture(Architecture[DDRNetConfig]):
    """DDRNet-23 and DDRNet-23-slim, each also with the paper's ADB and Bag."""

    name, label = "ddrnet", "DDRNet"
    config_type, presets = DDRNetConfig, PRESETS
    output_stride, align_corners = 8, False
    heads = (
        HeadSpec("main", "head", "head.scores.conv"),
        HeadSpec("auxiliary", "detail_head", "detail_head.scores.conv"),
        HeadSpec("boundary", "boundary_head", "boundary_head.scores.conv"),
    )
    read_config = staticmethod(read_config)

    def title(self, variant: str) -> str:
        return f"DDRNet-{variant.removeprefix('ddrnet-').replace('adb-bag', 'ADB-Bag')}"

    def translate_keys(self, keys: list[str]) -> dict[str, str] | None:
        rules = () if "stem.0.conv.weight" in keys else _AUTHORS
        names = {key: rewrite(key, rules) for key in keys}
        return names if {"stem.0.conv.weight", "down3.conv.weight"} <= {*names.values()} else None

    def build(self, config: DDRNetConfig, classes: int, auxiliary: bool) -> DDRNet:
        from pidnet_deploy.models.ddrnet.network import DDRNet

        return DDRNet(config, classes, auxiliary=auxiliary)
