"""What the bench finds. These structures are its JSON."""

from msgspec import Struct

from pidnet_deploy.card import Card, Precision, Size, format_size
from pidnet_deploy.evaluation.footprint import Footprint
from pidnet_deploy.evaluation.machine import Machine
from pidnet_deploy.evaluation.timing import Latency
from pidnet_deploy.metrics import Gate


class Side(Struct, kw_only=True):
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


class Report(Side, kw_only=True):
    """The engine's figures, beside the baseline's."""

    engine: str
    card: Card
    data: str
    images: int
    stream_fps: float
    baseline: Side
    speed_up: float | None  # None where the baseline was timed on other hardware
    baseline_size: Size | None = None  # where PyTorch ran at another size than the engine
    agreement: float
    miou_drop: float | None
    gate: Gate
    passed: bool
    failures: list[str]
    notes: list[str]

    def peer(self) -> str:
        """Name what the engine is compared with."""
        size = f" at {format_size(self.baseline_size)}" if self.baseline_size else ""
        return f"PyTorch FP32 on {self.baseline.device}{size}"
