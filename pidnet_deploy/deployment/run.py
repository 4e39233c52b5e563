"""One run of `pidnet-deploy`: build the candidates, measure them, choose one and report."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, PACKAGED, Card, Size, format_size
from pidnet_deploy.artifacts.classes import ClassList
from pidnet_deploy.core.devices import parse_device
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, output_folder, output_path, printable, write_bytes
from pidnet_deploy.core.limits import check_threads, checked_size
from pidnet_deploy.core.workers import usable_cores
from pidnet_deploy.data.stats import scan_split
from pidnet_deploy.deployment import old_engines
from pidnet_deploy.deployment.candidates import CandidateBuilder
from pidnet_deploy.deployment.result_cache import ResultCache
from pidnet_deploy.deployment.selector import Selector
from pidnet_deploy.deployment.splits import DataSplits, divide_data
from pidnet_deploy.evaluation.bench import BUSY_NOTE
from pidnet_deploy.evaluation.budget import NO_LABELS, Budget, ClassDrops
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.evaluation.results import DeployResult
from pidnet_deploy.evaluation.timing import check_seconds
from pidnet_deploy.export import export_onnx
from pidnet_deploy.imaging.images import open_image
from pidnet_deploy.models import load_model
from pidnet_deploy.report.deploy import bench_options, deploy_page, loading_code
from pidnet_deploy.report.result_files import check_replaceable, to_json, without_folders
from pidnet_deploy.runtime.gpu.driver import NoGpuError, open_gpu

REPORT, RESULTS = "report.html", "results.json"
_MAX_SIZES = 16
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
) -> DeployResult:
    """Find the fastest engine inside a budget. The arguments are those of `pidnet-deploy`.

    Each step goes to the `pidnet_deploy` logger, at INFO. If nothing fits, the result has not
    `passed`.
    """
    budget = Budget(max_miou_drop, min_agreement, max_class_drop, min_miou, max_logit_error)
    check_seconds(seconds)
    check_threads(threads)
    sizes = [*dict.fromkeys(map(checked_size, sizes))]
    if len(sizes) > _MAX_SIZES:
        raise PidnetError(f"--size takes at most {_MAX_SIZES} sizes")
    out = output_folder(folder)
    if out.is_relative_to(Path.cwd()):  # results.json holds the engines' paths
        out = out.relative_to(Path.cwd())
    if printable(str(out)) != str(out):
        raise PidnetError("the output folder's name is not UTF-8; choose another")
    page, results = (output_path(out / name, None, weights, classes) for name in (REPORT, RESULTS))
    for file in (page, results):
        check_replaceable(file, "pidnet-deploy", "choose another folder with -o")
    splits, (devices, notes) = divide_data(data, split, calib), _devices(device)
    labelled = bool(splits.final and splits.final.labelled)
    budget.require_labels(labelled)
    _check_headers(splits)
    card = load_model(weights, variant, classes=classes, progress=progress).card
    if against is not None:
        old_engines.check_against_is_safe(out, card, against)
    labels_decide = labelled and (max_miou_drop is not None or against is not None)
    names = EvalSet(splits.final, card, DEFAULT_SIZE).names
    gate = budget.gate("int8", names, labels_decide=labels_decide)
    usual_size = _check_data(splits, card, budget, threads or usable_cores())
    sizes = sizes or [card.size or usual_size]

    cache = ResultCache(out, this_machine(devices[0]).hardware(), fresh, (page, results))
    selector = Selector(weights, against, card, splits, cache, threads, seconds, progress)
    with cache.transaction():
        selector.measure_baseline(sizes, devices[0], budget)
    notes += old_engines.remove_outdated(out, card, cache)
    export = partial(export_onnx, weights, variant=variant, classes=classes, progress=progress)
    builder = CandidateBuilder(export, card, splits.calibration, out, cache, progress)
    plans = device is None or devices != ["cpu"]
    candidates = [c for size in sizes for c in builder.candidates(size, devices, plans)]
    notes += old_engines.note_unmeasured(out, card, cache.hashes)
    selector.measure(candidates)
    chosen, final, worst = selector.choose(candidates, gate)

    options = bench_options(
        gate if labelled else None,
        data=Path(images) if (images := data or calib) else None,
        split=split,
        against=against and Path(against),
        min_agreement=gate.min_agreement,
        max_logit_error=gate.max_logit_error,
        baseline_size=format_size(selector.baseline.size) if len(sizes) > 1 else None,
    )
    for candidate in candidates:
        if candidate.status == "not measured":  # its note is the command that measures it
            candidate.note += options
    if final.busy or any(c.figures and c.figures.latency_ms.busy for c in candidates):
        notes.append(_BUSY)
    result = DeployResult(
        passed=chosen is not None,
        chosen=chosen,
        code=loading_code(chosen, threads) if chosen else None,
        budget=gate,
        data=splits.describe(),
        data_sha256=final.data_sha256,
        card=card.without_folders(),
        baseline=selector.baseline,
        candidates=candidates,
        final=final,
        notes=notes + [note for note in final.notes if note not in (NO_LABELS, BUSY_NOTE)],
        reused=cache.reused,
    )
    inputs = weights, data, calib, classes, against
    write_bytes(results, to_json(without_folders(result, inputs)))
    # The page is in the engines' folder, so it gives only their names.
    shown = without_folders(result, (*inputs, *(candidate.file for candidate in candidates)))
    if chosen:
        shown = replace(shown, code=loading_code(replace(chosen, file=final.engine), threads))
    write_bytes(page, deploy_page(shown, worst))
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


def _check_headers(splits: DataSplits) -> None:
    """Refuse an oversized image at once, without waiting for torch to load."""
    for data in filter(None, (splits.calibration, splits.selection, splits.final)):
        for sample in data.samples:
            with open_image(sample.image):
                pass


def _check_data(splits: DataSplits, card: Card, budget: Budget, threads: int) -> Size:
    """Decode every image and its labels before the work starts. Return the most common size."""
    if splits.calibration:
        scan_split(splits.calibration.samples, None, threads, progress=False)
    sizes = Counter[Size]()
    for data in filter(None, (splits.selection, splits.final)):
        reader = EvalSet(data, card, DEFAULT_SIZE).reader
        stats = scan_split(data.samples, reader, threads, progress=False)
        sizes += stats.sizes
        if reader and not stats.pixels.any():
            raise PidnetError(f"every pixel is void in the masks of {data.describe()}")
        if reader and data is splits.final:
            budget.require_classes(dict(zip(reader.names, stats.pixels.tolist(), strict=True)))
    return max(sizes, key=lambda size: (sizes[size], size[0] * size[1]), default=DEFAULT_SIZE)
