"""Building every engine file that this machine can, and listing the ways to run each."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Output, Precision, Size, format_size
from pidnet_deploy.artifacts.plan import card_path
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.files import printable
from pidnet_deploy.data.dataset import Dataset
from pidnet_deploy.deployment.result_cache import ResultCache
from pidnet_deploy.deployment.splits import fingerprint
from pidnet_deploy.deployment.weights import Model
from pidnet_deploy.evaluation.results import Candidate
from pidnet_deploy.export.engines import build_engine
from pidnet_deploy.runtime.gpu import trt
from pidnet_deploy.runtime.select import offers

_NO_IMAGES = "INT8 is calibrated on real images; pass --data or --calib"
_PLAN_PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "int8")
# What computes the mask, the plan's output, and the ending of its file's name.
_PLAN_FORMS: tuple[tuple[Literal["kernel", "graph"], Output, str], ...] = (
    ("kernel", "logits", "_logits.plan"),
    ("graph", "mask", ".plan"),
)


@dataclass
class CandidateBuilder:
    """Writes ONNX files and plans to one folder. `export` is `export_onnx`, given the weights."""

    export: Callable[..., object]
    model: Model
    calibration: Dataset | None
    folder: Path
    cache: ResultCache
    progress: bool

    def candidates(self, size: Size, devices: list[str], plans: bool) -> Iterator[Candidate]:
        """Yield the candidates of one size. Those with a file and no note can be run."""
        card, new = self.model.card, partial(Candidate, size=size, weights=self.model.name)
        fp32, int8 = (self._path(size, f"{precision}.onnx") for precision in ("fp32", "int8"))
        fp32 = self.cache.build([fp32], card, partial(self.export, size=size))
        why_no_int8 = _NO_IMAGES
        if self.calibration:
            export = partial(self.export, size=size, precision="int8", calib=self.calibration)
            key = card, fingerprint(self.calibration)
            int8, why_no_int8 = self._try_build([int8], key, export)
        for device in devices:
            for backend, precision, missing in offers(device != "cpu"):
                source, problem = (int8, why_no_int8) if precision == "int8" else (fp32, "")
                file = None if missing or problem else str(source)
                yield new(backend, device, precision, file=file, note=missing or problem)
        gpu = next((device for device in devices if device != "cpu"), None)
        for precision in _PLAN_PRECISIONS if plans else ():
            source, problem = (int8, why_no_int8) if precision == "int8" else (fp32, "")
            candidate = new("tensorrt", gpu or "cuda", precision)
            if problem := _why_no_plan(precision, gpu) or problem:
                yield replace(candidate, note=problem)
            else:
                yield from self._plans(candidate, source, gpu)

    def _plans(self, base: Candidate, source: Path, gpu: str | None) -> Iterator[Candidate]:
        """Build one precision's plans. With no GPU, the note is the command that measures each."""
        options: dict[str, Any] = {"precision": base.precision, "progress": self.progress}
        for mask, output, ending in _PLAN_FORMS:
            plan = self._path(base.size, f"{base.precision}{ending}")
            files, key = [plan, card_path(plan)], self.cache.hashes[str(source)]
            build = partial(build_engine, source, output=output, device=gpu, **options)
            plan, problem = self._try_build(files, key, build)
            if problem:
                yield replace(base, note=problem)
                return
            note = "" if gpu else bench_command(str(plan))
            yield replace(base, mask=mask, file=str(plan), note=note, status="not measured")

    def _path(self, size: Size, ending: str) -> Path:
        return self.folder / f"{self.model.file_stem}_{format_size(size)}_{ending}"

    def _try_build(
        self, paths: list[Path], key: object, build: Callable[[Path], object]
    ) -> tuple[Path, str]:
        """Build files that are optional. Return where the first is, and any reason for failure."""
        try:
            return self.cache.build(paths, key, build), ""
        except PidnetError as error:
            if getattr(error.__cause__, "errno", None):  # a full disk or an unreadable image
                raise
            prefix = "it failed its check: " if isinstance(error, CheckError) else ""
            return paths[0], printable(f"{prefix}{error}")


def bench_command(plan: str) -> str:
    """Return the command that measures a plan on its target."""
    return f"pidnet-bench --engine {shlex.quote(plan)}"


def _why_no_plan(precision: Precision, gpu: str | None) -> str:
    try:
        names = trt.installed()
    except PidnetError as error:
        return str(error)
    if precision == "int8" and not (gpu and "tensorrt" in names):
        return "an INT8 plan is built on the target GPU, with the [tensorrt] extra"
    return ""
