"""One run of `pidnet-deploy`: make, measure, choose and prove."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, PACKAGED, Card, Size, format_size
from pidnet_deploy.artifacts.classes import ClassList
from pidnet_deploy.core.devices import parse_device
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, output_folder, output_path, printable, write_bytes
from pidnet_deploy.core.limits import check_threads, checked_size
from pidnet_deploy.deployment.candidates import CandidateBuilder
from pidnet_deploy.deployment.portable import without_folders
from pidnet_deploy.deployment.result_cache import ResultCache
from pidnet_deploy.deployment.results import Candidate, Outcome
from pidnet_deploy.deployment.selector import Selector
from pidnet_deploy.deployment.splits import DataSplits, assign_roles
from pidnet_deploy.deployment.stale import (
    check_not_an_engine_of,
    note_unmeasured,
    remove_stale_engines,
)
from pidnet_deploy.deployment.summary import deploy_page
from pidnet_deploy.evaluation.bench import NO_LABELS, check_seconds
from pidnet_deploy.evaluation.budget import Budget, ClassDrops
from pidnet_deploy.evaluation.cases import Cases
from pidnet_deploy.evaluation.gate import Gate
from pidnet_deploy.evaluation.load import BUSY_NOTE
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.imaging.images import opened, to_pixels
from pidnet_deploy.models import load_model
from pidnet_deploy.report.verdict_files import check_replaceable, to_json
from pidnet_deploy.runtime.gpu.driver import NoGpuError, open_gpu

REPORT, RESULTS = "report.html", "results.json"
_MOST_SIZES = 16
_BUSY = (
    "the machine was busy: other programs used its cores, so the timings marked busy may rank the"
    " engines wrongly; run this again when it is idle, which repeats only those"
)


def deploy(
    weights: PathLike = PACKAGED,
    data: PathLike | None = None,
    folder: PathLike = "deploy",
    *,
    split: str | None = None,
    calib: PathLike | None = None,
    sizes: Sequence[Size] = (),
    against: PathLike | None = None,
    max_miou_drop: float | None = None,
    max_class_drop: ClassDrops | None = None,
    min_miou: float | None = None,
    min_agreement: float | None = None,
    max_logit_error: float | None = None,
    variant: str | None = None,
    classes: ClassList | None = None,
    device: str | int | None = None,
    threads: int | None = None,
    seconds: float = 1.0,
    fresh: bool = False,
    progress: bool = False,
) -> Outcome:
    """Find the fastest engine inside a budget. The arguments are those of `pidnet-deploy`.

    Each step goes to the `pidnet_deploy` logger, at INFO. If nothing fits, the outcome has not
    `passed`.
    """
    budget = Budget(max_miou_drop, min_agreement, max_class_drop, min_miou, max_logit_error)
    check_seconds(seconds)
    check_threads(threads)
    sizes = [*dict.fromkeys(map(checked_size, sizes))]
    if len(sizes) > _MOST_SIZES:
        raise PidnetError(f"--size takes at most {_MOST_SIZES} sizes")
    out = output_folder(folder)
    if out.is_relative_to(Path.cwd()):  # results.json holds the engines' paths
        out = out.relative_to(Path.cwd())
    if printable(str(out)) != str(out):
        raise PidnetError("the output folder's name is not UTF-8; choose another")
    page, results = (output_path(out / name, None, weights, classes) for name in (REPORT, RESULTS))
    for file in (page, results):
        check_replaceable(file, "pidnet-deploy", "choose another folder with -o")
    check_not_an_engine_of(out, against)
    roles, (devices, notes) = assign_roles(data, split, calib), _devices(device)
    labelled = bool(roles.score and roles.score.labelled)
    budget.check_labelled(labelled, NO_LABELS)
    _check_headers(roles)
    model = {"variant": variant, "classes": classes, "progress": progress}
    card = load_model(weights, variant, classes=classes, progress=progress).card
    names = Cases(roles.score, card, DEFAULT_SIZE).names
    labels_decide = labelled and (max_miou_drop is not None or against is not None)
    gate = budget.gate("int8", names, labels_decide=labels_decide)
    usual_size = _survey(roles, card, names, budget)
    sizes = sizes or [card.size or usual_size]

    ledger = ResultCache(out, this_machine(devices[0]).hardware(), fresh, (page, results))
    contest = Selector(weights, against, card, roles, ledger, threads, seconds, progress)
    with ledger.all_or_nothing():
        contest.measure_baseline(sizes, devices[0], budget)
    notes += remove_stale_engines(out, card, ledger)
    workshop = CandidateBuilder(weights, card, roles.calibration, out, ledger, model)
    plans = device is None or devices != ["cpu"]
    candidates = [c for size in sizes for c in workshop.candidates(size, devices, plans)]
    notes += note_unmeasured(out, workshop.hashes)
    contest.measure(candidates, workshop.hashes)
    chosen, final, worst = contest.choose(candidates, gate)

    options = _bench_options(
        gate if labelled else None,
        data=(data or calib) and Path(data or calib or ""),
        split=split,
        against=against and Path(against),
        min_agreement=gate.min_agreement,
        max_logit_error=gate.max_logit_error,
        baseline_size=format_size(contest.baseline.size) if sizes[1:] else None,
    )
    for candidate in candidates:
        candidate.note += options * (candidate.status == "not measured")
    if final.busy or any(c.figures and c.figures.latency_ms.busy for c in candidates):
        notes.append(_BUSY)
    outcome = Outcome(
        passed=chosen is not None,
        chosen=chosen,
        code=_code(chosen, threads) if chosen else None,
        budget=gate,
        data=roles.describe(),
        data_sha256=final.data_sha256,
        card=card.without_folders(),
        baseline=contest.baseline,
        candidates=candidates,
        final=final,
        notes=notes + [note for note in final.notes if note not in (NO_LABELS, BUSY_NOTE)],
        reused=ledger.reused,
    )
    inputs = weights, data, calib, classes, against
    write_bytes(results, to_json(without_folders(outcome, inputs)))
    # The page names the engines as its neighbours, wherever the folder is.
    engines = [candidate.file for candidate in candidates]
    shown = without_folders(outcome, (*inputs, *engines))
    if chosen:
        shown = replace(shown, code=_code(replace(chosen, file=final.engine), threads))
    write_bytes(page, deploy_page(shown, worst))
    return outcome


def _devices(device: str | int | None) -> tuple[list[str], list[str]]:
    """List the devices to measure on, a GPU first, and why one that is there cannot be used."""
    if (index := 0 if device is None else parse_device(device)) is None:
        return ["cpu"], []
    try:
        open_gpu(index)
    except PidnetError as error:
        if device is not None:
            raise
        return ["cpu"], [] if isinstance(error, NoGpuError) else [f"the GPU was not used: {error}"]
    return [f"cuda:{index}"] + ["cpu"] * (device is None), []


def _check_headers(roles: DataSplits) -> None:
    """Refuse an oversized image at once, without waiting for torch."""
    for data in filter(None, (roles.calibration, roles.choice, roles.score)):
        for sample in data.samples:
            with opened(sample.image):
                pass


def _survey(roles: DataSplits, card: Card, names: Sequence[str], budget: Budget) -> Size:
    """Read every image, so that a fault stops nothing half-way. Return their commonest size."""
    sizes = Counter[Size]()
    for sample in roles.calibration.samples if roles.calibration else ():
        to_pixels(sample.image)
    for data in filter(None, (roles.choice, roles.score)):
        pixels = np.zeros(len(names), np.int64)
        counting = data is roles.score and budget.max_class_drop is not None
        for case in Cases(data, card, DEFAULT_SIZE):
            sizes[case.image.shape[0], case.image.shape[1]] += 1
            if case.labels is not None and (counting or not pixels.any()):
                pixels += np.bincount(case.labels.ravel() + 1, minlength=len(names) + 1)[1:]
        if data.labelled and not pixels.any():
            raise PidnetError(f"every pixel is void in the masks of {data.describe()}")
        if counting:
            budget.check_classes_labelled(dict(zip(names, pixels.tolist(), strict=True)))
    return max(sizes, key=lambda size: (sizes[size], size[0] * size[1]), default=DEFAULT_SIZE)


def _bench_options(label_limits: Gate | None, **values: object) -> str:
    """Write the options with which `pidnet-bench` makes the same check on another machine."""
    given = [*values.items()]
    if gate := label_limits:
        given += [("max_miou_drop", gate.max_miou_drop), ("min_miou", gate.min_miou)]
        drops = [gate.max_class_drop, *(f"{k}={v}" for k, v in gate.max_class_drops.items())]
        given += [("max_class_drop", drop) for drop in drops]
    words = (f" --{k.replace('_', '-')} {shlex.quote(str(v))}" for k, v in given if v is not None)
    return printable("".join(words))


def _code(chosen: Candidate, threads: int | None) -> str:
    options = chosen.options() | ({"threads": threads} if threads else {})
    arguments = ", ".join([repr(chosen.file), *(f"{k}={v!r}" for k, v in options.items())])
    return f"from pidnet_deploy import Segmenter\nsegmenter = Segmenter({arguments})"
