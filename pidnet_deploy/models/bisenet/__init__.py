"""BiSeNet (Yu et al., ECCV 2018) as CoinCheung/BiSeNet builds it, as an entry of the registry."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pidnet_deploy.models.architecture import Architecture, HeadSpec
from pidnet_deploy.models.bisenet.config import PRESETS, BiSeNetConfig, read_config
from pidnet_deploy.models.keys import RESNET, Rules, rewrite

if TYPE_CHECKING:
    from pidnet_deploy.models.bisenet.network import BiSeNet

_REPOSITORY: Rules = (
    *RESNET,
    (r"^cp\.resnet\.(conv|bn)1\.", r"stem.\1."),
    (r"^cp\.resnet\.layer", "stage"),
    (r"^cp\.arm(\d+)\.conv\.", r"refine\1.features."),
    (r"^cp\.arm(\d+)\.(conv|bn)_atten\.", r"refine\1.gate.\2."),
    (r"^cp\.conv_head32\.", "up16."),
    (r"^cp\.conv_head16\.", "up8."),
    (r"^cp\.conv_avg\.", "whole."),
    (r"^sp\.conv([123])\.", lambda found: f"spatial.{int(found[1]) - 1}."),
    (r"^sp\.conv_out\.", "spatial.3."),
    (r"^ffm\.convblk\.", "fusion.features."),
    (r"^ffm\.", "fusion.gate."),
    (r"^conv_out16\.", "head8."),  # it names these two by the size before the last doubling
    (r"^conv_out32\.", "head16."),
    (r"^conv_out\.", "head."),
    (r"^(head\d*)\.conv\.", r"\1.hidden."),
    (r"^(head\d*)\.conv_out\.", r"\1.scores."),
)


class BiSeNetArchitecture(Architecture[BiSeNetConfig]):
    """BiSeNet with ResNet-18, also with the paper's ADB and Bag."""

    name, label = "bisenet", "BiSeNet"
    config_type, presets = BiSeNetConfig, PRESETS
    output_stride, align_corners = 8, False
    mean, std = (0.3257, 0.3690, 0.3223), (0.2112, 0.2148, 0.2115)  # of its Cityscapes weights
    heads = (
        HeadSpec("main", "head", "head.scores"),
        HeadSpec("auxiliary", "head8", "head8.scores"),
        HeadSpec("auxiliary", "head16", "head16.scores"),
        HeadSpec("boundary", "boundary_head", "boundary_head.scores.conv"),
    )
    read_config = staticmethod(read_config)

    def title(self, variant: str) -> str:
        name = variant.removeprefix("bisenet-").replace("adb-bag", "ADB-Bag")
        return f"BiSeNet-{name.replace('r18', 'R18')}"

    def translate_keys(self, keys: list[str]) -> dict[str, str] | None:
        rules = () if "stem.conv.weight" in keys else _REPOSITORY
        names = {key: rewrite(key, rules) for key in keys}
        return names if {"stem.conv.weight", "whole.conv.weight"} <= {*names.values()} else None

    def build(self, config: BiSeNetConfig, classes: int, auxiliary: bool) -> BiSeNet:
        from pidnet_deploy.models.bisenet.network import BiSeNet

        return BiSeNet(config, classes, auxiliary=auxiliary)
