"""One run of `pidnet-deploy`: build the candidates, measure them, choose one and report."""

import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, PACKAGED, Size, format_size
from pidnet_deploy.artifacts.classes import ClassList
from pidnet_deploy.core.devices import parse_device
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike
from pidnet_deploy.core.limits import check_threads, checked_size
from pidnet_deploy.core.workers import usable_cores
from pidnet_deploy.data.options import DataOptions, FormatName, Orientation, VoidList
from pidnet_deploy.deployment import old_engines
from pidnet_deploy.deployment.advice import compress_advice, unused_folder
from pidnet_deploy.deployment.candidates import CandidateBuilder, bench_command
from pidnet_deploy.deployment.choice import check_max_latency, ladder
from pidnet_deploy.deployment.data_checks import check_data, check_headers
from pidnet_deploy.deployment.folder import (
    REPORT,
    RESULTS,
    check_reports,
    open_folder,
    report_names,
    write_reports,
)
from pidnet_deploy.deployment.goal import Goal
from pidnet_deploy.deployment.measurer import Measurer
from pidnet_deploy.deployment.result_cache import ResultCache
from pidnet_deploy.deployment.selector import Selector
from pidnet_deploy.deployment.splits import divide_data
from pidnet_deploy.deployment.weights import Model, list_weights, load_models
from pidnet_deploy.evaluation.bench import BUSY_NOTE
from pidnet_deploy.evaluation.budget import NO_LABELS, Budget, ClassDrops
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.evaluation.results import Candidate, DeployResult
from pidnet_deploy.evaluation.timing import check_seconds
from pidnet_deploy.export import export_onnx
from pidnet_deploy.report.deploy import bench_options, loading_code
from pidnet_deploy.runtime.gpu.driver import NoGpuError, open_gpu

_MAX_SIZES = 16
_BUSY = (
    "the machine was busy: other programs used its cores, so the timings marked busy may rank the"
    " engines wrongly; run this again when it is idle, which repeats only those"
)


