"""`pidnet-bench`: open an engine and its baseline, compare them, time them and apply the gate."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from msgspec.structs import asdict

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, Size
from pidnet_deploy.artifacts.plan import card_path
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, as_path, atomic_writer, output_path, printable
from pidnet_deploy.core.limits import checked_size
from pidnet_deploy.data.dataset import Dataset
from pidnet_deploy.data.options import DataOptions, FormatName, Orientation, VoidList
from pidnet_deploy.data.reader import open_dataset
from pidnet_deploy.evaluation import predictors
from pidnet_deploy.evaluation.budget import NO_LABELS, Budget, ClassDrops
from pidnet_deploy.evaluation.comparison import Observer, Predictor, compare
from pidnet_deploy.evaluation.examples import DRAWN_SCENE, EvalSet
from pidnet_deploy.evaluation.gate import GATES, Gate
from pidnet_deploy.evaluation.label_check import check_labels
from pidnet_deploy.evaluation.mistakes import BoundaryCounts
from pidnet_deploy.evaluation.onnx_check import check_onnx_output
from pidnet_deploy.evaluation.performance import measure_performance, network_fps, time_stream
from pidnet_deploy.evaluation.predictors import MultiScale
from pidnet_deploy.evaluation.results import Measurements, Report
from pidnet_deploy.evaluation.runners import Baseline, Runner
from pidnet_deploy.evaluation.saved_baseline import BaselineWriter, SavedBaseline
from pidnet_deploy.evaluation.submission import Submission
from pidnet_deploy.evaluation.timing import check_seconds
from pidnet_deploy.runtime.segmenter import Segmenter

AnyBaseline = Baseline | SavedBaseline
BUSY_NOTE = (
    "the machine was busy: other programs used its cores during the timing, so no speed-up is"
    " given; measure again when it is idle"
)
_ALL_VOID = "mIoU needs labels, and every pixel of these masks is void"
_POOR_MIOU = 20


def bench(
    engine: PathLike,
    data: PathLike | Dataset | None = None,
    *,
    split: str | None = None,
    void: VoidList = (),
    mask_orientation: Orientation | None = None,
    data_format: FormatName | None = None,
    bits: int | None = None,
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
    network_alone: bool = False,
    baseline_size: Size | None = None,
    gallery: Observer | None = None,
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
    if (flip or list(scales) != [1]) and (baseline or save_baseline):
        raise PidnetError("a saved baseline holds plain masks; leave --scales and --flip out")
    if split and not data:
        raise PidnetError("--split needs --data")
    stated = DataOptions(options.get("classes"), void, mask_orientation, data_format, bits)
    dataset = open_dataset(data, split, options=stated) if data else None
    budget.require_labels(bool(dataset and dataset.labelled))

    with Segmenter(engine, progress=progress, **options) as segmenter, ExitStack() as stack:
        run = _Bench(Runner(segmenter, engine), dataset, budget, against, baseline_size, progress)
        observers = [gallery] if gallery else []
        if submission:
            observers.append(Submission(Path(submission), segmenter.card, dataset))
        stack.callback(run.open_baseline(weights, baseline).close)
        if save_baseline:
            inputs = card_path(segmenter.path), options.get("classes")
            path = output_path(save_baseline, "saved baseline", *inputs)
            archive = stack.enter_context(ZipFile(stack.enter_context(atomic_writer(path)), "w"))
            observers.append(writer := BaselineWriter(archive))
        run.compare(scales, flip, observers)
        run.time(seconds, network_alone)
        report = run.report(precision_requested=bool(options.get("precision")))
        if save_baseline:
            writer.finish(segmenter.card.weights, run.baseline.size, report.baseline)
    return report


@dataclass
class _Bench:
    """The steps of one bench, in the order in which they must be called."""

    engine: Runner
    dataset: Dataset | None
    budget: Budget
    against: PathLike | None
    baseline_size: Size | None
    progress: bool

    def __post_init__(self) -> None:
        self._segmenter, self._card = self.engine.segmenter, self.engine.segmenter.card
        self._size = checked_size(self.baseline_size) if self.baseline_size else self.engine.size
        usual_size = self._card.plan.usual[1:] if self._card.plan else DEFAULT_SIZE
        self._examples = EvalSet(self.dataset, self._card, self._size or usual_size)
        self.budget.gate("fp32", self._examples.names)  # refuses an unknown class before the work
        self._baseline_name = self._card.origin if self.against is None else "the baseline"
        self._runners = [self.engine]  # and the baseline, unless that is a saved one
        self._notes: list[str] = []

    def open_baseline(self, weights: PathLike | None, saved: PathLike | None) -> AnyBaseline:
        """Open the saved baseline, the model of `--against`, or else PyTorch."""
        engine, card, size, model = self._segmenter, self._card, self._size, self.against
        if saved:
            self.baseline: AnyBaseline = SavedBaseline(Path(saved), card, size)
            return self.baseline
        if model is None:
            model = predictors.find_checkpoint(engine, weights, self.progress)
        self.baseline = predictors.open_baseline(
            model,
            card,
            size,
            engine.device,
            own_weights=self.against is None,
            threads=engine.threads,
        )
        if self.baseline_size and self.baseline.size != size:
            self.baseline.close()
            raise PidnetError(f"{model} has a fixed size; leave --baseline-size out")
        self._runners.append(self.baseline)
        return self.baseline

    def compare(self, scales: Sequence[float], flip: bool, observers: Sequence[Observer]) -> None:
        """Compare both models on every image, and refuse labels that cannot judge them."""
        ours: Predictor = self.engine
        theirs: Predictor = self.baseline
        if flip or list(scales) != [1]:
            ours, theirs = (MultiScale(runner, scales, flip) for runner in self._runners)
            factors = ", ".join(f"{scale:g}" for scale in scales)
            self._notes.append(
                f"accuracy is averaged over scales {factors}{', mirrored too' if flip else ''};"
                " latency is that of one plain call"
            )
        budget, examples, trained = self.budget, self._examples, not self._card.weights.random
        check_order = self._baseline_name if trained else None
        self._boundaries = BoundaryCounts(len(examples.names))
        observers = [*observers, self._boundaries]
        self._comparator = compare(examples, ours, theirs, observers, check_order, self.progress)
        self._comparison = result = self._comparator.result()
        budget.require_labels(result.miou is not None, _ALL_VOID)
        budget.require_classes({name: c.labelled_pixels for name, c in result.classes.items()})
        if budget.needs_labels or trained:
            check_labels(self._comparator.best_confusion(), examples.names, self._baseline_name)
        self._notes += check_onnx_output(self._segmenter, examples.timing_images[0])

    def time(self, seconds: float, network_alone: bool) -> None:
        """Measure speed and memory. A saved baseline brings its own figures."""
        images = self._examples.timing_images
        self._measured = measure_performance(self._runners, images, seconds, self.progress)
        failures = filter(None, (each.memory.failure for each in self._measured))
        self._notes += [f"memory was not measured: {failure}" for failure in failures]
        if isinstance(self.baseline, SavedBaseline):
            self._measured.append(self.baseline.figures)
        latency = self._measured[0].latency_ms
        self._stream_fps, busy = time_stream(self._segmenter, images, seconds / 2, latency)
        self._network_fps = None
        if network_alone:
            self._network_fps, disturbed = network_fps(self._segmenter, images[0], seconds)
            busy |= disturbed
        self._busy = busy or any(each.latency_ms.busy for each in self._measured)

    def report(self, *, precision_requested: bool) -> Report:
        """Apply the gate, and return the verdict with every figure."""
        examples, comparison, gate = self._examples, self._comparison, self._gate()
        ours = self._measured[0].with_accuracy(self._comparator.engine, examples.names)
        theirs = self._measured[1].with_accuracy(self._comparator.baseline, examples.names)
        same_setup = len({(m.image_size, m.machine.hardware()) for m in self._measured}) == 1
        comparable = not self._busy and (same_setup or isinstance(self.baseline, Baseline))
        against = None if self.against is None else as_path(self.against, "--against")
        failures = gate.failures(comparison)
        return Report(
            **asdict(ours),
            engine=printable(self._segmenter.path.name),
            card=self._card.without_folders(),
            against=printable(against.name) if against else None,
            data=self.dataset.describe(full_path=False) if self.dataset else DRAWN_SCENE,
            data_sha256=examples.sha256(),
            images=len(examples),
            stream_fps=self._stream_fps,
            network_fps=self._network_fps,
            baseline=theirs,
            busy=self._busy,
            speed_up=theirs.latency_ms.p50 / ours.latency_ms.p50 if comparable else None,
            baseline_size=None if self.baseline.size == self.engine.size else self.baseline.size,
            agreement=comparison.agreement,
            miou_drop=comparison.miou_drop,
            miou_drop_interval=comparison.miou_drop_interval,
            comparison=comparison,
            mistakes=self._boundaries.mistakes(self._comparator.engine, examples.names),
            gate=gate,
            passed=not failures,
            failures=failures,
            notes=[*self._caveats(theirs, precision_requested), *gate.notes(comparison)],
        )

    def _gate(self) -> Gate:
        """Return the gate of the lowest precision in use, or INT8's against a different model."""
        names, baseline = self._examples.names, self.baseline
        same_model = baseline.same_weights and baseline.size == self.engine.size
        if self.against is not None and not same_model:
            return self.budget.gate("int8", names, labels_decide=self._comparison.miou is not None)
        segmenters = [runner.segmenter for runner in self._runners]
        used = [s.precision for s in segmenters] + [s.card.precision for s in segmenters]
        lowest = max(used, key=[*GATES].index)
        return self.budget.gate(lowest, names, drawn=self.dataset is None)

    def _caveats(self, baseline: Measurements, precision_requested: bool) -> Iterator[str]:
        """Yield the notes that are stored with the figures."""
        engine, card = self._segmenter, self._card
        if self._busy:
            yield BUSY_NOTE
        if self._comparison.miou is None:
            yield _ALL_VOID if self._examples.reader else NO_LABELS
        if engine.precision != card.precision and not precision_requested:
            yield (
                f"{engine.backend} has no {card.precision.upper()} arithmetic on {engine.device},"
                f" and ran the file as {engine.precision.upper()}"
            )
        if baseline.miou is not None and baseline.miou < _POOR_MIOU and not card.weights.random:
            yield (
                f"{self._baseline_name} itself scores only {baseline.miou:.1f} mIoU; check that the"
                " weights and their classes suit the data"
            )
        yield from self._examples.reader.notes if self._examples.reader else ()
        yield from self._notes
        if isinstance(self.baseline, SavedBaseline):
            yield f"the baseline was saved on {baseline.machine.hardware()}"
            if baseline.latency_ms.busy:
                yield "the machine was busy when the baseline was saved; save it again"
            if self._comparison.logit_error is None and self.baseline.size == engine.size:
                yield (
                    "the saved baseline has no logits for these images, so a class that is never"
                    " predicted on them is not checked; save it again"
                )
