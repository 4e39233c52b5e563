"""A compression run, from its first check to its report."""

import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Card, Size, format_size
from pidnet_deploy.compression import pruning
from pidnet_deploy.compression.criteria import Criteria
from pidnet_deploy.compression.images import Images, open_images
from pidnet_deploy.compression.judge import Judge
from pidnet_deploy.compression.recovery import recovery_recipe
from pidnet_deploy.compression.search import Search
from pidnet_deploy.compression.settings import DEFAULT_MINUTES, Settings
from pidnet_deploy.compression.state import Clock, CompressFolder, CompressState
from pidnet_deploy.compression.student import Student
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, output_folder, printable, write_bytes
from pidnet_deploy.core.progress import bar
from pidnet_deploy.data.dataset import Dataset
from pidnet_deploy.evaluation.compression_results import CompressResult, Footprint
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.models import load_model
from pidnet_deploy.models.named import locate
from pidnet_deploy.models.network import Network
from pidnet_deploy.report.compress import compress_page
from pidnet_deploy.report.result_files import to_json
from pidnet_deploy.report.summaries import counted
from pidnet_deploy.runtime.gpu.driver import OUT_OF_MEMORY
from pidnet_deploy.training.distillation import Distillation
from pidnet_deploy.training.distributed import Distributed, init_distributed

_log = logging.getLogger(__name__)
_BAR = "{l_bar}{bar}| {n} of {total} s{postfix}"
_FEW_IMAGES = 10


def run(
    settings: Settings, path: PathLike | None, resume: bool, started: float, progress: bool
) -> CompressResult:
    """Compress, and write the report. `started` is on `time.monotonic`."""
    with init_distributed(settings.device) as dist:  # DDP is freed first, as in training
        try:
            return _compress(settings, path, resume, started, dist, progress and dist.rank == 0)
        except torch.OutOfMemoryError as error:
            raise PidnetError(OUT_OF_MEMORY) from error


def _compress(
    settings: Settings,
    path: PathLike | None,
    resume: bool,
    started: float,
    dist: Distributed,
    show: bool,
) -> CompressResult:
    if dist.rank:
        logging.getLogger(__package__).setLevel(logging.ERROR)
    loaded = load_model(
        settings.weights, settings.variant, classes=settings.stated.classes, progress=show
    )
    if (card := loaded.card).weights.random:
        raise PidnetError("random weights have no accuracy to keep; pass trained --weights")
    folder = CompressFolder(output_folder(path or f"runs/{card.file_stem}_compressed"))
    dist.on_rank0(lambda: folder.check(resume))
    images = open_images(settings.data, settings.stated, card, settings.budget, show)
    size = settings.size or card.size or images.usual_size
    names = EvalSet(images.held_out, card, size).names
    criteria = Criteria.of(settings, names, images.held_out.labelled)
    original, start = pruning.rebuild(_pruned_card(card, size), loaded.state_dict()), None
    if settings.start_from is not None:
        start = _starting_network(settings.start_from, original)
        original.card = replace(original.card, recipe=start.card.recipe)
    recipe = recovery_recipe(card.weights.name, size, settings.seed, dist)
    samples, rare = images.train.samples, images.rare_classes
    task = Distillation(original, samples, images.reader, rare, size, recipe, dist.device)
    _log.info("Training on %s. Judging on %s.", images.train.describe(), images.held_out.describe())

    with ExitStack() as stack:
        dist.on_rank0(lambda: folder.lock(stack, resume))
        inputs = _inputs(settings, card, images, size)
        saved = dist.on_rank0(lambda: folder.read_state(CompressState))
        if resume and not saved:
            _log.warning("%s holds no run to resume, so a new one starts.", folder.path)
        state, tensors = saved or (CompressState(inputs), {})
        if changed := [name for name in inputs if state.inputs.get(name) != inputs[name]]:
            raise PidnetError(
                f"the run in {folder.path} was started with {changed[0]}; resume it with the same"
                " options, or choose another -o"
            )
        minutes = settings.minutes or state.minutes or DEFAULT_MINUTES
        clock, judges = Clock(started, state.seconds), list[Judge]()

        def open_judge() -> float:
            began = clock()
            judges.append(Judge(original, images, size, settings, folder.scratch(stack), stack))
            return clock() - began

        state.trial_seconds = max(state.trial_seconds, dist.on_rank0(open_judge))  # a first guess
        meter = stack.enter_context(bar("", show, total=round(60 * minutes), bar_format=_BAR))

        def show_loss(loss: float) -> None:
            meter.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            meter.update(min(int(clock()), meter.total) - meter.n)

        Search(
            original=original,
            start=start,
            student=Student(size, task, recipe, state, clock, dist, show_loss),
            criteria=criteria,
            judge=next(iter(judges), None),
            folder=folder,
            state=state,
            saved=tensors,
            clock=clock,
            dist=dist,
            bar=meter,
        ).run(minutes)
        footprint = pruning.footprint(original, size)
        return dist.on_rank0(
            lambda: _report(settings, card, footprint, images, criteria, state, folder)
        )


