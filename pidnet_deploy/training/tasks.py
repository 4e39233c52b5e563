"""The training tasks. Each has its data, network, loss and validation metric."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pidnet_deploy.artifacts.card import METADATA_KEY, Size, Weights, format_size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import sha256
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.data.folders import class_folders
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.data.reader import training_splits
from pidnet_deploy.data.stats import check_no_overlap
from pidnet_deploy.data.summary import Survey
from pidnet_deploy.evaluation.confusion import Confusion
from pidnet_deploy.imaging.blend import blend
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.images import Pixels, to_pixels
from pidnet_deploy.imaging.mask import decode_mask
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.resize import network_input
from pidnet_deploy.models.architecture import Variant
from pidnet_deploy.models.network import normalise
from pidnet_deploy.report.data import format_data
from pidnet_deploy.training.augment import Example, augment, centre_crop, classifier_crop
from pidnet_deploy.training.losses import feature_distillation_loss, losses
from pidnet_deploy.training.recipe import Recipe
from pidnet_deploy.training.teacher import Teacher

_log = logging.getLogger(__name__)
_LARGEST_DEFAULT_CROP = 512
_SAMPLES = 4
_CLASSES_SHOWN = 30


class Objective(ABC):
    """What a network learns from. `item` runs in loader processes, so it must be picklable."""

    train_size: int  # in images
    min_muon_width = 32  # of a conv's input and output; the first and the last conv suit AdamW

    @abstractmethod
    def item(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        """Return an augmented uint8 image and its targets."""

    @abstractmethod
    def outputs(self, model: Any, pixels: Tensor) -> Any:
        """Run the network in training."""

    @abstractmethod
    def loss(self, outputs: Any, *targets: Tensor) -> Tensor:
        """Return the batch's loss."""


class Task(Objective):
    """An objective with its own network, and a validation metric."""

    metric: str
    validation_size: int
    fingerprint: str  # of the data, which must not change under a resumed run
    contents: str  # a finer one, of the validation split and the teacher too
    classes: Sequence[str]
    metadata: dict[str, str]  # for its checkpoints

    @abstractmethod
    def build(self) -> nn.Module:
        """Return a new network."""

    @abstractmethod
    def validate(self, model: nn.Module, images: range, device: str) -> tuple[Tensor, list[Pixels]]:
        """Validate on some images. Return counts that add up across processes, and pictures."""

    @abstractmethod
    def score(self, counts: Tensor) -> float:
        """Return the metric, in percent."""


