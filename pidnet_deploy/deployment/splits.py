"""Which images calibrate, which choose the engine, and which give its final score."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, printable, read_bytes, sha256
from pidnet_deploy.data.layouts import (
    Dataset,
    Sample,
    find_splits,
    open_calibration,
    open_dataset,
    spread,
)

_MOST = 100  # images to calibrate on, and again to choose on
_LEAST_TO_DIVIDE = 4


@dataclass(frozen=True)
class DataSplits:
    """None stands for drawn scenes, on which nothing is calibrated."""

    calibration: Dataset | None
    choice: Dataset | None
    score: Dataset | None

    def describe(self) -> dict[str, str]:
        """Say which images had which role."""

        def text(data: Dataset | None, otherwise: str) -> str:
            if data is None:
                return otherwise
            ends = dict.fromkeys(
                sample.image.name for sample in (data.samples[0], data.samples[-1])
            )
            warning = ""
            if (
                self.score
                and data is not self.score
                and len(_without(data.samples, self.score)) < len(data.samples)
            ):
                warning = "; the final score uses them too"
            elif (
                data is self.score
                and data.labelled
                and not (data.split or "").startswith(("val", "test"))
            ):
                warning = "; both sides' mIoU is flattered if the weights were trained on them"
            return printable(f"{data.summary()} ({' to '.join(ends)}){warning}")

        drawn = "drawn street scenes, as there is no --data"
        return {
            "Calibration": text(self.calibration, "none"),
            "Choice": text(self.choice, drawn),
            "Final score": text(self.score, "the same drawn scenes"),
        }


def assign_roles(data: PathLike | None, split: str | None, calib: PathLike | None) -> DataSplits:
    """Keep the final score's images apart: by split where there are two, and otherwise by block."""
    calibration = None if calib is None else open_calibration(calib, "int8")
    if data is None and split:
        raise PidnetError("--split needs --data")
    if data is None and calibration is None:
        return DataSplits(None, None, None)
    if data is None:  # real images prove more than drawn ones
        score, calibration = _unlabelled(calibration), None
    else:
        score = open_dataset(data, split)
    if rest := _other_split(score):
        pool = rest.samples
    elif len(score.samples) >= _LEAST_TO_DIVIDE:  # blocks, because neighbouring frames are alike
        half = len(score.samples) // 2
        rest, pool, score = score, score.samples[:half], _part(score, score.samples[half:])
    else:
        return DataSplits(calibration or replace(score), replace(score), score)
    if calibration:
        apart = _without(calibration.samples, score) or calibration.samples
        return DataSplits(
            _part(calibration, spread(apart, _MOST)), _part(rest, spread(pool, _MOST)), score
        )
    some = spread(pool, 2 * _MOST)
    return DataSplits(_part(rest, some[::2]), _part(rest, some[1::2] or some), score)


def fingerprint(data: Dataset | None) -> str:
    """Identify images and masks by their paths and contents."""
    return sha256(repr(data and (data.samples, data.sha256())).encode())


def _unlabelled(data: Dataset | None) -> Dataset:
    assert data is not None
    return _part(data, [Sample(sample.image, None) for sample in data.samples])


def _other_split(score: Dataset) -> Dataset | None:
    """Return the training images that are not scored, if they are labelled where those are."""
    for name in find_splits(score.root):
        if name and name.startswith("train") and name != score.split:
            other = open_dataset(score.root, name)
            if other.labelled >= score.labelled and (apart := _without(other.samples, score)):
                other = _part(other, apart)
                return other if score.labelled else _unlabelled(other)
    return None


def _without(samples: Sequence[Sample], others: Dataset) -> list[Sample]:
    """Leave out the images that are among the others, under any name."""
    by_size = defaultdict(list)
    for sample in others.samples:
        by_size[_bytes(sample.image)].append(sample.image)

    def among(image: Path) -> bool:
        alike = by_size.get(size := _bytes(image), ())
        return any(image == other or (size and digest(image) == digest(other)) for other in alike)

    digest = cache(lambda image: sha256(read_bytes(image)))
    return [sample for sample in samples if not among(sample.image)]


def _bytes(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0


def _part(data: Dataset, samples: Sequence[Sample]) -> Dataset:
    return replace(data, samples=tuple(samples))
