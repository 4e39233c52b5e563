"""What a compression run was asked for."""

from dataclasses import dataclass
from numbers import Real
from typing import get_args

from pidnet_deploy.artifacts.card import Precision, Size
from pidnet_deploy.core.errors import PidnetError, check_choice
from pidnet_deploy.core.files import PathLike
from pidnet_deploy.core.limits import check_threads
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.evaluation.budget import Budget
from pidnet_deploy.runtime.select import BACKENDS

DEFAULT_MINUTES = 30.0
DEFAULT_MIOU_DROP = 1.5
DEFAULT_AGREEMENT = 0.95  # without labels
MAX_SPEEDUP = 100
_MAX_MINUTES = 60 * 24 * 30


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `compress`."""

    weights: PathLike
    data: PathLike
    variant: str | None
    stated: DataOptions
    speedup: float | None
    budget: Budget
    against: PathLike | None
    minutes: float | None
    start_from: PathLike | None
    size: Size | None
    backend: str | None
    precision: Precision | None
    device: str | int | None
    threads: int | None
    seed: int

    def __post_init__(self) -> None:
        if self.speedup is not None and not _above(self.speedup, 1, MAX_SPEEDUP):
            raise PidnetError(
                f"--speedup is a ratio above 1 and up to {MAX_SPEEDUP}, such as 2 for half the"
                f" latency, not {self.speedup}"
            )
        if self.minutes is not None and not _above(self.minutes, 0, _MAX_MINUTES):
            raise PidnetError(
                f"--minutes must be above 0 and at most {_MAX_MINUTES:,}, not {self.minutes}"
            )
        if type(self.seed) is not int or not 0 <= self.seed < 2**32:
            raise PidnetError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}")
        check_choice("backend", self.backend or BACKENDS[0], BACKENDS)
        check_choice("precision", self.precision or "fp32", get_args(Precision))
        check_threads(self.threads)


def _above(value: object, low: float, most: float) -> bool:
    return isinstance(value, Real) and low < float(value) <= most
