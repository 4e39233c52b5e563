"""Networks and their weights. Looking up a variant and finding weights import no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.artifacts.classes import ClassList, read_classes
from pidnet_deploy.core.errors import PidnetError, require
from pidnet_deploy.core.files import PathLike, output_path, write_bytes
from pidnet_deploy.models.named import Source, locate, remember

if TYPE_CHECKING:
    from pidnet_deploy.models.network import Network


def load_model(
    weights: PathLike,
    variant: str | None = None,
    *,
    classes: ClassList | None = None,
    progress: bool = False,
) -> Network:
    """Return a torch module in eval mode, from normalised NCHW images to logits.

    The logits are smaller than the images by `model.card.output_stride`.

    Args:
        weights: A checkpoint, or one of the names "camvid", "camvid-fast", "cityscapes" and
            "random".
        variant: Chooses among named weights. A checkpoint's own variant must agree with it.
        classes: The class names, a file of them, or the name of a built-in list.
        progress: Show a bar on stderr during a download.
    """
    if classes is not None:  # a fault in them need not wait for torch
        read_classes(classes)
    source = locate(weights, variant, progress=progress)
    model = build_model(source, classes)
    remember(source.weights, source.file)
    return model


def build_model(source: Source, classes: ClassList | None = None) -> Network:
    """Parse weights that `locate` has found, and return their network."""
    require("torch", "export")
    require("safetensors", "export")
    from pidnet_deploy.models import checkpoints

    return checkpoints.load(source, classes)


def save_model(model: Network, path: PathLike) -> None:
    """Write a model from `load_model` as safetensors, with its card."""
    check_model(model)
    from pidnet_deploy.models import checkpoints

    write_bytes(output_path(path, "checkpoint"), checkpoints.serialise(model))


def check_model(model: object) -> None:
    """Refuse an argument that `load_model` did not return."""
    if not (isinstance(getattr(model, "card", None), Card) and hasattr(model, "state_dict")):
        raise PidnetError(f"expected a model from load_model, not {type(model).__name__}")
