"""The `pidnet-compress` command that would bring an engine under the latency limit."""

import math
import os
import shlex
from itertools import count
from pathlib import Path

from pidnet_deploy.artifacts.card import format_size
from pidnet_deploy.compression.settings import MAX_SPEEDUP
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike
from pidnet_deploy.data.dataset import Dataset
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.data.reader import HELD_OUT, training_splits
from pidnet_deploy.deployment.choice import needed_speedup
from pidnet_deploy.deployment.goal import Goal
from pidnet_deploy.deployment.weights import Model
from pidnet_deploy.evaluation.gate import Gate
from pidnet_deploy.evaluation.results import Candidate, CompressAdvice
from pidnet_deploy.report.deploy import class_drop_arguments

_HARD_SPEEDUP = 4


def unused_folder(parent: Path) -> Path:
    """Return a folder for the compression, which refuses one that holds an earlier run."""
    names = ("compressed" if n == 1 else f"compressed_{n}" for n in count(1))
    return next(parent / name for name in names if not os.path.lexists(parent / name))


def compress_advice(
    candidate: Candidate,
    model: Model,
    goal: Goal,
    gate: Gate,
    folder: Path,
    *,
    data: PathLike | None,
    against: PathLike | None,
    variant: str | None,
    stated: DataOptions,
    threads: int | None,
) -> CompressAdvice:
    """Write the command. Where this run lacks one of its inputs, a note says what to fill in."""
    assert goal.max_latency is not None
    notes, budget, weights = [], goal.budget, model.source
    needed = needed_speedup(candidate, goal.max_latency)
    speedup = math.ceil(100 * min(needed, MAX_SPEEDUP)) / 100
    if needed > _HARD_SPEEDUP:
        gain = f"{speedup:g}x" if needed <= MAX_SPEEDUP else f"over {MAX_SPEEDUP}x"
        notes.append(
            f"this needs {gain}, and pruning seldom keeps the accuracy past {_HARD_SPEEDUP}x;"
            " a higher limit, a smaller --size or faster hardware may serve better"
        )
    if model.card.weights.random:
        weights = "YOUR_WEIGHTS"
        notes.append(f"random weights cannot be compressed, so put trained ones for {weights}")
    if (held_out := _held_out(data, stated)) and held_out.split == HELD_OUT:
        notes.append(
            "this data has no val split, so that command trains on images that this one scores;"
            " give it other images, or the next score here will be inflated"
        )
    if not held_out:
        data = "YOUR_IMAGES"
        notes.append(f"it trains on your own images, so put a folder of them for {data}")
    classes = stated.classes
    if classes is not None and not isinstance(classes, str | os.PathLike):
        classes = "YOUR_CLASSES"
        notes.append(f"put a file with one class a line for {classes}")
    options = [
        ("--weights", _path(weights)),
        ("--data", _path(data)),
        ("--speedup", f"{speedup:g}"),
        ("--size", format_size(candidate.size)),
        ("--backend", candidate.backend),
        ("--precision", candidate.precision),
        ("--device", candidate.device),
        ("--threads", threads),
        ("--variant", variant),
        ("--classes", _path(classes)),
        *stated.arguments(),
        ("--against", _path(against)),
        ("--max-miou-drop", budget.max_miou_drop),
        *(("--max-class-drop", drop) for drop in class_drop_arguments(gate)),
        ("--min-miou", budget.min_miou),
        ("--min-agreement", budget.min_agreement),
        ("-o", _path(folder)),
    ]
    words = [str(word) for pair in options if pair[1] is not None for word in pair]
    return CompressAdvice(shlex.join(["pidnet-compress", *words]), candidate, speedup, notes)


def _held_out(data: PathLike | None, stated: DataOptions) -> Dataset | None:
    """Return the images that compression would judge on, if it can use this data."""
    try:
        return None if data is None else training_splits(Path(data), stated, need_labels=False)[1]
    except PidnetError:  # such as a single image
        return None


def _path(value: PathLike | None) -> str | None:
    """Write a path so that it is read neither as an option nor as a built-in name."""
    if value is None:
        return None
    text = str(Path(value))
    is_local_file = value != text and os.sep not in text  # as `./camvid` is
    return f"./{text}" if text.startswith("-") or is_local_file else text