def _report(
    settings: Settings,
    card: Card,
    original: Footprint,
    images: Images,
    criteria: Criteria,
    state: CompressState,
    folder: CompressFolder,
) -> CompressResult:
    """Write results.json and report.html. `card` and `original` are of the unpruned network."""
    best, pruned = state.trials[state.best], load_model(folder.best).card
    failures = criteria.failures(best)
    notes = criteria.gate.notes(best.comparison, needs_proof=criteria.needs_proof)
    if failures and (count := len(images.held_out.samples)) < _FEW_IMAGES:
        notes.append(f"it was judged on only {counted(count, 'image')}, so the scores are noisy")
    if not best.recovered:
        notes.append("this network had no recovery after its pruning; give it more --minutes")
    elif not state.images_seen:
        notes.append("no time was left to train; add --resume with more --minutes")
    if best.latency_ms.busy:
        notes.append("the machine was busy during the timing, so the speed-up may be off")
    assert pruned.size
    result = CompressResult(
        passed=not failures,
        failures=failures,
        notes=notes,
        file=folder.best.name,
        card=pruned.without_folders(),
        speedup=best.speedup,
        wanted_speedup=settings.speedup,
        best=best,
        trials=state.trials,
        original=original,
        weights=card.weights.describe(),
        against=printable(Path(settings.against).name) if settings.against else None,
        budget=criteria.gate,
        size=pruned.size,
        data={"Trained on": _describe(images.train), "Judged on": _describe(images.held_out)},
        minutes=state.seconds / 60,
        images_seen=state.images_seen,
        machine=this_machine(best.device),
    )
    write_bytes(folder.results, to_json(result))
    write_bytes(folder.report, compress_page(result, criteria.failures))
    return replace(result, file=os.fspath(folder.best))


def _pruned_card(card: Card, size: Size) -> Card:
    origin = {"compressed_from": {"name": card.weights.name, "sha256": card.weights.sha256}}
    return replace(card, size=size, recipe=(card.recipe or {}) | origin | card.lineage())


def _starting_network(weights: PathLike, original: Network) -> Network:
    """Load a network that must be a pruned form of the original, and give it that one's card."""
    if (best := CompressFolder(Path(weights)).best).is_file():
        raise PidnetError(f"--start-from takes a file, and not a run's folder; pass {best}")
    model, card = load_model(weights), original.card
    name = model.card.weights.describe()
    for field in ("architecture", "classes", "mean", "std"):
        if getattr(model.card, field) != getattr(card, field):
            raise PidnetError(f"--start-from {name} and --weights differ in their {field}")
    card = replace(card, recipe=(card.recipe or {}) | model.card.lineage())
    model, widths = pruning.rebuild(card, model.state_dict()), pruning.conv_widths(original)
    if any(width > widths.get(path, 0) for path, width in pruning.conv_widths(model).items()):
        raise PidnetError(f"--start-from {name} is not a pruned form of --weights: it is larger")
    return model


def _inputs(settings: Settings, card: Card, images: Images, size: Size) -> dict[str, Any]:
    """Return what a resumed run may not change. Each key ends the error for its change."""
    against, start = (
        None if weights is None else locate(weights).weights.sha256
        for weights in (settings.against, settings.start_from)
    )
    inputs = {
        "other weights": card.weights.sha256,
        "other data or other classes": [images.fingerprint, card.classes],
        "another --speedup": settings.speedup,
        "another --against": against,
        "another --start-from": start,
        "another --size": format_size(size),
        "another --backend or --precision": [settings.backend, settings.precision],
        "another --seed": settings.seed,
    }
    return msgspec.json.decode(msgspec.json.encode(inputs))  # as they are stored


def _describe(split: Dataset) -> str:
    labels = "with labels" if split.labelled else "with no labels"
    return f"{split.describe(full_path=False)}, {labels}"
