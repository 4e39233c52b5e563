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
from pidnet_deploy.evaluation.timing import Latency

SCHEMA_VERSION = 1  # rises when a field is removed or changes its meaning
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
    baseline: Measurements
    busy: bool  # other programs used the cores during a timing
    speed_up: float | None  # None if busy, or if the baseline was timed on other hardware
    baseline_size: Size | None = None  # where the baseline ran at another size than the engine
    agreement: float
    miou_drop: float | None
    miou_drop_interval: tuple[float, float] | None
    comparison: Comparison
    gate: Gate
    passed: bool
    failures: list[str]
    notes: list[str]

    def with_gate(self, gate: Gate) -> "Report":
        """Return the same figures with another gate's verdict."""
        outdated, failures = self.gate.notes(self.comparison), gate.failures(self.comparison)
        notes = [note for note in self.notes if note not in outdated] + gate.notes(self.comparison)
        return replace(self, gate=gate, passed=not failures, failures=failures, notes=notes)


class CandidateFigures(Struct, frozen=True):
    """A candidate's latency and accuracy on the selection images."""

    latency_ms: Latency
    agreement: float
    miou: float | None
    miou_drop: float | None
    comparison: Comparison


class Candidate(Struct):
    """One way to run the weights: a file, a backend, a device, a precision and a size."""

    backend: str
    device: str
    precision: Precision
    size: Size
    mask: Literal["kernel", "graph"] = "kernel"  # what turns the logits into the mask
    file: str | None = None
    status: Status = "skipped"  # "inside" and "outside" are of the budget
    figures: CandidateFigures | None = None
    note: str = ""  # why it is outside or skipped, or the command that measures it

    def options(self) -> dict[str, Any]:
        """Return the arguments with which `Segmenter` runs it."""
        return {"backend": self.backend, "device": self.device, "precision": self.precision}


class DeployResult(Struct, kw_only=True):
    """Every candidate, fastest first, and the final score of the one that was chosen."""

    schema_version: int = SCHEMA_VERSION
    passed: bool
    chosen: Candidate | None
    code: str | None  # Python that loads the chosen engine
    budget: Gate
    data: dict[str, str]  # which images were used for calibration, selection and the final score
    data_sha256: str  # of the final score's images
    card: Card  # of the weights
    baseline: Candidate
    candidates: list[Candidate]
    final: Report  # the bench of the chosen engine; if none fits, of the most accurate
    notes: list[str]
    reused: int  # the number of files and measurements that were taken from earlier runs
