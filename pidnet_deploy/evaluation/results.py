"""What the bench finds. These structures are its JSON."""

from msgspec import Struct
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Card, Precision, Size, format_size
from pidnet_deploy.evaluation.comparison import Comparison
from pidnet_deploy.evaluation.footprint import Footprint
from pidnet_deploy.evaluation.gate import Gate
from pidnet_deploy.evaluation.machine import Machine
from pidnet_deploy.evaluation.timing import Latency

SCHEMA_VERSION = 1  # rises when a field is removed or changes its meaning


class Measurements(Struct, kw_only=True):
    """The figures of one contender: the engine, or its baseline."""

    backend: str
    device: str
    precision: Precision  # of the arithmetic really done
    threads: int
    image_size: Size  # of the timed images
    latency_ms: Latency  # an image in host memory to its mask in host memory
    fps: float  # one call after another
    phases_ms: dict[str, float]
    memory: Footprint
    machine: Machine
    miou: float | None = None
    pixel_accuracy: float | None = None
    iou: dict[str, float | None] | None = None


class Report(Measurements, kw_only=True):
    """The engine's figures, beside the baseline's. Files are named without their folders."""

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

    @property
    def baseline_name(self) -> str:
        """Name the baseline in a word."""
        return self.against or "PyTorch"

    def peer(self) -> str:
        """Name what the engine is timed against."""
        other = self.baseline
        size = f" at {format_size(self.baseline_size)}" if self.baseline_size else ""
        if self.against:
            how = f"{other.precision.upper()} on {other.device} ({other.backend})"
            return f"{self.against}, {how}{size}"
        return f"PyTorch FP32 on {other.device}{size}"

    def judged_by(self, gate: Gate) -> "Report":
        """Return the same figures with another gate's verdict."""
        outdated, failures = self.gate.notes(self.comparison), gate.failures(self.comparison)
        notes = [note for note in self.notes if note not in outdated] + gate.notes(self.comparison)
        return replace(self, gate=gate, passed=not failures, failures=failures, notes=notes)