class Segmentation(Task):
    """A class for each pixel."""

    metric = "mIoU"

    def __init__(
        self,
        recipe: Recipe,
        variant: Variant,
        data: Path,
        stated: DataOptions,
        device: str,
        progress: bool,
        lineage: dict[str, bool] | None = None,
    ) -> None:
        self._recipe, self._variant = recipe, variant
        train, validation = training_splits(data, stated)
        self._validation = validation.samples
        self._train = train.samples + (validation.samples if recipe.train_on_val is True else ())
        self.train_size, self.validation_size = len(self._train), len(self._validation)
        survey = Survey.of([train, validation], progress)
        assert survey.reader
        self._reader, classes, (seen, held) = survey.reader, survey.reader.classes, survey.stats
        _log.info("%s", format_data(survey.summary(), _CLASSES_SHOWN))
        check_no_overlap(seen, held)
        for split, found in ((train, seen), (validation, held)):
            if not found.pixels.any():
                raise PidnetError(f"every pixel is void in {split.describe()}")
            only = int(found.pixels.argmax()) if np.count_nonzero(found.pixels) == 1 else None
            if only is not None and (split is train or only == 0):  # where 0 is the background
                raise PidnetError(
                    f"every labelled pixel is {[*classes][only]} in {split.describe()}, so a model"
                    " that predicts nothing else would score 100; check the labels with pidnet-data"
                )
        self._size = seen.usual_size
        self.classes = tuple(classes)
        self.fingerprint = sha256(
            repr([sorted(seen.hashes), seen.pixels.tolist(), classes]).encode()
        )
        height, width = (min(max(side, 64), _LARGEST_DEFAULT_CROP) for side in seen.usual_size)
        self.crop: Size = recipe.crop or (height, width)
        # A gentle preference for rare classes: on Cityscapes this spans about 0.85 to 1.15.
        rarity = 1 / np.log(np.maximum(seen.pixels, 1000))
        self._class_weights = torch.tensor(rarity / rarity.mean()).float()
        self._rare = seen.rare_classes
        self._teacher = None
        if recipe.teacher:
            data_key = seen.contents + (held.contents if recipe.train_on_val is True else "")
            self._teacher = Teacher(recipe.teacher, self._train, data_key, device, progress)
        teacher = self._teacher.identity if self._teacher else ""
        self.contents = sha256((seen.contents + held.contents + teacher).encode())
        self.card = variant.card(
            classes,
            Weights("trained", ""),  # a checkpoint's own name and hash are set on loading
            classes_assumed=False,
            size=seen.usual_size,
            network=recipe.network,
            recipe=msgspec.to_builtins(recipe.public()) | (lineage or {}),
        )
        self.metadata = {METADATA_KEY: self.card.to_json()}
        _log.info("Training on %s. Validating on %s.", train.describe(), validation.describe())
        if recipe.train_on_val is True:
            _log.warning("The validation images are trained on too, so their score is inflated.")
        sizes = format_size(self.crop), format_size(self._size)
        _log.info("It learns from crops of %s, and is scored and exported at %s.", *sizes)

    def build(self) -> nn.Module:
        model, settings = self._variant.build(len(self.classes)), self._recipe.losses
        loss_weights = {"main": 1, "auxiliary": settings.detail, "boundary": settings.boundary}
        for head in self._variant.architecture.heads:
            if getattr(model, head.module) is None:
                continue
            model.get_submodule(head.module).requires_grad_(loss_weights[head.role] > 0)
            # Kaiming's rule, by fan out, starts a layer with few outputs at very large scores.
            nn.init.normal_(model.get_parameter(f"{head.last_conv}.weight"), std=0.01)
        return model

    def item(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        donor = None
        if self._recipe.paste and rng.random() < self._recipe.paste:
            donor = self._example(int(rng.integers(self.train_size)))
        example = self._example(index)
        return augment(example, self.crop, self.card, self._recipe, rng, donor, self._rare)

    def _example(self, index: int) -> Example:
        features = self._teacher[index] if self._teacher else None
        image, labels = self._reader.read_pair(self._train[index])
        # Objects are learned at the size that they have once their image is resized for the model.
        scale = 1 if self._recipe.crop else min(np.divide(self._size, labels.shape).tolist())
        return Example(image, labels, features, scale)

    def outputs(self, model: Any, pixels: Tensor) -> Any:
        return model.forward_training(normalise(pixels, self.card, channels_last=True))

    def loss(self, outputs: Any, *targets: Tensor) -> Tensor:
        labels, edges, teacher = targets
        settings = self._recipe.losses
        weights = self._class_weights.to(labels.device) if settings.class_weights else None
        terms = losses(outputs, labels, edges, settings, weights, self.card.align_corners)
        total = terms.total(settings)
        if self._teacher:
            known = functional.interpolate(labels[:, None].float(), teacher.shape[1:3])[:, 0] >= 0
            total += settings.teacher * feature_distillation_loss(outputs.features, teacher, known)
        return total

    def validate(self, model: nn.Module, images: range, device: str) -> tuple[Tensor, list[Pixels]]:
        confusion, pictures, workers = Confusion(len(self.classes)), [], Workers(1)
        shown = images[:: max(len(images) // _SAMPLES, 1)][:_SAMPLES]
        palette = np.array(self.card.palette, np.uint8)
        for index in images:
            image, labels = self._reader.read_pair(self._validation[index])
            frame = Frame.of(image)
            placement = Placement.fit(frame.size, self._size)  # as the exported model gets it
            pixels = torch.tensor(network_input(frame, placement, workers), device=device)[None]
            logits = model(normalise(pixels, self.card, channels_last=True))[0].cpu().numpy()
            logits = np.nan_to_num(logits)  # early averaged weights can overflow
            mask = decode_mask(logits, placement, self.card.align_corners, workers)
            confusion.add(labels, mask)
            if index in shown:
                truth = blend(image, labels.clip(0).astype(np.uint8), palette, 0.5)
                truth[labels < 0] = 0
                pictures.append(np.hstack([image, truth, blend(image, mask, palette, 0.5)]))
        return torch.from_numpy(confusion.counts), pictures

    def score(self, counts: Tensor) -> float:
        confusion = Confusion(len(self.classes))
        confusion.counts += counts.cpu().numpy()
        return confusion.miou() or 0.0


class Classification(Task):
    """A class for each image, from a folder for each class."""

    metric = "accuracy"

    def __init__(self, recipe: Recipe, variant: Variant, data: Path) -> None:
        self._recipe, self._variant, self._crop = recipe, variant, recipe.crop or (224, 224)
        train, validation = (class_folders(data / split) for split in ("train", "val"))
        if unknown := sorted(validation.keys() - train.keys()):
            raise PidnetError(f"the class {unknown[0]} is in {data / 'val'} and not in train")
        self.classes = tuple(train)
        self._train, self._validation = (
            [(str(file), n) for n, name in enumerate(train) for file in split.get(name, ())]
            for split in (train, validation)
        )
        self.train_size, self.validation_size = len(self._train), len(self._validation)
        self.fingerprint = sha256(
            repr([(name, len(files)) for name, files in train.items()]).encode()
        )
        files = self._train + self._validation
        self.contents = sha256(
            repr([(Path(f).name, os.path.getsize(f), n) for f, n in files]).encode()
        )
        self.metadata = {}
        _log.info("Training on %d images of %d classes.", self.train_size, len(train))

    def build(self) -> nn.Module:
        return self._variant.architecture.build_classifier(self._variant.config, len(self.classes))

    def item(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        file, label = self._train[index]
        return classifier_crop(to_pixels(file), self._crop, self._recipe, rng), label

    def outputs(self, model: Any, pixels: Tensor) -> Any:
        return model(normalise(pixels, channels_last=True))

    def loss(self, outputs: Any, *targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs.float(), targets[0])

    def validate(self, model: nn.Module, images: range, device: str) -> tuple[Tensor, list[Pixels]]:
        right = 0
        for start in range(0, len(images), 64):
            files, labels = zip(
                *(self._validation[n] for n in images[start : start + 64]), strict=True
            )
            pixels = torch.tensor(np.stack([centre_crop(to_pixels(f), self._crop) for f in files]))
            guesses = self.outputs(model, pixels.to(device)).argmax(1).cpu()
            right += int((guesses == torch.tensor(labels)).sum())
        return torch.tensor([right, len(images)]), []

    def score(self, counts: Tensor) -> float:
        return 100 * int(counts[0]) / int(counts[1])
