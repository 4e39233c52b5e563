"""One run of `pidnet-deploy`: make, measure, choose and prove."""

import shlex
from collections import Counter
from collections.abc import Sequence

import msgspec

from pidnet_deploy.card import DEFAULT_SIZE, PACKAGED, Card, Size, format_size
from pidnet_deploy.classes import ClassList
from pidnet_deploy.deployment.candidates import Workshop
from pidnet_deploy.deployment.contest import Contest
from pidnet_deploy.deployment.ledger import Ledger
from pidnet_deploy.deployment.results import Candidate, Outcome
from pidnet_deploy.deployment.roles import Roles, assign_roles
from pidnet_deploy.deployment.summary import deploy_page
from pidnet_deploy.engines.devices import parse_device
from pidnet_deploy.engines.driver import NoGpuError, open_gpu
from pidnet_deploy.errors import PidnetError
from pidnet_deploy.evaluation.bench import check_numbers
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.evaluation.parity import Parity
from pidnet_deploy.files import PathLike, output_folder, output_path, printable, write_bytes
from pidnet_deploy.images import opened, to_pixels
from pidnet_deploy.limits import check_threads, checked_size
from pidnet_deploy.metrics import GATES, Gate
from pidnet_deploy.models import load_model

REPORT, RESULTS = "report.html", "results.json"
_MOST_SIZES = 16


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
    _check_headers(roles)
    model = {"variant": variant, "classes": classes, "progress": progress}
    card = load_model(weights, variant, classes=classes, progress=progress).card
    usual_size = _survey(roles, card)
    sizes = sizes or [card.size or usual_size]

    ledger = Ledger(out, this_machine(devices[0]).hardware(), fresh, (page, results))
    workshop = Workshop(weights, card, roles.calibration, out, ledger, model)
    plans = device is None or devices != ["cpu"]
    candidates = [c for size in sizes for c in workshop.candidates(size, devices, plans)]
    contest = Contest(weights, card, roles, ledger, workshop.hashes, threads, seconds, progress)
    baseline = contest.measure(candidates, sizes, devices[0])
    chosen, final, worst = contest.choose(candidates, baseline, budget)
    options = _bench_options(
        data=data or calib,
        split=split,
        max_miou_drop=budget.max_miou_drop if labelled else None,
        min_agreement=budget.min_agreement,
        baseline_size=format_size(baseline.size) if sizes[1:] else None,
    )
    for candidate in candidates:
        candidate.note += options * (candidate.status == "not measured")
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


def _check_headers(roles: Roles) -> None:
    """Refuse an oversized image at once, without waiting for torch."""
    for data in filter(None, (roles.calibration, roles.choice, roles.score)):
        for sample in data.samples:
            with opened(sample.image):
                pass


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


def _bench_options(**values: object) -> str:
    """Write the options with which `pidnet-bench` makes the same check on another machine."""
    given = {name.replace("_", "-"): str(v) for name, v in values.items() if v is not None}
    return printable("".join(f" --{name} {shlex.quote(text)}" for name, text in given.items()))


def _code(chosen: Candidate, threads: int | None) -> str:
    options = chosen.options() | ({"threads": threads} if threads else {})
    arguments = ", ".join([repr(chosen.file), *(f"{k}={v!r}" for k, v in options.items())])
    return f"from pidnet_deploy import Segmenter\nsegmenter = Segmenter({arguments})"
