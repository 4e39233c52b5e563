"""One run of `pidnet-deploy`: make, measure, choose and prove."""

import logging
import shlex
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from pidnet_deploy.card import DEFAULT_SIZE, PACKAGED, Card, Size, format_size
from pidnet_deploy.classes import ClassList
from pidnet_deploy.deployment.candidates import Workshop
from pidnet_deploy.deployment.ledger import Ledger
from pidnet_deploy.deployment.results import Candidate, Figures, Outcome
from pidnet_deploy.deployment.roles import Roles, assign_roles, fingerprint
from pidnet_deploy.deployment.summary import deploy_page
from pidnet_deploy.deployment.trial import Trial
from pidnet_deploy.engines.devices import parse_device
from pidnet_deploy.engines.driver import NoGpuError, open_gpu
from pidnet_deploy.errors import PidnetError, require
from pidnet_deploy.evaluation.bench import bench, check_numbers
from pidnet_deploy.evaluation.gallery import Difference, Gallery
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.evaluation.parity import Parity
from pidnet_deploy.evaluation.results import Report
from pidnet_deploy.files import PathLike, output_folder, output_path, printable, write_bytes
from pidnet_deploy.images import to_pixels
from pidnet_deploy.limits import check_threads, checked_size
from pidnet_deploy.metrics import GATES, Gate
from pidnet_deploy.models import load_model
from pidnet_deploy.segmenter import Segmenter

REPORT, RESULTS = "report.html", "results.json"
_MOST_SIZES = 16
_log = logging.getLogger(__name__)


