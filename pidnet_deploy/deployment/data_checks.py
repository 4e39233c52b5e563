"""Refusing bad images and labels before the work starts."""

from collections import Counter
from collections.abc import Sequence

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, Size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.data.dataset import Dataset
from pidnet_deploy.data.stats import scan_split
from pidnet_deploy.deployment.splits import DataSplits
from pidnet_deploy.deployment.weights import Model, class_ids
from pidnet_deploy.evaluation.budget import Budget
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.imaging.images import open_image


def check_headers(splits: DataSplits) -> None:
    """Refuse an oversized image at once, without waiting for torch to load."""
    for data in filter(None, (splits.calibration, splits.selection, splits.final)):
        for sample in data.samples:
            with open_image(sample.image):
                pass


def check_data(
    splits: DataSplits, models: Sequence[Model], budget: Budget, threads: int
) -> Size | None:
    """Decode every image and its labels. Return the most common size, if there is data."""
    if splits.calibration:
        scan_split(splits.calibration.samples, None, threads, progress=False)
    sizes = Counter[Size]()
    for data in filter(None, (splits.selection, splits.final)):
        reader = EvalSet(data, models[0].card, DEFAULT_SIZE).reader
        stats = scan_split(data.samples, reader, threads, progress=False)
        sizes += stats.sizes
        if reader and not stats.pixels.any():
            raise PidnetError(f"every pixel is void in the masks of {data.describe()}")
        if reader and data is splits.final:
            budget.require_classes(dict(zip(reader.names, stats.pixels.tolist(), strict=True)))
        if reader:
            _check_labels_mean_the_same(data, models, stats.pixels.tolist(), threads)
    return max(sizes, key=lambda size: (sizes[size], size[0] * size[1]), default=None)


def _check_labels_mean_the_same(
    data: Dataset, models: Sequence[Model], pixels: list[int], threads: int
) -> None:
    """Refuse weights that read the masks differently. `pixels` counts the first's classes."""
    first = models[0]
    for model in models[1:]:
        if (model.card.classes, model.card.palette) == (first.card.classes, first.card.palette):
            continue
        reader = EvalSet(data, model.card, DEFAULT_SIZE).reader
        found = scan_split(data.samples, reader, threads, progress=False).pixels.tolist()
        if found != [pixels[index] for index in class_ids(model, first)]:
            raise PidnetError(
                f"{model.name} and {first.name} number or colour their classes differently, and"
                " the masks cannot follow both; deploy them one at a time"
            )
