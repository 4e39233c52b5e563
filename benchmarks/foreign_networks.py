"""Other people's networks, exported as their users would export them."""

import warnings
from typing import Any

import torch
from torch import nn
from torch.nn import functional


class UNet(nn.Module):
    """Ronneberger et al., 2015, with the padding and BN that it is usually built with."""

    def __init__(self, classes: int, bilinear: bool) -> None:
        super().__init__()

        widths = 16, 32, 64, 128

        def block(inputs: int, outputs: int) -> nn.Module:
            layers = []
            for width in (inputs, outputs):
                layers += [nn.Conv2d(width, outputs, 3, padding=1, bias=False)]
                layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
            return nn.Sequential(*layers)

        narrow, wide = widths[-2::-1], widths[:0:-1]
        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(
            nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
            if bilinear
            else nn.ConvTranspose2d(inputs, outputs, 2, 2)
            for inputs, outputs in zip(wide, narrow, strict=True)
        )
        self.merge = nn.ModuleList(
            block(outputs + (inputs if bilinear else outputs), outputs)
            for inputs, outputs in zip(wide, narrow, strict=True)
        )
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(x := block(functional.max_pool2d(x, 2) if skips else x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)


def network(name: str, classes: int = 11) -> nn.Module:
    """Return one with seeded weights, and BN statistics that keep its activations in range."""
    from torchvision.models import segmentation

    torch.manual_seed(0)
    if name.startswith("unet"):
        model = UNet(classes, bilinear=name == "unet_bilinear")
    else:
        model = getattr(segmentation, name)(num_classes=classes, weights_backbone=None)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.5
    with torch.no_grad():
        for _ in range(8):
            model.train()(
                functional.interpolate(torch.randn(4, 3, 5, 5), (48, 48), mode="bilinear")
            )
    return model.eval()


def export(model: nn.Module, path: Any, size: tuple[int, int], **options: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (torch.zeros(1, 3, *size),), path, verbose=False, **options)
    return path
