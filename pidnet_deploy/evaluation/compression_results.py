"""The result of `pidnet-compress`. These structs are its JSON file."""

from msgspec import Struct

from pidnet_deploy.artifacts.card import Card, Precision, Size
from pidnet_deploy.evaluation.comparison import Comparison
from pidnet_deploy.evaluation.gate import Gate
from pidnet_deploy.evaluation.machine import Machine
from pidnet_deploy.evaluation.timing import Latency

SCHEMA_VERSION = 1  # rises when a field is removed or changes its meaning


class Footprint(Struct, frozen=True):
    """How large a network is."""

    multiply_adds: int  # of its convs, for one image
    parameters: int
    widths: dict[str, int]  # each conv's filters, by its path in the original network


class Trial(Struct, frozen=True, kw_only=True):
    """One pruned network, timed beside the original and scored on the held-out images."""

    footprint: Footprint
    recovered: bool  # False straight after pruning
    minutes: float  # into the run
    backend: str
    device: str
    precision: Precision
    threads: int
    latency_ms: Latency
    original_ms: Latency
    comparison: Comparison

    @property
    def speedup(self) -> float:
        """Return the ratio of the median latencies."""
        return self.original_ms.p50 / self.latency_ms.p50


class CompressResult(Struct, kw_only=True):
    """A finished run. It can be passed wherever a path to weights can."""

    schema_version: int = SCHEMA_VERSION
    passed: bool
    failures: list[str]
    notes: list[str]
    file: str  # best.safetensors
    card: Card  # of that file
    speedup: float  # that it reached
    wanted_speedup: float | None
    best: Trial
    trials: list[Trial]
    original: Footprint
    weights: str  # the original's
    against: str | None  # the baseline for accuracy, if that is not the original
    budget: Gate
    size: Size
    data: dict[str, str]  # which images were trained on, and which were held out
    minutes: float
    images_seen: int  # in training, with repeats
    machine: Machine

    def __fspath__(self) -> str:
        return self.file
