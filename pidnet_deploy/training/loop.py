"""A training run, from its first check to its last checkpoint."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import asdict, replace

from pidnet_deploy.artifacts.card import file_stem
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.files import PathLike, write_bytes
from pidnet_deploy.core.progress import bar
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.models.architecture import CUSTOM, Variant
from pidnet_deploy.models.containers import pack
from pidnet_deploy.models.named import NAMES, locate
from pidnet_deploy.models.registry import DEFAULT_VARIANT, find_variant
from pidnet_deploy.report.training_curves import Epoch
from pidnet_deploy.runtime.gpu.driver import OUT_OF_MEMORY
from pidnet_deploy.training.batches import Batches
from pidnet_deploy.training.distributed import Distributed, init_distributed
from pidnet_deploy.training.folder import RunFolder, RunState
from pidnet_deploy.training.initial_weights import InitialWeights
from pidnet_deploy.training.recipe import Recipe, as_in_release_0_2
from pidnet_deploy.training.steps import StepLoop
from pidnet_deploy.training.tasks import Classification, Segmentation, Task
from pidnet_deploy.training.trainer import Trainer, last_step

_log = logging.getLogger(__name__)
_VALIDATIONS = 25


def run(
    recipe: Recipe,
    data: Path,
    stated: DataOptions,
    path: PathLike | None,
    resume: bool,
    device: str | int | None,
    progress: bool,
) -> tuple[Path, Path, float | None]:
    """Train, and return the folder, the best checkpoint and its score."""
    with init_distributed(device) as dist:  # DDP is freed first, so that the group really ends
        return _train(recipe, data, stated, path, resume, dist, progress)


def _train(
    recipe: Recipe,
    data: Path,
    stated: DataOptions,
    path: PathLike | None,
    resume: bool,
    dist: Distributed,
    progress: bool,
) -> tuple[Path, Path, float | None]:
    with ExitStack() as stack:
        show = progress and dist.rank == 0
        if dist.rank:
            logging.getLogger(__package__).setLevel(logging.ERROR)
        variant, initial = _choose_network(recipe, show)
        recipe = replace(recipe, variant=variant.name)
        variant = variant._replace(config=variant.config.ablated(recipe.network))
        folder = RunFolder(Path(path or f"runs/{file_stem(variant.title)}"))
        dist.on_rank0(lambda: folder.check(resume))
        if resume:
            recipe = dist.on_rank0(lambda: _recipe_to_resume(recipe, folder))
        task: Task
        if recipe.task == "classification":
            task = Classification(recipe, variant, data)
        else:
            lineage = initial.lineage if initial else {}
            task = Segmentation(recipe, variant, data, stated, dist.device, show, lineage)
        batches = Batches(task, recipe, dist)
        dist.on_rank0(lambda: folder.lock(stack, resume))

        saved = dist.on_rank0(lambda: folder.read_state(RunState))
        state = saved[0] if saved else RunState(recipe.public(), task.fingerprint)
        if resume and not saved:
            _log.warning("%s holds no run to resume, so a new one starts.", folder.path)
        _check_same_run(state, recipe, task, folder)
        if state.step > recipe.epochs * batches.per_epoch:
            raise PidnetError(f"the run in {folder.path} is already past epoch {recipe.epochs}")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            model = task.build()
        if initial and not saved:
            initial.copy_into(model, task.classes)
        if saved and not _has_same_shapes(model, saved[1]):
            raise PidnetError(
                f"the run in {folder.path} trains a network of other widths or depths; resume it"
                " with the same --weights"
            )
        trainer = Trainer(model, task, recipe, dist)
        if saved:
            trainer.restore(saved[1])
            _log.info("Resuming at step %d.", state.step)
        _log.info("%s on %s, in %s.", variant.title, dist.device, trainer.precision.upper())
        try:
            _Run(task, batches, trainer, dist, folder, state).train(show)
        except CheckError as error:
            kept = f" The last good checkpoint is {folder.last}." if folder.last.exists() else ""
            raise CheckError(
                f"training stopped: {error}.{kept} Try a lower learning_rate, with another -o"
            ) from error
        except torch.OutOfMemoryError as error:
            raise PidnetError(OUT_OF_MEMORY) from error
        return folder.path, folder.best, state.best


def _choose_network(recipe: Recipe, show: bool) -> tuple[Variant, InitialWeights | None]:
    """Return the network to train, before the recipe's ablations, and the weights to start from."""
    if recipe.weights is None or not recipe.pretrained:
        return find_variant(recipe.variant or DEFAULT_VARIANT), None
    asked = find_variant(recipe.variant) if recipe.variant and recipe.variant != CUSTOM else None
    preset = asked.weights_preset if asked and recipe.weights.lower() in NAMES else None
    initial = InitialWeights(locate(recipe.weights, preset, progress=show))
    found = initial.variant
    if asked and asked.weights_preset != found.weights_preset:
        raise PidnetError(f"{recipe.weights} holds {found.title}, and cannot start {asked.title}")
    # A preset does not inherit its weights' ablations. A custom network keeps its whole shape.
    return asked or (found if found.name == CUSTOM else find_variant(found.name)), initial


