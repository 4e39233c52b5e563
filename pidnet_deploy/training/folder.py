"""A run's folder. Every file in it is replaced whole, and `resume.safetensors` is written last."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct
from PIL import Image
from torch import Tensor

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import read_bytes, write_bytes
from pidnet_deploy.imaging.images import Pixels, encode_image
from pidnet_deploy.models.containers import RUN_KEY, pack, unpack
from pidnet_deploy.report.training_curves import Epoch, training_curves
from pidnet_deploy.training.recipe import Recipe

FORMAT_VERSION = 1
_REPORTS = ("history.csv", "curves.svg", "samples.png")
_PICTURE_WIDTH = 1500


class SavedState(Struct, kw_only=True):
    """What resume.safetensors holds beside its tensors."""

    format_version: int = FORMAT_VERSION


State = TypeVar("State", bound=SavedState)


class RunState(SavedState):
    """How far a run has come, and what it was started with."""

    recipe: Recipe
    data: str  # a fingerprint of the training images and the classes
    contents: str | None = None  # and one of all that is read; releases before 0.5 kept none
    step: int = 0
    losses: list[float] = []  # since the last epoch ended
    history: list[Epoch] = []

    @property
    def best(self) -> float | None:
        """Return the highest validation score so far."""
        return max((epoch.score for epoch in self.history if epoch.score is not None), default=None)


class RunFolder:
    """The files of one run. Only rank 0 touches them."""

    restart_option = "--weights"  # which starts a new run from this one's best network

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.last, self.state = (
            path / f"{n}.safetensors" for n in ("best", "last", "resume")
        )

    def check(self, resume: bool) -> None:
        """Refuse to overwrite a run by accident."""
        if not resume and any(file.exists() for file in (self.best, self.last, self.state)):
            advice = "choose another -o"
            if self.state.exists():
                advice = f"continue it with --resume and the command that started it, or {advice}"
            raise PidnetError(f"{self.path} already holds a run; {advice}")
        self.check_reports()
        if resume and self.best.exists() and not self.state.exists():
            raise PidnetError(
                f"{self.state} is missing; start a new run with {self.restart_option} {self.best}"
            )

    def check_reports(self) -> None:
        """Refuse to overwrite a user's file that has the name of one of the reports."""
        if not self.state.exists() and not self._has_our_history():
            for file in filter(Path.exists, (self.path / name for name in _REPORTS)):
                raise PidnetError(f"training would overwrite your own {file}; choose another -o")

    def _has_our_history(self) -> bool:
        with suppress(PidnetError):
            return read_bytes(self.path / "history.csv").startswith(b"epoch,loss,")
        return False

    def lock(self, stack: ExitStack, resume: bool) -> None:
        """Lock the folder until the stack closes, or the process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(self.path / ".lock", timeout=0))
        except Timeout as error:
            raise PidnetError(f"another run is using {self.path}") from error
        except OSError as error:
            raise PidnetError(f"cannot write to {self.path}: {error.strerror}") from error
        self.check(resume)
        for leftover in self.path.glob(".*.partial"):
            leftover.unlink()

    def read_state(self, kind: type[State]) -> tuple[State, dict[str, Tensor]] | None:
        """Return what was saved, if anything was."""
        if not self.state.exists():
            return None
        contents = unpack(read_bytes(self.state), self.state)
        try:
            state = msgspec.json.decode(contents.metadata.get(RUN_KEY, ""), type=kind)
        except msgspec.DecodeError as error:
            raise PidnetError(
                f"{self.state} is not the state of this kind of run ({error}); use another -o"
            ) from error
        if state.format_version != FORMAT_VERSION:
            raise PidnetError(f"{self.state} is from a later release; upgrade pidnet-deploy")
        return state, contents.tensors

    def write_state(self, state: SavedState, tensors: Mapping[str, Tensor]) -> None:
        """Save the point from which --resume continues."""
        write_bytes(self.state, pack(tensors, {RUN_KEY: msgspec.json.encode(state).decode()}))

    def write_reports(
        self, history: Sequence[Epoch], metric: str, pictures: Sequence[Pixels]
    ) -> None:
        """Write the history, its charts and the sample predictions."""
        rows = [
            f"{e.number},{e.loss:.6g},{'' if e.score is None else round(e.score, 4)}\n"
            for e in history
        ]
        write_bytes(self.path / "history.csv", f"epoch,loss,{metric}\n{''.join(rows)}".encode())
        write_bytes(self.path / "curves.svg", training_curves(history, metric).encode())
        if pictures:
            heights = [max(len(row) * _PICTURE_WIDTH // row.shape[1], 1) for row in pictures]
            sheet = Image.new("RGB", (_PICTURE_WIDTH, sum(heights)))
            for index, (row, height) in enumerate(zip(pictures, heights, strict=True)):
                sheet.paste(
                    Image.fromarray(row).resize((sheet.width, height)), (0, sum(heights[:index]))
                )
            write_bytes(self.path / "samples.png", encode_image(sheet, "PNG", compress_level=1))
