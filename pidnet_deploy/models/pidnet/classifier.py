"""The form in which PIDNet is pre-trained on ImageNet."""

import torch
from torch import Tensor, nn

from pidnet_deploy.models.layers import ConvBn
from pidnet_deploy.models.pidnet.config import PIDNetConfig
from pidnet_deploy.models.pidnet.network import PIDNet

_SHARED = "stem context3 context4 context5 detail3 detail4 detail5 pag3 pag4".split()
_FEATURES = 2048


class Classifier(nn.Module):
    """PIDNet with no boundary branch, and the other two merged at the end (section 4.2).

    The layers that it shares with `PIDNet` keep their names, so its weights can start a run.
    """

    def __init__(self, config: PIDNetConfig, classes: int) -> None:
        super().__init__()
        whole = PIDNet(config, 1, auxiliary=False)
        for name in _SHARED:
            self.add_module(name, whole.get_submodule(name))
        self.fork = nn.ModuleDict({"detail": whole.get_submodule("fork.detail")})
        self.merge = ConvBn(
            config.detail5.width + config.context5[-1].width, _FEATURES, 1, relu=True
        )
        self.classifier = nn.Linear(_FEATURES, classes)

    def forward(self, x: Tensor) -> Tensor:
        layer = self.get_submodule
        context = layer("stem")(x)
        detail = self.fork["detail"](context)
        for step in "34":
            context = layer(f"context{step}")(context)
            detail = layer(f"pag{step}")(layer(f"detail{step}")(detail), context)
        context = layer("context5")(context)
        detail = nn.functional.adaptive_avg_pool2d(layer("detail5")(detail), context.shape[2:])
        return self.classifier(self.merge(torch.cat([detail, context], 1)).mean((2, 3)))
