"""The network and its weights. This module and `named` import no torch; the others do."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pidnet_deploy.errors import require
from pidnet_deploy.files import PathLike
from pidnet_deploy.models.named import Source, locate

if TYPE_CHECKING:
    from pidnet_deploy.models.network import PIDNet


def load_model(
    weights: PathLike,
    variant: str | None = None,
    *,
    classes: PathLike | None = None,
    progress: bool = False,
) -> PIDNet:
    """Return a torch module in eval mode, from normalised NCHW images to logits at 1/8 size.

    Args:
        weights: A checkpoint, or one of the names "cityscapes" and "random".
        variant: Chooses among named weights. A checkpoint's own variant must agree with it.
        classes: A file that names the classes, or the name of a built-in list.
        progress: Show a bar on stderr during a download.
    """
    return build_model(locate(weights, variant, progress=progress), classes)


def build_model(source: Source, classes: PathLike | None = None) -> PIDNet:
    """Do the part of `load_model` that follows finding the weights."""
    require("torch", "export")
    require("safetensors", "export")
    from pidnet_deploy.models import checkpoints

    return checkpoints.load(source, classes)


def save_model(model: PIDNet, path: PathLike) -> None:
    """Write a model from `load_model` as safetensors, with its card."""
    from pidnet_deploy.models import checkpoints

    checkpoints.save(model, Path(path))