def deploy(
    weights: PathLike = PACKAGED,
    data: PathLike | None = None,
    folder: PathLike = "deploy",
    *,
    split: str | None = None,
    calib: PathLike | None = None,
    sizes: Sequence[Size] = (),
    max_miou_drop: float | None = None,
    min_agreement: float | None = None,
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
    check_numbers(max_miou_drop, min_agreement, seconds)
    check_threads(threads)
    sizes = [*dict.fromkeys(map(checked_size, sizes))]
    if len(sizes) > _MOST_SIZES:
        raise PidnetError(f"--size takes at most {_MOST_SIZES} sizes")
    out = output_folder(folder)
    if printable(str(out)) != str(out):
        raise PidnetError("the output folder's name is not UTF-8; choose another")
    page, results = (output_path(out / name, None, weights, classes) for name in (REPORT, RESULTS))
    roles, (devices, notes) = assign_roles(data, split, calib), _devices(device)
    labelled = bool(roles.score and roles.score.labelled)
    if max_miou_drop is not None and not labelled:
        raise PidnetError("--max-miou-drop cannot be checked: pass --data with a labelled set")
    usual = GATES["int8"]
    budget = Gate(
        (usual.min_agreement * (max_miou_drop is None)) if min_agreement is None else min_agreement,
        usual.max_miou_drop if max_miou_drop is None else max_miou_drop,
    )
    model = {"variant": variant, "classes": classes, "progress": progress}
    card = load_model(weights, variant, classes=classes, progress=progress).card
    usual_size = _survey(roles, card)
    sizes = sizes or [card.size or usual_size]

    ledger = Ledger(out, this_machine(devices[0]).hardware(), fresh, (page, results))
    workshop = Workshop(weights, card, roles.calibration, out, ledger, model)
    plans = device is None or devices != ["cpu"]
    candidates = [c for size in sizes for c in workshop.candidates(size, devices, plans)]
    contest = _Contest(weights, card, roles, ledger, workshop.hashes, threads, seconds, progress)
    baseline = contest.measure(candidates, sizes, devices[0])
    chosen, final, worst = contest.choose(candidates, baseline, budget)
    check: dict[str, object] = {"data": data or calib, "split": split}
    check |= {"max-miou-drop": f"{budget.max_miou_drop:g}"} if labelled else {}
    check["min-agreement"] = f"{budget.min_agreement:g}"
    check["baseline-size"] = format_size(baseline.size) if sizes[1:] else None
    options = "".join(
        f" --{name} {shlex.quote(str(value))}" for name, value in check.items() if value
    )
    for candidate in candidates:
        candidate.note += printable(options) * (candidate.status == "not measured")
    outcome = Outcome(
        passed=chosen is not None,
        chosen=chosen,
        code=_code(chosen, threads) if chosen else None,
        budget=budget,
        data=roles.describe(),
        card=card,
        baseline=baseline,
        candidates=candidates,
        final=final,
        notes=notes + [note for note in final.notes if "--data" not in note],
        reused=ledger.reused,
    )
    write_bytes(results, msgspec.json.format(msgspec.json.encode(outcome)) + b"\n")
    write_bytes(page, deploy_page(outcome, worst))
    return outcome


class _Contest:
    def __init__(
        self,
        weights: PathLike,
        card: Card,
        roles: Roles,
        ledger: Ledger,
        hashes: dict[str, str],
        threads: int | None,
        seconds: float,
        progress: bool,
    ) -> None:
        self._weights, self._card, self._roles = weights, card, roles
        self._ledger, self._hashes, self._seconds = ledger, hashes, seconds
        self._options: dict[str, Any] = {"threads": threads, "progress": progress}
        self._key = card, threads, seconds

    def measure(self, candidates: list[Candidate], sizes: Sequence[Size], device: str) -> Candidate:
        """Give each candidate its figures, and sort them. Return the baseline."""
        key = self._key, fingerprint(self._roles.choice), max(sizes)
        if device != "cpu" and not require("torch", "export").cuda.is_available():
            device = "cpu"
        baselines = []
        for size in sizes:
            found = Candidate(
                backend="torch", device=device, precision="fp32", size=size, status="baseline"
            )
            options = self._options | found.options()
            options["variant"] = self._card.variant
            opener = partial(Segmenter, self._weights, size=size, **options)
            trial = Trial(self._roles.choice, self._card, max(sizes), opener, self._seconds)
            found.figures = self._figures(found, key, trial.baseline)
            baselines.append((found.figures.miou or 0, size[0] * size[1], found, trial))
        # Sizes are weighed against the best of them, which is not always the largest.
        *_, baseline, trial = max(baselines, key=lambda entry: entry[:2])

        for candidate in candidates:
            if candidate.file and not candidate.note:
                opener = partial(Segmenter, candidate.file, **self._options, **candidate.options())
                own = key, baseline.size, self._hashes[candidate.file]
                try:
                    candidate.figures = self._figures(
                        candidate, own, partial(trial.measure, opener)
                    )
                except PidnetError as error:
                    candidate.status, candidate.note = "skipped", printable(str(error))
        candidates.sort(
            key=lambda c: (0, c.figures.latency_ms.p50) if c.figures else (1, c.status == "skipped")
        )
        return baseline

    def choose(
        self, candidates: list[Candidate], baseline: Candidate, budget: Gate
    ) -> tuple[Candidate | None, Report, list[Difference]]:
        """Take the fastest inside the budget. The final images can only reject it."""
        measured = [(c, c.figures) for c in candidates if c.figures]
        for candidate, figures in measured:
            candidate.note = _failures(budget, figures)
            candidate.status = "outside" if candidate.note else "inside"
        for candidate, _ in measured:
            if candidate.status != "inside":
                continue
            try:
                report, worst = self._prove(candidate, baseline, budget)
            except PidnetError as error:  # such as a GPU with no room for PyTorch too
                candidate.status, candidate.figures = "skipped", None
                candidate.note = printable(str(error))
                continue
            if report.passed:
                candidate.status = "chosen"
                return candidate, report, worst
            candidate.status = "outside"
            candidate.note = f"on the final images, {'; '.join(report.failures)}"
        if not (measured := [pair for pair in measured if pair[0].figures]):
            raise PidnetError(f"no engine can run here: {candidates[0].note}")
        nearest = min(measured, key=lambda pair: (pair[1].miou_drop or 0, -pair[1].agreement))[0]
        return None, *self._prove(nearest, baseline, budget)

    def _figures(self, candidate: Candidate, key: object, compute: Any) -> Figures:
        def announced() -> Figures:
            _log.info("Measuring %s", candidate.describe())
            return compute()

        return self._ledger.value(Figures, (key, candidate.describe()), announced)

    def _prove(
        self, candidate: Candidate, baseline: Candidate, budget: Gate
    ) -> tuple[Report, list[Difference]]:
        def run() -> tuple[Report, list[Difference]]:
            _log.info("Scoring %s on the final images", candidate.describe())
            gallery = Gallery()
            report = bench(
                str(candidate.file),
                self._roles.score,
                weights=self._weights,
                baseline_size=baseline.size,
                seconds=2 * self._seconds,
                gallery=gallery,
                **self._options,
                **candidate.options(),
            )
            return report, gallery.worst

        own = candidate.file, self._hashes[str(candidate.file)], candidate.describe()
        key = self._key, fingerprint(self._roles.score), baseline.size, own
        report, worst = self._ledger.value(tuple[Report, list[Difference]], key, run)
        failures = _failures(budget, report)
        report.gate, report.passed, report.failures = (
            budget,
            not failures,
            [failures] * bool(failures),
        )
        return report, worst


def _failures(budget: Gate, found: Figures | Report) -> str:
    # To the places that are shown, so that FP32's rounding does not break a budget of 0.
    drop = None if found.miou_drop is None else round(found.miou_drop, 2)
    return "; ".join(budget.failures(found.agreement, drop))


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


def _survey(roles: Roles, card: Card) -> Size:
    """Read every image, so that a fault stops nothing half-way. Return their commonest size."""
    sizes = Counter[Size]()
    for sample in roles.calibration.samples if roles.calibration else ():
        to_pixels(sample.image)
    for data in filter(None, (roles.choice, roles.score)):
        void = data.labelled
        for case in Parity(data, card, DEFAULT_SIZE):
            sizes[case.image.shape[0], case.image.shape[1]] += 1
            void = void and case.labels is not None and case.labels.max() < 0
        if void:
            raise PidnetError(f"every pixel is void in the masks of {data.describe()}")
    return max(sizes, key=lambda size: (sizes[size], size[0] * size[1]), default=DEFAULT_SIZE)


def _code(chosen: Candidate, threads: int | None) -> str:
    options = chosen.options() | ({"threads": threads} if threads else {})
    arguments = ", ".join([repr(chosen.file), *(f"{k}={v!r}" for k, v in options.items())])
    return f"from pidnet_deploy import Segmenter\nsegmenter = Segmenter({arguments})"
