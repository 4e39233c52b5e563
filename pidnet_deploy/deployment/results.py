"""What `pidnet-deploy` finds. These structures are its results.json."""

from typing import Any, Literal

from msgspec import Struct

from pidnet_deploy.artifacts.card import Card, Precision, Size, format_size
from pidnet_deploy.evaluation.comparison import Comparison
from pidnet_deploy.evaluation.gate import Gate
from pidnet_deploy.evaluation.results import SCHEMA_VERSION, Report
from pidnet_deploy.evaluation.timing import Latency


class Figures(Struct, frozen=True):
    """How an engine did on the images of the choice."""

    latency_ms: Latency
    agreement: float
    miou: float | None
    miou_drop: float | None
    comparison: Comparison

    @classmethod
    def of(cls, latency: Latency, found: Comparison) -> "Figures":
        """Join a timing and a comparison."""
        return cls(latency, found.agreement, found.miou, found.miou_drop, found)


class Candidate(Struct, kw_only=True):
    """One way to run the weights."""

    backend: str
    device: str
    precision: Precision
    size: Size
    mask: Literal["kernel", "graph"] = "kernel"  # what turns the logits into the mask
    file: str | None = None
    status: Literal["chosen", "inside", "outside", "not measured", "skipped", "baseline"] = (
        "skipped"
    )
    figures: Figures | None = None
    note: str = ""  # why it is outside or skipped, or the command that measures it

    def describe(self) -> str:
        """Return one line for people."""
        mask = f", mask in {'the graph' if self.mask == 'graph' else 'our kernel'}"
        text = (
            f"{self.backend} on {self.device}, {self.precision.upper()}, {format_size(self.size)}"
        )
        return text + mask * (self.backend == "tensorrt" and self.file is not None)

    def options(self) -> dict[str, Any]:
        """Return the arguments with which `Segmenter` runs it."""
        return {"backend": self.backend, "device": self.device, "precision": self.precision}


class Outcome(Struct, kw_only=True):
    """Every candidate, fastest first, and the final score of the one that was chosen."""

    schema_version: int = SCHEMA_VERSION
    passed: bool
    chosen: Candidate | None
    code: str | None  # that loads it
    budget: Gate
    data: dict[str, str]  # the images of each role
    data_sha256: str  # of the final score's
    card: Card  # of the weights
    baseline: Candidate
    candidates: list[Candidate]
    final: Report  # with nothing inside the budget, that of the nearest
    notes: list[str]
    reused: int  # files and measurements
