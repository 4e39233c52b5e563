"""Making every file that this machine can, and listing the ways to run each."""

import logging
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Card, Precision, Size, format_size
from pidnet_deploy.artifacts.plan import card_path
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.files import PathLike, printable
from pidnet_deploy.data.layouts import Dataset
from pidnet_deploy.deployment.result_cache import ResultCache
from pidnet_deploy.deployment.results import Candidate
from pidnet_deploy.deployment.splits import fingerprint
from pidnet_deploy.export import export_onnx
from pidnet_deploy.export.engines import build_engine
from pidnet_deploy.runtime.gpu import trt
from pidnet_deploy.runtime.select import offers

_log = logging.getLogger(__name__)
_NO_IMAGES = "INT8 is calibrated on real images; pass --data or --calib"
_MASKS: tuple[Literal["kernel", "graph"], ...] = ("kernel", "graph")


class CandidateBuilder:
    """Writes ONNX files and plans to one folder."""

    def __init__(
        self,
        weights: PathLike,
        card: Card,
        calibration: Dataset | None,
        folder: Path,
        ledger: ResultCache,
        export_options: dict[str, Any],
    ) -> None:
        self._card, self._calibration = card, calibration
        self._folder, self._ledger = folder, ledger
        self._export: Callable[..., object] = partial(export_onnx, weights, **export_options)
        self._progress = export_options["progress"]
        self._images = fingerprint(calibration)
        self.hashes: dict[str, str] = {}  # of each candidate's file

    def candidates(self, size: Size, devices: list[str], plans: bool) -> Iterator[Candidate]:
        """Yield the candidates of one size. Those with a file and no note can be run."""
        fp32, int8 = (self._path(size, f"{precision}.onnx") for precision in ("fp32", "int8"))
        self._make([fp32], self._card, lambda: self._export(fp32, size=size))
        problem = _NO_IMAGES
        if self._calibration:
            export = partial(
                self._export, int8, size=size, precision="int8", calib=self._calibration
            )
            problem = self._attempt([int8], (self._card, self._images), export)
        for device in devices:
            for backend, precision, lacking in offers(device != "cpu"):
                found = Candidate(backend=backend, device=device, precision=precision, size=size)
                if note := lacking or (problem if precision == "int8" else ""):
                    yield replace(found, note=note)
                else:
                    yield replace(found, file=str(int8 if precision == "int8" else fp32))
        if plans:
            gpu = next((device for device in devices if device != "cpu"), None)
            yield from self._plans(size, gpu, {"fp32": fp32, "int8": int8}, problem)

    def _plans(
        self, size: Size, gpu: str | None, sources: dict[str, Path], no_int8: str
    ) -> Iterator[Candidate]:
        precisions: tuple[Literal["fp32", "fp16", "int8"], ...] = ("fp32", "fp16", "int8")
        for precision in precisions:
            found = Candidate(
                backend="tensorrt", device=gpu or "cuda", precision=precision, size=size
            )
            source = sources.get(precision, sources["fp32"])
            if problem := _why_no_plan(precision, gpu) or (no_int8 if precision == "int8" else ""):
                yield replace(found, note=problem)
                continue
            for mask in _MASKS:
                plan = self._path(size, f"{precision}{'_logits' * (mask == 'kernel')}.plan")
                build = partial(
                    build_engine,
                    source,
                    plan,
                    precision=precision,
                    output="mask" if mask == "graph" else "logits",
                    device=gpu,
                    progress=self._progress,
                )
                if problem := self._attempt(
                    [plan, card_path(plan)], self.hashes[str(source)], build
                ):
                    yield replace(found, note=problem)
                    break
                note = "" if gpu else f"pidnet-bench --engine {shlex.quote(str(plan))}"
                yield replace(found, mask=mask, file=str(plan), note=note, status="not measured")

    def _path(self, size: Size, ending: str) -> Path:
        return self._folder / f"{self._card.file_stem}_{format_size(size)}_{ending}"

    def _make(self, paths: list[Path], key: object, make: Callable[[], object]) -> None:
        def announced() -> None:
            _log.info("Making %s", paths[0])
            make()

        self.hashes[str(paths[0])] = self._ledger.files(paths, key, announced)

    def _attempt(self, paths: list[Path], key: object, make: Callable[[], object]) -> str:
        """Make files that the run can do without. Return what prevented that, if anything did."""
        try:
            self._make(paths, key, make)
        except PidnetError as error:
            if getattr(error.__cause__, "errno", None):  # a full disk or an unreadable image
                raise
            return printable(f"{'it failed its check: ' * isinstance(error, CheckError)}{error}")
        return ""


def _why_no_plan(precision: Precision, gpu: str | None) -> str:
    try:
        names = trt.installed()
    except PidnetError as error:
        return str(error)
    if precision == "int8" and not (gpu and "tensorrt" in names):
        return "an INT8 plan is built on the target GPU, with the [tensorrt] extra"
    return ""