def _has_same_shapes(model: torch.nn.Module, saved: dict[str, torch.Tensor]) -> bool:
    before = {key: tensor.shape for key, tensor in saved.items() if key.startswith("model.")}
    return before == {key: value.shape for key, value in model.state_dict(prefix="model.").items()}


def _recipe_to_resume(recipe: Recipe, folder: RunFolder) -> Recipe:
    """Keep release 0.2.0's form of a packaged recipe, if the run was started with that."""
    earlier = as_in_release_0_2(recipe)
    saved = earlier != recipe and folder.read_state(RunState)
    if not saved or _changes(saved[0].recipe, earlier):
        return recipe
    _log.info("This run keeps the scales, padding and OHEM that it was started with.")
    return earlier


def _changes(stored: Recipe, recipe: Recipe) -> list[tuple[str, object, object]]:
    """List the fields that a resumed run may not change and that differ, with both values."""
    before, now = asdict(stored), asdict(recipe.public())
    fixed = [name for name in now if name not in ("epochs", "weights")]
    return [(name, before[name], now[name]) for name in fixed if before[name] != now[name]]


def _check_same_run(state: RunState, recipe: Recipe, task: Task, folder: RunFolder) -> None:
    if state.data != task.fingerprint:
        raise PidnetError(f"the run in {folder.path} was started on other data or other classes")
    if state.contents not in (None, task.contents):
        raise PidnetError(
            f"images, labels or the teacher have changed since the run in {folder.path} started,"
            f" so its scores no longer hold; start a new run with --weights {folder.best} and"
            " another -o"
        )
    state.contents = task.contents
    if changes := _changes(state.recipe, recipe):
        name, before, now = changes[0]
        raise PidnetError(
            f"the run in {folder.path} was started with {name} = {before}, not {now}; resume it"
            " with the same options"
        )
    if recipe.epochs != state.recipe.epochs:
        _log.info("The schedule changes from %d epochs to %d.", state.recipe.epochs, recipe.epochs)
        state.recipe = replace(state.recipe, epochs=recipe.epochs)


class _Run(StepLoop):
    """Epochs, with their validation and their checkpoints."""

    def __init__(
        self,
        task: Task,
        batches: Batches,
        trainer: Trainer,
        dist: Distributed,
        folder: RunFolder,
        state: RunState,
    ) -> None:
        super().__init__(batches, trainer, dist)
        self._task, self._folder, self._state = task, folder, state
        self._planned = state.recipe.epochs * batches.per_epoch
        self._stop = last_step(state.recipe, self._planned)

    def train(self, show: bool) -> None:
        state = self._state
        if not state.step:
            self._dist.on_rank0(self.save)
            if state.recipe.pretrained:
                _log.info("Before training: %s %.2f", self._task.metric, self._validate()[0])
        options = {"total": self._stop, "initial": state.step, "unit": "step", "smoothing": 0}
        with closing(bar("Training", show, **options)) as self._bar:
            self.run_steps(state.step, self._stop)

    def planned_steps(self, step: int) -> int:
        return self._planned

    def after_step(self, loss: float) -> None:
        state, per_epoch = self._state, self._batches.per_epoch
        state.losses.append(loss)
        state.step += 1
        self._bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        self._bar.update()
        if state.step % per_epoch == 0 or state.step == self._stop:
            epoch = -(-state.step // per_epoch)
            validate_every = -(-self._stop // (per_epoch * _VALIDATIONS))
            self._bar.clear()
            self._end_epoch(epoch, epoch % validate_every == 0 or state.step == self._stop)

    def _validate(self) -> tuple[float, list[Pixels]]:
        task, dist = self._task, self._dist
        with torch.inference_mode():
            share = range(dist.rank, task.validation_size, dist.world_size)
            counts, pictures = task.validate(self._trainer.average, share, dist.device)
        return task.score(dist.all_reduce(counts)), pictures

    def _end_epoch(self, number: int, validate: bool) -> None:
        state, task, dist, best = self._state, self._task, self._dist, self._state.best
        score, pictures = self._validate() if validate else (None, [])
        state.history.append(Epoch(number, float(np.mean(state.losses)), score))
        state.losses = []
        if score is None:
            return

        def write() -> None:
            if best is None or score >= best:
                write_bytes(self._folder.best, self._weights())
            self._folder.write_reports(state.history, task.metric, pictures)
            self.save()

        dist.on_rank0(write)
        _log.info(
            "Epoch %d: loss %.3f, %s %.2f", number, state.history[-1].loss, task.metric, score
        )

    def _weights(self) -> bytes:
        tensors = self._trainer.average.state_dict()
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise CheckError(f"the weights are no longer finite at step {self._state.step}")
        return pack(tensors, self._task.metadata)

    def write_checkpoint(self) -> None:
        if self._state.step:
            write_bytes(self._folder.last, self._weights())
        self._folder.write_state(self._state, self._trainer.state())
