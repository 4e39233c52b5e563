"""The results of `pidnet-bench` and `pidnet-deploy`. These structs are their JSON files."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Card, Precision, Size
from pidnet_deploy.evaluation.comparison import Comparison
from pidnet_deploy.evaluation.confusion import Confusion
from pidnet_deploy.evaluation.gate import Gate
from pidnet_deploy.evaluation.machine import Machine
from pidnet_deploy.evaluation.memory import MemoryUse
from pidnet_deploy.evaluation.mistakes import Mistakes
from pidnet_deploy.evaluation.timing import Latency

SCHEMA_VERSION = 1  # rises when a field is removed or changes its meaning
ACCURACY_NOISE = 0.1  # points of mIoU or of agreement, within which engines tie
ANY_DROP = 100.0  # as a limit in points, it allows everything
TAIL_CALLS = 300  # timed calls that a verdict on p99 needs
Status = Literal["chosen", "inside", "outside", "not measured", "skipped", "baseline"]


class Measurements(Struct, kw_only=True):
    """The speed, memory and accuracy of one model: the engine, or its baseline."""

    backend: str
    device: str
    precision: Precision  # of the arithmetic really done
    threads: int
    image_size: Size  # of the timed images
    latency_ms: Latency  # an image in host memory to its mask in host memory
    fps: float  # one call after another
    phases_ms: dict[str, float]
    memory: MemoryUse
    machine: Machine
    miou: float | None = None
    pixel_accuracy: float | None = None
    iou: dict[str, float | None] | None = None

    def with_accuracy(self, confusion: Confusion, names: Sequence[str]) -> "Measurements":
        """Return a copy with the scores of a confusion matrix, which is empty without labels."""
        values = (None if math.isnan(value) else value for value in confusion.iou().tolist())
        iou = dict(zip(names, values, strict=True)) if confusion.counts.any() else None
        return replace(
            self, miou=confusion.miou(), pixel_accuracy=confusion.pixel_accuracy(), iou=iou
        )


class Report(Measurements, kw_only=True):
    """The bench's result. The inherited fields are the engine's. File names have no folders."""

    schema_version: int = SCHEMA_VERSION
    engine: str
    card: Card
    against: str | None  # the model that is the baseline, in place of the engine's weights
    data: str
    data_sha256: str
    images: int
    stream_fps: float
    network_fps: float | None = None  # with --network-alone
    baseline: Measurements
    busy: bool  # other programs used the cores during a timing
    speed_up: float | None  # None if busy, or if the baseline was timed on other hardware
    baseline_size: Size | None = None  # where the baseline ran at another size than the engine
    agreement: float
    miou_drop: float | None
    miou_drop_interval: tuple[float, float] | None
    comparison: Comparison
    mistakes: Mistakes | None = None  # with labels
    gate: Gate
    passed: bool
    failures: list[str]
    notes: list[str]

    def with_gate(self, gate: Gate) -> "Report":
        """Return the same figures with another gate's verdict."""
        outdated, failures = self.gate.notes(self.comparison), gate.failures(self.comparison)
        notes = [note for note in self.notes if note not in outdated] + gate.notes(self.comparison)
        return replace(self, gate=gate, passed=not failures, failures=failures, notes=notes)

    def with_latency(self, latency: Latency) -> "Report":
        """Return the same figures with a longer timing of the engine."""
        busy, fps = self.busy or latency.busy, 1000 / latency.p50
        speed_up = None if busy else self.speed_up and self.baseline.latency_ms.p50 / latency.p50
        return replace(self, latency_ms=latency, fps=fps, busy=busy, speed_up=speed_up)


class CandidateFigures(Struct, frozen=True):
    """A candidate's latency and accuracy on the selection images."""

    latency_ms: Latency
    agreement: float
    miou: float | None
    miou_drop: float | None
    comparison: Comparison  # with the baseline
    fidelity: Comparison | None = None  # with its own weights at its size; see `trades_accuracy`


class Candidate(Struct):
    """One way to run some weights: a file, a backend, a device, a precision and a size."""

    backend: str
    device: str
    precision: Precision
    size: Size
    mask: Literal["kernel", "graph"] = "kernel"  # what turns the logits into the mask
    file: str | None = None
    status: Status = "skipped"  # "inside" and "outside" are of the budget
    figures: CandidateFigures | None = None
    note: str = ""  # why it is outside or skipped, or the command that measures it
    weights: str = ""  # a key of the result's `weights`, or the name of the model of --against
    final_latency_ms: Latency | None = None  # on the final images, for a latency limit

    def options(self) -> dict[str, Any]:
        """Return the arguments with which `Segmenter` runs it."""
        return {"backend": self.backend, "device": self.device, "precision": self.precision}

    def timed_busy(self) -> bool:
        """Say whether other programs disturbed any of its timings."""
        return any(latency.busy for latency in self._timings())

    def worst_p99(self) -> float:
        """Return the longer of its tails, on the selection images and on the final images."""
        return max(latency.p99 for latency in self._timings())

    def _timings(self) -> list[Latency]:
        selection = self.figures.latency_ms if self.figures else None
        return [latency for latency in (selection, self.final_latency_ms) if latency]


class SkippedSize(Struct, frozen=True):
    """A smaller size that was not built, because it could not be chosen."""

    weights: str
    size: Size
    reason: str


class CompressAdvice(Struct, frozen=True):
    """How to bring an engine under a latency limit that nothing fits."""

    command: str
    candidate: Candidate  # the engine that it speeds up
    speedup: float
    notes: list[str]


class DeployResult(Struct, kw_only=True):
    """Every candidate, fastest first, and the final score of the one that was chosen."""

    schema_version: int = SCHEMA_VERSION
    passed: bool
    chosen: Candidate | None
    code: str | None  # Python that loads the chosen engine
    budget: Gate
    data: dict[str, str]  # which images were used for calibration, selection and the final score
    data_sha256: str  # of the final score's images
    card: Card  # of the weights that `final` is about
    baseline: Candidate
    candidates: list[Candidate]
    final: Report  # the bench of the chosen engine, or the one to compress, or the most accurate
    notes: list[str]
    reused: int  # the number of files and measurements that were taken from earlier runs
    weights: dict[str, Card] = {}  # all that were compared, by their names in `candidates`
    max_latency_ms: float | None = None
    fidelity: Comparison | None = None  # of the engine in `final`, with its own weights
    skipped_sizes: list[SkippedSize] = []
    compress: CompressAdvice | None = None
    busy: bool = False  # other programs used the cores during a timing
    kept_earlier: bool = False  # nothing fits, so the folder's earlier results were left in place

    def trades_accuracy(self) -> bool:
        """Say whether the run had a latency limit or several weights."""
        return self.max_latency_ms is not None or len(self.weights) > 1


class FileInfo(Struct, kw_only=True):
    """What `pidnet-info` reads from a model's file."""

    schema_version: int = 1
    file: str
    kind: str
    bytes: int
    sha256: str
    needs: str
    parameters: int | None  # None without torch
    multiply_adds: int | None  # of its convs, for one image
    counted_at: Size
    card: Card
