"""Distillation: a network learns to give another network's logits, on the same crops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.data.dataset import Sample
from pidnet_deploy.data.labels import LabelReader, read_sample
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.resize import network_input
from pidnet_deploy.models.fusion import fuse
from pidnet_deploy.models.network import Network, normalise
from pidnet_deploy.training.augment import Example, augment
from pidnet_deploy.training.distributed import has_bf16
from pidnet_deploy.training.losses import logit_distillation_loss, sampled_label_loss
from pidnet_deploy.training.recipe import Recipe
from pidnet_deploy.training.tasks import Objective


class Distillation(Objective):
    """Images are first resized to fit `size`. With a `reader`, labels are learned from too."""

    min_muon_width = 16  # a pruned network's hidden convs may be this narrow

    def __init__(
        self,
        teacher: Network,
        samples: Sequence[Sample],
        reader: LabelReader | None,
        rare_classes: Sequence[int],
        size: Size,
        recipe: Recipe,
        device: str,
    ) -> None:
        self._samples, self._reader, self._rare = samples, reader, rare_classes
        self._size, self._recipe, self._card = size, recipe, teacher.card
        self.train_size = len(samples)
        self._dtype = torch.bfloat16 if has_bf16(device) else torch.float32
        self._teacher = fuse(teacher).to(device, self._dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_teacher": None}  # loader processes only call `item`

    def item(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        donor = None
        if self._reader and rng.random() < self._recipe.paste:
            donor = self._example(int(rng.integers(self.train_size)))
        size, example = self._recipe.crop or self._size, self._example(index)
        pixels, labels, *_ = augment(
            example, size, self._card, self._recipe, rng, donor, self._rare
        )
        # The teacher sees half of the crops mirrored. Over many steps, that teaches the average of
        # both views, which is more accurate than either. Without labels the aim is to agree.
        mirrored = self._reader is not None and self._recipe.flip and rng.random() < 0.5
        return pixels, labels, pixels[:, ::-1] if mirrored else pixels, mirrored

    def outputs(self, model: Any, pixels: Tensor) -> Any:
        return model(normalise(pixels, self._card, channels_last=True))

    def loss(self, outputs: Any, *targets: Tensor) -> Tensor:
        labels, teacher_pixels, mirrored = targets
        with torch.no_grad():
            images = normalise(teacher_pixels, self._card, channels_last=True)
            expected = self._teacher(images.to(self._dtype)).float()
            expected = torch.where(mirrored[:, None, None, None], expected.flip(3), expected)
        total = logit_distillation_loss(outputs.float(), expected)
        if self._reader:
            total = total + sampled_label_loss(outputs.float(), labels, self._card.align_corners)
        return total

    def _example(self, index: int) -> Example:
        image, labels = read_sample(self._samples[index], self._reader)
        frame = Frame.of(image)
        size = Placement.fit(frame.size, self._size).content
        if labels is None:
            labels = np.zeros(size, np.int16)
        if labels.shape != size:
            resized = Image.fromarray(labels).resize(size[::-1], Image.Resampling.NEAREST)
            labels = np.asarray(resized, np.int16)
        return Example(network_input(frame, Placement(frame.size, size, size), Workers(1)), labels)
