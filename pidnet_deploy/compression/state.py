"""A run's folder, and the state from which `--resume` continues."""

import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec import Struct, field

from pidnet_deploy.evaluation.compression_results import Trial
from pidnet_deploy.report.result_files import check_replaceable
from pidnet_deploy.training.folder import RunFolder, SavedState

_SCRATCH = ".pidnet-trials-"


class Stage(Struct):
    """Pruning to one speed-up, and the recovery after it. Times are seconds into the run."""

    speedup: float
    start: float
    end: float
    start_cost: int
    target_cost: float
    origins: dict[str, str]  # the path that each conv has in the original network
    backed_off: bool = False  # after pruning too far
    recovery_start: float | None = None  # None while it prunes
    step: int = 0  # of the recovery


class CompressState(SavedState):
    """How far a run has come. The tensors beside it are the trainer's and the best network's."""

    inputs: dict[str, Any]  # all that a resumed run may not change
    minutes: float = 0.0  # the bound that `stages_left` was planned for
    stages_left: int = 0
    stage: Stage | None = None
    seconds: float = 0.0
    trial_seconds: float = 0.0  # the longest that a trial took
    rounds: int = 0  # of training, each with its own seed
    images_seen: int = 0
    trials: list[Trial] = field(default_factory=list)
    best: int = 0  # the trial whose network is kept
    best_origins: dict[str, str] = field(default_factory=dict)


class CompressFolder(RunFolder):
    """The files of one run. Only rank 0 touches them."""

    restart_option = "--start-from"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.report, self.results = path / "report.html", path / "results.json"

    def scratch(self, stack: ExitStack) -> Path:
        """Return a folder for files that last until the stack closes. Call it with the lock."""
        for leftover in self.path.glob(f"{_SCRATCH}*"):  # of a run that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        return Path(stack.enter_context(TemporaryDirectory(prefix=_SCRATCH, dir=self.path)))

    def check_reports(self) -> None:
        for file in (self.report, self.results):
            check_replaceable(file, "pidnet-compress", "choose another folder with -o")


class Clock:
    """Counts a run's seconds, over every time that it was started."""

    def __init__(self, started: float, earlier_seconds: float) -> None:
        self._zero = started - earlier_seconds

    def __call__(self) -> float:
        return time.monotonic() - self._zero
