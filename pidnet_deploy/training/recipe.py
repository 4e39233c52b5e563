"""A recipe: every setting of a training run. docs/train.md describes the fields."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from pidnet_deploy.artifacts.card import RANDOM, Byte
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, printable, read_text
from pidnet_deploy.core.limits import MAX_SIDE, check_size

PACKAGED = Path(__file__).with_name("recipes")
_ABLATIONS = PACKAGED.with_name("ablations.toml")
NAMES = tuple(sorted(file.stem for file in PACKAGED.glob("*.toml")))

Amount = Annotated[float, Meta(ge=0, le=1e6)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Scale = Annotated[float, Meta(ge=0.05, le=8)]
CropSide = Annotated[int, Meta(ge=32, le=MAX_SIDE)]


class LossSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The weights of the paper's extra losses. 0 turns one off."""

    detail: Amount = 0.4  # l0, for each auxiliary head
    boundary: Amount = 20.0  # l1
    boundary_aware: Amount = 1.0  # l3
    boundary_threshold: Annotated[float, Meta(gt=0, lt=1)] | UnsetType = UNSET  # for l3
    ohem: bool = True
    kept: Annotated[int, Meta(ge=1)] = 131_072  # pixels of a batch that OHEM keeps at least
    kept_per_images: Annotated[int, Meta(ge=1)] | UnsetType = UNSET  # or each process's batch
    class_weights: bool = False
    edge_margin: Annotated[int, Meta(ge=0, le=64)] = 0
    overlap: Amount = 0.0  # not in the paper: soft IoU, in which every class counts alike
    teacher: Amount = 2.0  # where the recipe has one

    def min_kept(self, images: int) -> int:
        """Return how many pixels of this many images OHEM keeps at least."""
        if self.kept_per_images is UNSET:
            return self.kept
        return max(self.kept * images // self.kept_per_images, 1)


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults suit a few hundred images of the user's own.

    Fields that came after release 0.2.0 default to UNSET, so that a recipe which does not use them
    is recorded just as it was then.
    """

    task: Literal["segmentation", "classification"] = "segmentation"
    variant: str | None = None
    weights: str | None = None
    teacher: str | None = None
    classes: str | None = None
    epochs: Annotated[int, Meta(ge=1, le=10**6)] = 100
    batch_size: Annotated[int, Meta(ge=2, le=2**16)] = 8  # BN needs two images after global pooling
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)] = 0
    train_on_val: bool | UnsetType = UNSET
    crop: tuple[CropSide, CropSide] | None = None
    scales: tuple[Scale, Scale] = (0.5, 2.0)
    padding: Byte | UnsetType = UNSET  # the grey level where the scaled image falls short
    flip: bool = True
    colour_jitter: Share = 0.3
    paste: Annotated[float, Meta(ge=0, le=1)] = 0.0
    optimizer: Literal["sgd", "adamw", "muon"] = "adamw"
    learning_rate: Annotated[float, Meta(gt=0)] = 2e-3
    weight_decay: Amount = 0.05
    schedule: Literal["poly", "step"] = "poly"
    warmup: Share = 0.03
    stop_below: Amount = 0.0
    averaging: Share = 0.999
    mixed_precision: bool = True
    losses: LossSettings = LossSettings()
    network: dict[str, Any] = {}  # ablations, which the architecture's config checks

    def __post_init__(self) -> None:
        if self.scales[0] > self.scales[1]:
            raise ValueError("`scales` must be the least and then the most")
        if self.losses.boundary_aware and not self.losses.boundary:
            raise ValueError(
                "`losses.boundary_aware` needs `losses.boundary`, which trains its head"
            )
        if self.stop_below >= self.learning_rate:
            raise ValueError("`stop_below` must be less than `learning_rate`")
        if self.crop:
            check_size(*self.crop, "the crop")

    @property
    def pretrained(self) -> bool:
        """Say whether the run starts from trained weights."""
        return self.weights is not None and self.weights.lower() != RANDOM

    def public(self) -> "Recipe":
        """Return the recipe as files record it, with the folders left off its paths."""
        paths = {"weights": self.weights, "teacher": self.teacher, "classes": self.classes}
        names = {field: path and printable(Path(path).name) for field, path in paths.items()}
        return msgspec.structs.replace(self, **names)


def as_in_release_0_2(recipe: Recipe) -> Recipe:
    """Return one of the paper's recipes with the scales, padding and OHEM of release 0.2.0."""
    if (recipe.scales, recipe.padding, recipe.losses.kept_per_images) != ((0.5, 2.1), 0, 6):
        return recipe
    losses = msgspec.structs.replace(recipe.losses, kept_per_images=UNSET)
    return msgspec.structs.replace(recipe, scales=(0.5, 2.0), padding=UNSET, losses=losses)


def _ablations() -> dict[str, dict[str, Any]]:
    return msgspec.toml.decode(read_text(_ABLATIONS))


def resolve_recipe(source: PathLike | Recipe | None, **overrides: Any) -> Recipe:
    """Read a recipe, and apply the arguments that are not None."""
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in overrides.items()
        if value is not None
    }
    try:
        if source is None or isinstance(source, Recipe):
            fields = msgspec.to_builtins(source or Recipe())
        elif isinstance(source, str) and (row := _ablations().get(source)):
            fields = msgspec.toml.decode(read_text(PACKAGED / "cityscapes.toml"))
            fields |= row | {"losses": fields["losses"] | row.get("losses", {})}
        else:
            file = PACKAGED / f"{source}.toml" if source in NAMES else Path(source)
            if not file.suffix and not file.exists():
                names = ", ".join([*NAMES, *_ablations()])
                raise PidnetError(f"{file} is neither a file nor a recipe ({names})")
            fields = msgspec.toml.decode("\n".join(read_text(file).splitlines()))
        return msgspec.convert(fields | given, Recipe)
    except msgspec.DecodeError as error:
        where = f" {source}" if isinstance(source, str | os.PathLike) else ""
        raise PidnetError(
            f"the recipe{where} or an option is wrong: {str(error).replace('$.', '')}"
        ) from error
