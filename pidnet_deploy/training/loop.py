"""A training run, from its first check to its last checkpoint."""

import logging
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import asdict, replace

from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.files import PathLike, write_bytes
from pidnet_deploy.core.progress import bar
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.models.containers import pack
from pidnet_deploy.models.named import NAMES, locate
from pidnet_deploy.models.variants import find_variant
from pidnet_deploy.runtime.gpu.driver import OUT_OF_MEMORY
from pidnet_deploy.training.batches import Batches
from pidnet_deploy.training.curves import Epoch
from pidnet_deploy.training.distributed import Distributed, join
from pidnet_deploy.training.folder import Folder, Progress
from pidnet_deploy.training.learner import Learner, last_step
from pidnet_deploy.training.recipe import Recipe, earlier_form
from pidnet_deploy.training.start import Start
from pidnet_deploy.training.tasks import Classification, Segmentation, Task

_log = logging.getLogger(__name__)
_VALIDATIONS = 25
_SECONDS_BETWEEN_SAVES = 60


def run(
    recipe: Recipe,
    data: Path,
    path: PathLike | None,
    resume: bool,
    device: str | int | None,
    progress: bool,
) -> tuple[Path, Path, float | None]:
    """Train, and return the folder, the best checkpoint and its score."""
    with join(device) as team, ExitStack() as stack:
        show = progress and team.rank == 0
        if team.rank:
            logging.getLogger(__package__).setLevel(logging.ERROR)
        recipe, start = _find_start(recipe, show)
        variant = find_variant(str(recipe.variant))
        folder = Folder(Path(path or f"runs/pidnet_{variant.name}"))
        team.lead(lambda: folder.check(resume))
        if resume:
            recipe = team.lead(lambda: _recipe_to_resume(recipe, folder))
        kind = Classification if recipe.task == "classification" else Segmentation
        task = kind(recipe, variant.switched(recipe.network), data, team.device, show)
        batches = Batches(task, recipe, team)
        team.lead(lambda: folder.claim(stack, resume))

        saved = team.lead(folder.read_state)
        state = saved[0] if saved else Progress(recipe.public(), task.fingerprint)
        if resume and not saved:
            _log.warning("%s holds no run to resume, so a new one starts.", folder.path)
        _check_same_run(state, recipe, task, folder)
        if state.step > recipe.epochs * batches.per_epoch:
            raise PidnetError(f"the run in {folder.path} is already past epoch {recipe.epochs}")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            model = task.build()
        if start and not saved:
            start.fill(model, task.classes)
        learner = Learner(model, task, recipe, team)
        if saved:
            learner.restore(saved[1])
            _log.info("Resuming at step %d.", state.step)
        _log.info(
            "PIDNet-%s on %s, in %s.", variant.name.upper(), team.device, learner.precision.upper()
        )
        try:
            _Run(task, batches, learner, team, folder, state).finish(show)
        except CheckError as error:
            kept = f" The last good checkpoint is {folder.last}." * folder.last.exists()
            raise CheckError(
                f"training stopped: {error}.{kept} Try a lower learning_rate, with another -o"
            ) from error
        except torch.OutOfMemoryError as error:
            raise PidnetError(OUT_OF_MEMORY) from error
        return folder.path, folder.best, state.best


def _find_start(recipe: Recipe, show: bool) -> tuple[Recipe, Start | None]:
    """Read the weights to start from, and settle the variant."""
    variant = recipe.variant and find_variant(recipe.variant)
    if recipe.weights is None or not recipe.pretrained:
        return replace(recipe, variant=variant.name if variant else "s"), None
    named = recipe.weights.lower() in NAMES
    start = Start(
        locate(recipe.weights, variant.base if variant and named else None, progress=show)
    )
    if variant and variant.base != start.variant.base:
        raise PidnetError(
            f"{recipe.weights} holds PIDNet-{start.variant.name.upper()}, and cannot start"
            f" PIDNet-{variant.name.upper()}"
        )
    return replace(recipe, variant=(variant or start.variant).name), start


