"""Training. Only this module and `recipe` can be imported without torch."""

from dataclasses import dataclass
from pathlib import Path

from pidnet_deploy.artifacts.classes import read_classes
from pidnet_deploy.core.errors import require
from pidnet_deploy.core.files import PathLike
from pidnet_deploy.data.options import DataOptions, FormatName, Orientation, VoidList
from pidnet_deploy.training.recipe import Recipe, resolve_recipe


@dataclass(frozen=True)
class Trained:
    """A finished run. It can be passed wherever a path to weights can."""

    folder: Path
    best: Path
    score: float | None  # on the validation images, in percent: mIoU, or a classifier's accuracy

    def __fspath__(self) -> str:
        return str(self.best)


def train(
    data: PathLike,
    folder: PathLike | None = None,
    *,
    variant: str | None = None,
    recipe: PathLike | Recipe | None = None,
    weights: PathLike | None = None,
    classes: PathLike | None = None,
    void: VoidList = (),
    mask_orientation: Orientation | None = None,
    data_format: FormatName | None = None,
    bits: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    device: str | int | None = None,
    progress: bool = False,
) -> Trained:
    """Train a network. Its settings and scores go to the `pidnet_deploy` logger, at INFO.

    Args:
        data: A data set, in any of the formats of docs/data.md.
        folder: Where the run goes; by default named after the network, such as `runs/pidnet_s`.
        variant: By default that of `weights`, or else the recipe's.
        recipe: A TOML file, the name of a packaged one, or a `Recipe`.
        weights: A checkpoint or a weights name to start from.
        classes: A file that names the classes. By default the data's own, or its masks' ids.
        void: Ids, colours or class names that mean no label.
        bits: The depth of the data in 16-bit images.
        mask_orientation: How masks fit photos that have an EXIF orientation.
        data_format: Chooses where a folder holds two formats.
        epochs: In place of the recipe's, as are `batch_size` and `seed`.
        resume: Continue the run in `folder`. Without this, an existing run is refused.
        device: "cpu", "cuda" or "cuda:N"; by default a GPU if torch has one.
        progress: Show bars on stderr.
    """
    settings = {"variant": variant, "weights": weights, "classes": classes}
    resolved = resolve_recipe(recipe, **settings, epochs=epochs, batch_size=batch_size, seed=seed)
    if resolved.classes:  # a fault in them need not wait for torch
        read_classes(resolved.classes)
    stated = DataOptions(resolved.classes, void, mask_orientation, data_format, bits)
    require("torch", "train")
    require("safetensors", "train")
    from pidnet_deploy.training.loop import run

    return Trained(*run(resolved, Path(data), stated, folder, resume, device, progress))
