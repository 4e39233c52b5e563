"""Compression: pruning, and recovery by distillation. This module imports no torch."""

import time

from pidnet_deploy.artifacts.card import Precision, Size
from pidnet_deploy.artifacts.classes import ClassList
from pidnet_deploy.compression.settings import Settings
from pidnet_deploy.core.errors import require
from pidnet_deploy.core.files import PathLike
from pidnet_deploy.core.limits import checked_size
from pidnet_deploy.data.options import DataOptions, FormatName, Orientation, VoidList
from pidnet_deploy.evaluation.budget import Budget, ClassDrops
from pidnet_deploy.evaluation.compression_results import CompressResult


def compress(
    weights: PathLike,
    data: PathLike,
    folder: PathLike | None = None,
    *,
    speedup: float | None = None,
    max_miou_drop: float | None = None,
    max_class_drop: ClassDrops | None = None,
    min_miou: float | None = None,
    min_agreement: float | None = None,
    against: PathLike | None = None,
    minutes: float | None = None,
    resume: bool = False,
    start_from: PathLike | None = None,
    size: Size | None = None,
    backend: str | None = None,
    precision: Precision | None = None,
    device: str | int | None = None,
    threads: int | None = None,
    variant: str | None = None,
    classes: ClassList | None = None,
    void: VoidList = (),
    mask_orientation: Orientation | None = None,
    data_format: FormatName | None = None,
    bits: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> CompressResult:
    """Make a network faster. The arguments are those of `pidnet-compress`.

    Each step goes to the `pidnet_deploy` logger, at INFO. If the best network misses the speed-up
    or the accuracy budget, it is still written, and the result has not `passed`.
    """
    started = time.monotonic()
    settings = Settings(
        weights=weights,
        data=data,
        variant=variant,
        stated=DataOptions(classes, void, mask_orientation, data_format, bits),
        speedup=speedup,
        budget=Budget(max_miou_drop, min_agreement, max_class_drop, min_miou),
        against=against,
        minutes=minutes,
        start_from=start_from,
        size=None if size is None else checked_size(size),
        backend=backend,
        precision=precision,
        device=device,
        threads=threads,
        seed=seed,
    )
    require("torch", "train")
    require("safetensors", "train")
    require("filelock", "train")
    from pidnet_deploy.compression.run import run

    return run(settings, folder, resume, started, progress)