def _recipe_to_resume(recipe: Recipe, folder: Folder) -> Recipe:
    """Let a run that release 0.2.0 started with one of the paper's recipes end as it began."""
    earlier = earlier_form(recipe)
    saved = earlier != recipe and folder.read_state()
    if not saved or _changes(saved[0].recipe, earlier):
        return recipe
    _log.info("This run keeps the scales, padding and OHEM that it was started with.")
    return earlier


def _changes(stored: Recipe, recipe: Recipe) -> list[tuple[str, object, object]]:
    """List the fields that a resumed run may not change and that differ, with both values."""
    before, now = asdict(stored), asdict(recipe.public())
    fixed = [name for name in now if name not in ("epochs", "weights")]
    return [(name, before[name], now[name]) for name in fixed if before[name] != now[name]]


def _check_same_run(state: Progress, recipe: Recipe, task: Task, folder: Folder) -> None:
    if state.data != task.fingerprint:
        raise PidnetError(f"the run in {folder.path} was started on other data or other classes")
    if changes := _changes(state.recipe, recipe):
        name, before, now = changes[0]
        raise PidnetError(
            f"the run in {folder.path} was started with {name} = {before}, not {now}; resume it"
            " with the same options"
        )
    if recipe.epochs != state.recipe.epochs:
        _log.info("The schedule changes from %d epochs to %d.", state.recipe.epochs, recipe.epochs)
        state.recipe = replace(state.recipe, epochs=recipe.epochs)


class _Run:
    def __init__(
        self,
        task: Task,
        batches: Batches,
        learner: Learner,
        team: Distributed,
        folder: Folder,
        state: Progress,
    ) -> None:
        self._task, self._batches, self._learner = task, batches, learner
        self._team, self._folder, self._state = team, folder, state
        self._saved_at = time.monotonic()

    def finish(self, show: bool) -> None:
        state, per_epoch = self._state, self._batches.per_epoch
        planned = state.recipe.epochs * per_epoch
        stop = last_step(state.recipe, planned)
        between = -(-stop // (per_epoch * _VALIDATIONS))
        if not state.step:
            self._team.lead(self._save)
            if state.recipe.pretrained:
                _log.info("Before training: %s %.2f", self._task.metric, self._validate()[0])
        meter = bar("Training", show, total=stop, initial=state.step, unit="step", smoothing=0)
        with closing(meter), closing(self._batches.between(state.step, stop)) as batches:  # type: ignore[type-var]
            for batch in batches:
                state.losses.append(self._learner.step(batch, state.step, planned))
                state.step += 1
                meter.set_postfix_str(f"loss {state.losses[-1]:.3f}", refresh=False)
                meter.update()
                if state.step % per_epoch == 0 or state.step == stop:
                    epoch = -(-state.step // per_epoch)
                    meter.clear()
                    self._end_epoch(epoch, epoch % between == 0 or state.step == stop)
                if state.step % min(per_epoch, 50) == 0:
                    self._team.lead(self._save_if_due)

    def _validate(self) -> tuple[float, list[Pixels]]:
        task, team = self._task, self._team
        with torch.inference_mode():
            share = range(team.rank, task.checks, team.size)
            counts, pictures = task.count(self._learner.average, share, team.device)
        return task.score(team.total(counts)), pictures

    def _end_epoch(self, number: int, validate: bool) -> None:
        state, task, team, best = self._state, self._task, self._team, self._state.best
        score, pictures = self._validate() if validate else (None, [])
        state.history.append(Epoch(number, float(np.mean(state.losses)), score))
        state.losses = []
        if score is None:
            return

        def write() -> None:
            if best is None or score >= best:
                write_bytes(self._folder.best, self._weights())
            self._folder.write_views(state.history, task.metric, pictures)
            self._save()

        team.lead(write)
        _log.info(
            "Epoch %d: loss %.3f, %s %.2f", number, state.history[-1].loss, task.metric, score
        )

    def _weights(self) -> bytes:
        tensors = self._learner.average.state_dict()
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise CheckError(f"the weights are no longer finite at step {self._state.step}")
        return pack(tensors, self._task.metadata)

    def _save_if_due(self) -> None:
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._save()

    def _save(self) -> None:
        if self._state.step:
            write_bytes(self._folder.last, self._weights())
        self._folder.write_state(self._state, self._learner.state())
        self._saved_at = time.monotonic()
