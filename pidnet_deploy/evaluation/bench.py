"""An engine and PyTorch FP32, side by side."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from msgspec.structs import asdict, replace

from pidnet_deploy.card import DEFAULT_SIZE, Precision, Size
from pidnet_deploy.data.layouts import Dataset, open_dataset
from pidnet_deploy.engines.plan import card_path
from pidnet_deploy.errors import PidnetError, install_hint, require
from pidnet_deploy.evaluation.gallery import Gallery
from pidnet_deploy.evaluation.multiscale import multiscale_mask
from pidnet_deploy.evaluation.parity import Parity
from pidnet_deploy.evaluation.results import Report, Side
from pidnet_deploy.evaluation.saved import BaselineWriter, SavedBaseline
from pidnet_deploy.evaluation.speed import time_sides, time_stream
from pidnet_deploy.evaluation.submission import Submission
from pidnet_deploy.files import PathLike, output_path, printable, replacing
from pidnet_deploy.images import Mask, Pixels
from pidnet_deploy.limits import checked_size
from pidnet_deploy.metrics import GATES, Confusion, Gate
from pidnet_deploy.models.named import find_original
from pidnet_deploy.progress import bar
from pidnet_deploy.segmenter import Segmenter

_POOR_MIOU = 20
_DISTURBED = 4  # times the best call


def bench(
    engine: PathLike,
    data: PathLike | Dataset | None = None,
    *,
    split: str | None = None,
    weights: PathLike | None = None,
    baseline: PathLike | None = None,
    save_baseline: PathLike | None = None,
    max_miou_drop: float | None = None,
    min_agreement: float | None = None,
    scales: Sequence[float] = (1.0,),
    flip: bool = False,
    submission: PathLike | None = None,
    seconds: float = 2.0,
    baseline_size: Size | None = None,
    gallery: Gallery | None = None,
    progress: bool = False,
    **options: Any,
) -> Report:
    """Measure an engine beside PyTorch. The arguments are those of `pidnet-bench`.

    `options` go to `Segmenter`. An engine outside its gate gives a report that has not `passed`.
    `baseline_size` runs PyTorch at another size than the engine's, and `gallery` collects pictures.
    """
    check_numbers(max_miou_drop, min_agreement, seconds)
    if not 1 <= len(scales) <= 16 or not all(0.1 <= scale <= 4 for scale in scales):
        raise PidnetError("--scales takes up to 16 factors, from 0.1 to 4")
    if baseline and (weights or save_baseline):
        raise PidnetError("--baseline takes the place of --weights and --save-baseline")
    if split and not data:
        raise PidnetError("--split needs --data")
    averaged = flip or list(scales) != [1]
    if averaged and (baseline or save_baseline):
        raise PidnetError("a saved baseline holds plain masks; leave --scales and --flip out")
    dataset = open_dataset(data, split) if data else None

    def predict(segmenter: Segmenter, image: Pixels) -> Mask:
        if averaged:
            return multiscale_mask(segmenter, image, scales, flip)
        return segmenter.predict(image).mask

    with ExitStack() as stack:
        ours = stack.enter_context(Segmenter(engine, progress=progress, **options))
        card = ours.card
        size = checked_size(baseline_size) if baseline_size else ours.size
        scene_size = size or (card.plan.usual[1:] if card.plan else DEFAULT_SIZE)
        parity = Parity(dataset, card, scene_size)
        writing = Submission(Path(submission), card, dataset) if submission else None
        contenders = {"engine": (ours, engine)}
        if baseline:
            saved = stack.enter_context(closing(SavedBaseline(Path(baseline), card, size)))
        else:
            theirs, weights = _open_baseline(ours, weights, size, progress)
            contenders["baseline"] = stack.enter_context(theirs), weights
        if save_baseline:
            target = output_path(
                save_baseline, "saved baseline", card_path(ours.path), options.get("classes")
            )
            file = stack.enter_context(replacing(target))
            writer = BaselineWriter(stack.enter_context(ZipFile(file, "w")))

        for case in bar("Comparing", progress, parity, unit="image"):
            mask = predict(ours, case.image)
            if writing:
                writing.add(case, mask)
            if baseline:
                expected = saved.mask(case.key, case.name, mask.shape)
            else:
                expected = predict(theirs, case.image)
            if save_baseline:
                writer.add(case.key, expected)
            parity.add(case, mask, expected)
            if gallery:
                gallery.add(case, card, mask, expected)

        if max_miou_drop is not None and parity.drop is None:
            raise PidnetError(f"--max-miou-drop cannot be checked: {_why_no_miou(dataset)}")
        sides = time_sides(contenders, parity.timed, seconds, progress)
        stream_fps = time_stream(ours, parity.timed, seconds / 2, sides["engine"].latency_ms)
        other = _scored(saved.figures if baseline else sides["baseline"], parity.baseline, parity)
        if save_baseline:
            writer.finish(card.weights, size, other)

    side = _scored(sides["engine"], parity.engine, parity)
    gate = _gate(card.precision, ours.precision, min_agreement, max_miou_drop)
    failures = gate.failures(parity.agreement, parity.drop)
    comparable = (
        other.image_size == side.image_size and other.machine.hardware() == side.machine.hardware()
    ) or not baseline
    notes = []
    if parity.drop is None:
        notes.append(_why_no_miou(dataset))
    if ours.precision != card.precision and not options.get("precision"):
        notes.append(
            f"{ours.backend} has no {card.precision.upper()} arithmetic on {ours.device}, and ran"
            f" the file as {ours.precision.upper()}"
        )
    notes += [
        f"memory was not measured: {s.memory.failure}" for s in sides.values() if s.memory.failure
    ]
    if other.miou is not None and other.miou < _POOR_MIOU and not card.weights.random:
        notes.append(
            f"PyTorch itself scores only {other.miou:.1f} mIoU; check that the weights and their"
            " classes suit the data"
        )
    if any(s.latency_ms.p90 > _DISTURBED * s.latency_ms.best for s in sides.values()):
        notes.append(
            "the timings vary severalfold, as on a busy machine; measure again when it is idle"
        )
    if averaged:
        how = f"scales {', '.join(f'{scale:g}' for scale in scales)}{', mirrored too' * flip}"
        notes.append(f"accuracy is averaged over {how}; latency is that of one plain call")
    if baseline:
        notes.append(f"the baseline was saved on {other.machine.hardware()}")
    return Report(
        **asdict(side),
        engine=printable(os.fspath(engine)),
        card=card,
        data=printable(dataset.describe()) if dataset else "a drawn street scene",
        images=len(parity),
        stream_fps=stream_fps,
        baseline=other,
        speed_up=other.latency_ms.p50 / side.latency_ms.p50 if comparable else None,
        baseline_size=None if size == ours.size else size,
        agreement=parity.agreement,
        miou_drop=parity.drop,
        gate=gate,
        passed=not failures,
        failures=failures,
        notes=notes,
    )


def check_numbers(drop: float | None, agreement: float | None, seconds: float) -> None:
    """Refuse a gate or a duration that makes no sense."""
    if drop is not None and not 0 <= drop <= 100:
        raise PidnetError(f"--max-miou-drop is in points, from 0 to 100, not {drop}")
    if agreement is not None and not 0 <= agreement <= 1:
        raise PidnetError(f"--min-agreement is a share, from 0 to 1, not {agreement}")
    if not 0 <= seconds <= 3600:
        raise PidnetError(f"--seconds must be from 0 to 3600, not {seconds}")


def _why_no_miou(dataset: Dataset | None) -> str:
    if dataset and dataset.labelled:
        return "mIoU needs labels, and every pixel of these masks is void"
    return "mIoU needs labels: pass --data with a labelled set"


def _gate(stored: Precision, used: Precision, agreement: float | None, drop: float | None) -> Gate:
    gate = GATES[max(stored, used, key=[*GATES].index)]
    return Gate(
        gate.min_agreement if agreement is None else agreement,
        gate.max_miou_drop if drop is None else drop,
    )


def _open_baseline(
    ours: Segmenter, weights: PathLike | None, size: Size | None, progress: bool
) -> tuple[Segmenter, PathLike]:
    """Open the engine's own weights in PyTorch, on its GPU if torch can."""
    if not find_spec("torch"):
        raise PidnetError(
            f"the baseline needs torch: {install_hint('export')}, or run the bench with"
            " --save-baseline FILE where torch is, and with --baseline FILE here"
        )
    source = find_original(ours.card, ours.path, weights, progress)
    origin = source.file if source.file and source.weights.path else source.weights.name
    on_gpu = ours.device != "cpu" and require("torch", "export").cuda.is_available()
    baseline = Segmenter(
        origin,
        variant=ours.card.variant,
        backend="torch",
        device=ours.device if on_gpu else "cpu",
        threads=ours.threads,
        size=size,
    )
    return baseline, origin


def _scored(side: Side, confusion: Confusion, parity: Parity) -> Side:
    scores = [None if math.isnan(iou) else iou for iou in confusion.iou().tolist()]
    iou = None if confusion.miou() is None else dict(zip(parity.names, scores, strict=True))
    return replace(side, miou=confusion.miou(), pixel_accuracy=confusion.pixel_accuracy(), iou=iou)