def deploy(
    weights: PathLike | Sequence[PathLike] = PACKAGED,
    data: PathLike | None = None,
    folder: PathLike = "deploy",
    *,
    split: str | None = None,
    void: VoidList = (),
    mask_orientation: Orientation | None = None,
    data_format: FormatName | None = None,
    bits: int | None = None,
    calib: PathLike | None = None,
    sizes: Sequence[Size] = (),
    max_latency: float | None = None,
    against: PathLike | None = None,
    max_miou_drop: float | None = None,
    max_class_drop: ClassDrops | None = None,
    min_miou: float | None = None,
    min_agreement: float | None = None,
    max_logit_error: float | None = None,
    variant: str | None = None,
    classes: ClassList | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    device: str | int | None = None,
    threads: int | None = None,
    seconds: float = 1.0,
    fresh: bool = False,
    progress: bool = False,
) -> DeployResult:
    """Find the fastest engine inside a budget, or the most accurate inside `max_latency` ms.

    The arguments are those of `pidnet-deploy`. Each step goes to the `pidnet_deploy` logger, at
    INFO. If nothing fits, the result has not `passed`.
    """
    budget = Budget(max_miou_drop, min_agreement, max_class_drop, min_miou, max_logit_error)
    limit, sources = check_max_latency(max_latency), list_weights(weights)
    check_seconds(seconds)
    check_threads(threads)
    sizes = [*dict.fromkeys(map(checked_size, sizes))]
    if len(sizes) > _MAX_SIZES:
        raise PidnetError(f"--size takes at most {_MAX_SIZES} sizes")
    out, inputs = open_folder(folder), [*sources, data, calib, classes, against]
    check_reports(out, (REPORT, RESULTS), inputs)
    stated = DataOptions(classes, void, mask_orientation, data_format, bits)
    splits, (devices, notes) = divide_data(data, split, calib, stated), _devices(device)
    labelled = bool(splits.final and splits.final.labelled)
    budget.require_labels(labelled)
    check_headers(splits)
    models = load_models(
        sources, variant, classes, (mean, std, bgr), min(sizes, default=None), progress
    )
    if len(models) < len(sources):
        notes.append("the same weights were given more than once, and were measured once")
    goal = Goal(budget, limit, labelled, len(models) > 1, against is not None)
    if goal.trades_accuracy:
        check_reports(out, report_names(kept_earlier=True), inputs)
    cards = [model.card for model in models]
    if against is not None:
        old_engines.check_against_is_safe(out, cards[0], against)
    gates = {m.name: goal.gate(EvalSet(splits.final, m.card, DEFAULT_SIZE).names) for m in models}
    frame = check_data(splits, models, budget, threads or usable_cores())
    given = {m: sizes or [m.fit(m.card.size or frame or DEFAULT_SIZE)] for m in models}
    climbs = limit is not None and not sizes
    smaller = {
        m: [n for n in dict.fromkeys(map(m.fit, ladder(top, frame or top))) if n != top]
        if climbs
        else []
        for m, (top, *_) in given.items()
    }

    reports = out / REPORT, out / RESULTS
    hardware = this_machine(devices[0]).hardware()
    cache = ResultCache(out, hardware, fresh, reports, staged=goal.trades_accuracy)
    every = {model: given[model] + smaller[model] for model in models}
    measurer = Measurer(every, against, goal, splits, cache, devices[0], threads, seconds, progress)
    with cache.transaction():
        measurer.measure_baseline()
    if not goal.trades_accuracy:
        notes += old_engines.remove_outdated(out, cards, cache)
    # A plan that cannot be timed here cannot be held to a latency limit.
    plans = devices != ["cpu"] or (device is None and limit is None)

    def build(model: Model, size: Size) -> Iterator[Candidate]:
        export = partial(
            export_onnx, model.source, variant=variant, classes=classes, progress=progress
        )
        if model.card.foreign:
            export = partial(export, mean=mean, std=std, bgr=bgr)
        builder = CandidateBuilder(export, model, splits.calibration, out, cache, progress)
        return builder.candidates(size, devices, plans)

    selector = Selector(measurer, goal, gates, build)
    selector.add((model, size) for model in models for size in given[model])
    selector.offer((model, size) for model in models for size in smaller[model])
    subject, score, to_compress = selector.choose()
    candidates, final, gate = selector.candidates, score.report, gates[subject.weights]
    chosen = subject if subject.status == "chosen" else None

    kept_earlier = False
    if goal.trades_accuracy:
        kept_earlier = not chosen and old_engines.holds_results(out, cards[0], reports)
        notes += [] if kept_earlier else old_engines.remove_outdated(out, cards, cache)
    if not kept_earlier:
        moved = cache.publish()
        for candidate in candidates:
            candidate.file = candidate.file and moved.get(candidate.file, candidate.file)
        notes += old_engines.note_unmeasured(out, cards[0], cache.hashes)

    images = data or calib
    options = bench_options(None, data=Path(images) if images else None, split=split)
    options += "".join(f" {flag} {shlex.quote(value)}" for flag, value in stated.arguments())
    if not goal.trades_accuracy:  # otherwise the bench checks a plan against its own weights
        options += bench_options(
            gate if labelled else None,
            against=against and Path(against),
            min_agreement=gate.min_agreement,
            max_logit_error=gate.max_logit_error,
            baseline_size=format_size(measurer.baseline.size) if len(sizes) > 1 else None,
        )
    for candidate in candidates:
        if candidate.status == "not measured":
            candidate.note = bench_command(str(candidate.file)) + options
    advice, model = None, measurer.models[subject.weights]
    if to_compress and not model.card.foreign:
        inputs.append(compressed := unused_folder(out))
        advice = compress_advice(
            subject,
            model,
            goal,
            gate,
            compressed,
            data=images,
            against=against,
            variant=variant,
            stated=stated,
            threads=threads,
        )
    if busy := final.busy or any(candidate.timed_busy() for candidate in candidates):
        notes.append(_BUSY)
    result = DeployResult(
        passed=chosen is not None,
        chosen=chosen,
        code=loading_code(chosen, threads) if chosen else None,
        budget=gate,
        data=splits.describe(),
        data_sha256=final.data_sha256,
        card=model.card.without_folders(),
        baseline=measurer.baseline,
        candidates=candidates,
        final=final,
        notes=notes + [note for note in final.notes if note not in (NO_LABELS, BUSY_NOTE)],
        reused=cache.reused,
        weights={each.name: each.card.without_folders() for each in models},
        max_latency_ms=limit,
        fidelity=score.fidelity,
        skipped_sizes=selector.skipped,
        compress=advice,
        busy=busy,
        kept_earlier=kept_earlier,
    )
    write_reports(out, result, score.worst, inputs, threads)
    return result


def _devices(device: str | int | None) -> tuple[list[str], list[str]]:
    """Return the devices to measure on, a GPU first, and a note on a GPU that cannot be used."""
    if (index := 0 if device is None else parse_device(device)) is None:
        return ["cpu"], []
    try:
        open_gpu(index)
    except PidnetError as error:
        if device is not None:
            raise
        return ["cpu"], [] if isinstance(error, NoGpuError) else [f"the GPU was not used: {error}"]
    return ["cuda:0", "cpu"] if device is None else [f"cuda:{index}"], []
