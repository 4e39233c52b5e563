"""PIDNet (Xu, Xiong and Bhattacharyya, CVPR 2023), as an entry of the registry."""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING

from pidnet_deploy.models.architecture import Architecture, HeadSpec, StateDict
from pidnet_deploy.models.pidnet import keys, shapes
from pidnet_deploy.models.pidnet.config import PRESETS, PIDNetConfig
from pidnet_deploy.models.pidnet.downloads import DOWNLOADS

if TYPE_CHECKING:
    from pidnet_deploy.models.pidnet.classifier import Classifier
    from pidnet_deploy.models.pidnet.network import PIDNet


class PIDNetArchitecture(Architecture[PIDNetConfig]):
    """The modules that need torch are imported when they are first used."""

    name, label = "pidnet", "PIDNet"
    config_type, presets, downloads = PIDNetConfig, PRESETS, DOWNLOADS
    aliases = MappingProxyType({"s-wider": "m"})  # the paper's name for M on CamVid
    output_stride, align_corners = 8, True
    heads = (
        HeadSpec("main", "head", "head.scores.conv"),
        HeadSpec("auxiliary", "detail_head", "detail_head.scores.conv"),
        HeadSpec("boundary", "boundary_head", "boundary_head.scores.conv"),
    )
    translate_keys = staticmethod(keys.translate_keys)
    implied_tensors = staticmethod(keys.implied_tensors)
    read_config = staticmethod(shapes.read_config)

    def backbone_variant(self, state: StateDict) -> str | None:
        if any(key.startswith(("boundary", "head.scores.conv.weight")) for key in state):
            return None
        found = self.read_config(state, False)
        stems = {(each.stem, each.stage1): name for name, each in reversed(PRESETS.items())}
        return stems.get((found.stem, found.stage1))

    def build(self, config: PIDNetConfig, classes: int, auxiliary: bool) -> PIDNet:
        from pidnet_deploy.models.pidnet.network import PIDNet

        return PIDNet(config, classes, auxiliary=auxiliary)

    def build_classifier(self, config: PIDNetConfig, classes: int) -> Classifier:
        from pidnet_deploy.models.pidnet.classifier import Classifier

        return Classifier(config, classes)

    def merge_layers(self, network: PIDNet) -> None:
        from pidnet_deploy.models.pidnet.fusion import merge_layers

        merge_layers(network)
