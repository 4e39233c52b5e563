"""An engine and its baseline, side by side."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from msgspec.structs import asdict, replace

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, Card, Precision, Size
from pidnet_deploy.artifacts.plan import card_path
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, as_path, output_path, printable, replacing
from pidnet_deploy.core.limits import checked_size
from pidnet_deploy.core.progress import bar
from pidnet_deploy.data.layouts import Dataset, open_dataset
from pidnet_deploy.evaluation.baselines import Baseline, open_other, open_pytorch, predict
from pidnet_deploy.evaluation.budget import Budget, ClassDrops
from pidnet_deploy.evaluation.cases import Cases
from pidnet_deploy.evaluation.comparison import Comparator, Comparison, Prediction
from pidnet_deploy.evaluation.confusion import Confusion
from pidnet_deploy.evaluation.file_output import check_file_output
from pidnet_deploy.evaluation.gallery import Gallery
from pidnet_deploy.evaluation.gate import GATES
from pidnet_deploy.evaluation.label_check import check_class_order, check_labels
from pidnet_deploy.evaluation.load import BUSY_NOTE
from pidnet_deploy.evaluation.multiscale import multiscale_mask
from pidnet_deploy.evaluation.results import Measurements, Report
from pidnet_deploy.evaluation.saved import BaselineWriter, SavedBaseline
from pidnet_deploy.evaluation.speed import time_sides, time_stream
from pidnet_deploy.evaluation.submission import Submission
from pidnet_deploy.runtime.segmenter import Segmenter

NO_LABELS = "mIoU needs labels: pass --data with a labelled set"
_POOR_MIOU = 20
_EARLY_CHECK = 8  # images, after which labels in another class order are refused


def bench(
    engine: PathLike,
    data: PathLike | Dataset | None = None,
    *,
    split: str | None = None,
    weights: PathLike | None = None,
    against: PathLike | None = None,
    baseline: PathLike | None = None,
    save_baseline: PathLike | None = None,
    max_miou_drop: float | None = None,
    max_class_drop: ClassDrops | None = None,
    min_miou: float | None = None,
    min_agreement: float | None = None,
    max_logit_error: float | None = None,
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
    `max_class_drop` is a number, or a dict by class name whose key None stands for the others.
    `baseline_size` runs PyTorch at another size than the engine's, and `gallery` collects pictures.
    """
    budget = Budget(max_miou_drop, min_agreement, max_class_drop, min_miou, max_logit_error)
    check_seconds(seconds)
    if not 1 <= len(scales) <= 16 or not all(0.1 <= scale <= 4 for scale in scales):
        raise PidnetError("--scales takes up to 16 factors, from 0.1 to 4")
    if baseline and (weights or save_baseline):
        raise PidnetError("--baseline takes the place of --weights and --save-baseline")
    if against is not None and (weights or baseline or save_baseline):
        raise PidnetError("--against takes the place of --weights, --baseline and --save-baseline")
    if split and not data:
        raise PidnetError("--split needs --data")
    averaged = flip or list(scales) != [1]
    if averaged and (baseline or save_baseline):
        raise PidnetError("a saved baseline holds plain masks; leave --scales and --flip out")
    dataset = open_dataset(data, split) if data else None
    labelled = bool(dataset and dataset.labelled)
    budget.check_labelled(labelled, NO_LABELS)

    with ExitStack() as stack:
        ours = stack.enter_context(Segmenter(engine, progress=progress, **options))
        card, precisions = ours.card, [ours.card.precision, ours.precision]
        size = checked_size(baseline_size) if baseline_size else ours.size
        cases = Cases(dataset, card, size or (card.plan.usual[1:] if card.plan else DEFAULT_SIZE))
        budget.gate(card.precision, cases.names)  # refuses an unknown class before the work
        writing = Submission(Path(submission), card, dataset) if submission else None
        contenders = {"engine": (ours, engine)}
        theirs: Baseline | SavedBaseline
        if baseline:
            theirs = stack.enter_context(closing(SavedBaseline(Path(baseline), card, size)))
        else:
            if against is None:
                theirs = open_pytorch(ours, weights, size, progress)
            else:
                theirs = open_other(against, card, size, ours.device, threads=ours.threads)
            stack.callback(theirs.close)
            contenders["baseline"] = theirs.segmenter, theirs.model
            precisions += theirs.segmenter.card.precision, theirs.segmenter.precision
            if baseline_size and theirs.segmenter.size != size:
                raise PidnetError(f"{against} has a fixed size; leave --baseline-size out")
            size = theirs.segmenter.size
        if save_baseline:
            target = output_path(
                save_baseline, "saved baseline", card_path(ours.path), options.get("classes")
            )
            file = stack.enter_context(replacing(target))
            writer = BaselineWriter(stack.enter_context(ZipFile(file, "w")))

        comparator = Comparator(cases.names, ours.size, card.output_stride)
        who = "PyTorch" if against is None else "the baseline"
        for case in bar("Comparing", progress, cases, unit="image"):
            found, expected = predict(ours, case), theirs.predict(case)
            if averaged and isinstance(theirs, Baseline):
                found = found._replace(mask=multiscale_mask(ours, case.image, scales, flip))
                mask = multiscale_mask(theirs.segmenter, case.image, scales, flip)
                expected = expected._replace(mask=theirs.ids[mask])
            if writing:
                writing.add(case, found.mask)
            if save_baseline:
                writer.add(case.key, expected)
            if gallery:
                gallery.add(case, card, found.mask, expected.mask)
            comparator.add(
                found if size == ours.size else Prediction(found.mask), expected, case.labels
            )
            if comparator.images == _EARLY_CHECK and not card.weights.random:
                check_class_order(comparator.best_scores(), cases.names, who)

        comparison = comparator.result()
        budget.check_labelled(comparison.miou is not None, _why_no_miou(dataset))
        budget.check_classes_labelled({k: v.labelled_pixels for k, v in comparison.classes.items()})
        if budget.needs_labels or not card.weights.random:
            check_labels(comparator.best_scores(), cases.names, who)
        file_notes = check_file_output(ours, cases.timed[0])
        sides = time_sides(contenders, cases.timed, seconds, progress)
        stream_fps, busy = time_stream(ours, cases.timed, seconds / 2, sides["engine"].latency_ms)
        other = theirs.figures if isinstance(theirs, SavedBaseline) else sides["baseline"]
        other = _scored(other, comparator.baseline, comparison, "baseline_iou")
        if save_baseline:
            writer.finish(card.weights, size, other)

    side = _scored(sides["engine"], comparator.engine, comparison, "iou")
    if against is not None and not (theirs.same_weights and size == ours.size):
        gate = budget.gate("int8", cases.names, labels_decide=comparison.miou is not None)
    else:
        gate = budget.gate(_coarsest(precisions), cases.names, drawn=dataset is None)
    busy = busy or side.latency_ms.busy or other.latency_ms.busy
    comparable = not baseline or (
        other.image_size == side.image_size and other.machine.hardware() == side.machine.hardware()
    )

    notes = [BUSY_NOTE] if busy else []
    notes += file_notes
    if comparison.miou is None:
        notes.append(_why_no_miou(dataset))
    if ours.precision != card.precision and not options.get("precision"):
        notes.append(
            f"{ours.backend} has no {card.precision.upper()} arithmetic on {ours.device}, and ran"
            f" the file as {ours.precision.upper()}"
        )
    notes += [
        f"memory was not measured: {s.memory.failure}" for s in sides.values() if s.memory.failure
    ]
    notes += _poor_score(who, other, card)
    if averaged:
        how = f"scales {', '.join(f'{scale:g}' for scale in scales)}{', mirrored too' * flip}"
        notes.append(f"accuracy is averaged over {how}; latency is that of one plain call")
    if baseline:
        notes.append(f"the baseline was saved on {other.machine.hardware()}")
        if other.latency_ms.busy:
            notes.append("the busy timing is the saved baseline's; save it again")
        if comparison.logit_error is None and size == ours.size:
            notes.append(
                "the saved baseline has no logits for these images, so a class that never wins"
                " on them is not checked; save it again"
            )
    failures = gate.failures(comparison)
    return Report(
        **asdict(side),
        engine=printable(ours.path.name),
        card=card.without_folders(),
        against=None if against is None else printable(as_path(against, "--against").name),
        data=dataset.summary() if dataset else "a drawn street scene",
        data_sha256=cases.sha256(),
        images=len(cases),
        stream_fps=stream_fps,
        baseline=other,
        busy=busy,
        speed_up=other.latency_ms.p50 / side.latency_ms.p50 if comparable and not busy else None,
        baseline_size=None if size == ours.size else size,
        agreement=comparison.agreement,
        miou_drop=comparison.miou_drop,
        miou_drop_interval=comparison.miou_drop_interval,
        comparison=comparison,
        gate=gate,
        passed=not failures,
        failures=failures,
        notes=notes + gate.notes(comparison),
    )


def check_seconds(seconds: float) -> None:
    """Refuse a duration that makes no sense."""
    if not 0 <= seconds <= 3600:
        raise PidnetError(f"--seconds must be from 0 to 3600, not {seconds}")


def _why_no_miou(dataset: Dataset | None) -> str:
    if dataset and dataset.labelled:
        return "mIoU needs labels, and every pixel of these masks is void"
    return NO_LABELS


def _coarsest(precisions: Sequence[Precision]) -> Precision:
    return max(precisions, key=[*GATES].index)


def _poor_score(who: str, baseline: Measurements, card: Card) -> list[str]:
    if baseline.miou is None or baseline.miou >= _POOR_MIOU or card.weights.random:
        return []
    return [
        f"{who} itself scores only {baseline.miou:.1f} mIoU; check that the weights and their"
        " classes suit the data"
    ]


def _scored(
    side: Measurements, confusion: Confusion, comparison: Comparison, field: str
) -> Measurements:
    iou = {name: getattr(one, field) for name, one in comparison.classes.items()}
    return replace(
        side,
        miou=confusion.miou(),
        pixel_accuracy=confusion.pixel_accuracy(),
        iou=None if confusion.miou() is None else iou,
    )
