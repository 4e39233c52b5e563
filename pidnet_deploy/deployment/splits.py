"""Dividing the data into calibration images, selection images and final images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, printable, read_bytes, sha256
from pidnet_deploy.data.dataset import Dataset, Sample, evenly_spaced
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.data.reader import open_calibration, open_dataset, open_split

_MAX_IMAGES = 100  # for calibration, and as many again for selection
_MIN_TO_DIVIDE = 4


@dataclass(frozen=True)
class DataSplits:
    """With no data all three are None: drawn scenes are used, and nothing is calibrated."""

    calibration: Dataset | None
    selection: Dataset | None
    final: Dataset | None

    def describe(self) -> dict[str, str]:
        """Describe each set of images, with a warning where the final score may be inflated."""
        if not (self.calibration and self.selection and self.final):
            drawn = "drawn street scenes, as there is no --data"
            return {"Calibration": "none", "Choice": drawn, "Final score": "the same drawn scenes"}
        lines = {}
        for name, data in (("Calibration", self.calibration), ("Choice", self.selection)):
            lines[name] = _describe(data)
            if len(_excluding(data.samples, self.final)) < len(data.samples):
                lines[name] += "; the final score uses them too"
        lines["Final score"] = _describe(self.final)
        if self.final.labelled and not (self.final.split or "").startswith(("val", "test")):
            lines["Final score"] += "; every mIoU is inflated if the weights were trained on them"
        return lines


def divide_data(
    data: PathLike | None, split: str | None, calib: PathLike | None, stated: DataOptions
) -> DataSplits:
    """Hold the final images out: as a split if there are two, and otherwise as the second half."""
    calibration = None if calib is None else open_calibration(calib, "int8", stated.bits)
    if data is not None:
        final = open_dataset(data, split, options=stated)
    elif split:
        raise PidnetError("--split needs --data")
    elif calibration:  # real images are a better test than drawn ones
        final, calibration = calibration.without_labels(), None
    else:
        return DataSplits(None, None, None)
    if not (rest := _training_split(final)):
        if len(final.samples) < _MIN_TO_DIVIDE:
            return DataSplits(calibration or final, final, final)
        half = len(final.samples) // 2  # two blocks, because neighbouring video frames are alike
        rest, final = final.subset(final.samples[:half]), final.subset(final.samples[half:])
    if calibration:
        unseen = _excluding(calibration.samples, final) or calibration.samples
        selection = rest.subset(evenly_spaced(rest.samples, _MAX_IMAGES))
        return DataSplits(calibration.subset(evenly_spaced(unseen, _MAX_IMAGES)), selection, final)
    both = evenly_spaced(rest.samples, 2 * _MAX_IMAGES)
    return DataSplits(rest.subset(both[::2]), rest.subset(both[1::2] or both), final)


def fingerprint(data: Dataset | None) -> str:
    """Hash the paths and the contents of images and their labels."""
    return sha256(repr(data and (data.samples, data.sha256(), data.label_settings())).encode())


def _describe(data: Dataset) -> str:
    ends = dict.fromkeys(data.samples[index].image.name for index in (0, -1))
    return printable(f"{data.describe(full_path=False)} ({' to '.join(ends)})")


def _training_split(final: Dataset) -> Dataset | None:
    """Return the training images outside `final`. They have labels exactly if `final` has."""
    for name in final.layout.splits:
        if name and name.startswith("train") and name != final.split:
            train = open_split(final.root, final.layout, name, final.options)
            if not final.labelled:
                train = train.without_labels()
            if train.labelled == final.labelled and (unseen := _excluding(train.samples, final)):
                return train.subset(unseen)
    return None


def _excluding(samples: Sequence[Sample], others: Dataset) -> list[Sample]:
    """Leave out the images that are also in `others`, under any name."""
    digest = cache(lambda image: sha256(read_bytes(image)))
    by_size = defaultdict(list)  # only files of equal size need to be hashed
    for sample in others.samples:
        by_size[_file_size(sample.image)].append(sample.image)

    def is_duplicate(image: Path) -> bool:
        alike = by_size.get(size := _file_size(image), ())
        return any(image == other or (size and digest(image) == digest(other)) for other in alike)

    return [sample for sample in samples if not is_duplicate(sample.image)]


def _file_size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0
