"""The interface of every architecture's torch module."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pidnet_deploy.artifacts.card import MEAN, STD, Card
from pidnet_deploy.models.layers import ResidualBlock


def normalise(pixels: Tensor, card: Card | None = None, *, channels_last: bool = False) -> Tensor:
    """Turn uint8 NHWC images into the network's input."""
    statistics = [card.mean, card.std] if card else [MEAN, STD]
    mean, std = torch.tensor(statistics, device=pixels.device)[..., None, None]
    planes = pixels.permute(0, 3, 1, 2)
    return (planes if channels_last else planes.contiguous()).float().div_(255).sub_(mean).div_(std)


class Outputs(NamedTuple):
    """All that training supervises. The auxiliary and boundary logits may have any stride."""

    main: Tensor
    features: Tensor  # the main head's input, at the output stride, for distillation
    auxiliary: tuple[Tensor, ...] = ()
    boundary: Tensor | None = None


class Network(nn.Module):
    """Normalised NCHW images to logits. Only convs may read the images."""

    card: Card  # set by whatever supplies the weights

    def forward_training(self, x: Tensor) -> Outputs:
        """Run every head."""
        raise NotImplementedError

    def stages(self) -> list[list[str]]:
        """List the paths of each stage's residual blocks. A config may give a stage fewer."""
        return [
            [f"{path}.{index}" for index in range(len(module))]
            for path, module in self.named_modules()
            if isinstance(module, nn.Sequential)
            and all(isinstance(block, ResidualBlock) for block in module)
        ]
