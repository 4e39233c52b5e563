"""Distillation's targets: a pre-trained vision transformer's features of each training image.

They are computed once and kept in the cache, so a step never runs the teacher.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cache as once
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pidnet_deploy.core import cache
from pidnet_deploy.core.errors import PidnetError, require, summary
from pidnet_deploy.core.files import atomic_writer, sha256
from pidnet_deploy.core.progress import bar
from pidnet_deploy.data.dataset import Sample
from pidnet_deploy.models.network import normalise
from pidnet_deploy.training.distributed import has_bf16

CHANNELS = 64  # the principal components that are kept
_PATCHES = 1728  # in an image; attention's cost grows with the square of this
_PIXELS_PER_PATCH = 10  # at least, along a side
_IMAGES_FOR_COMPONENTS = 24

Features = NDArray[np.float16]


class Teacher:
    """The cached feature map of each image, by its index."""

    def __init__(
        self, name: str, images: Sequence[Sample], data: str, device: str, progress: bool
    ) -> None:
        self.identity = _identity(name)
        key = repr((self.identity, data, CHANNELS, _PATCHES))
        self._folder = cache.folder() / "teachers" / sha256(key.encode())[:32]
        model = once(lambda: _load(name).to(device))

        def features(image: Sample) -> Tensor:
            return _features(model(), image, device)

        some = images[:: -(-len(images) // _IMAGES_FOR_COMPONENTS)]
        self._cache(
            "components", lambda: _components(torch.cat([features(n).flatten(0, 1) for n in some]))
        )
        components = torch.from_numpy(np.load(self._folder / "components.npy"))
        for index in bar("Running the teacher", progress, range(len(images)), unit="image"):
            self._cache(index, lambda: (features(images[index]) @ components).half())  # noqa: B023

    def __getitem__(self, index: int) -> Features:
        return np.load(self._folder / f"{index}.npy")

    def _cache(self, name: int | str, compute: Callable[[], Tensor]) -> None:
        if not (path := self._folder / f"{name}.npy").exists():
            values = compute().numpy()
            with atomic_writer(path) as file:
                np.save(file, values)


def _identity(name: str) -> str:
    """Return a hub's name, or a hash of the weights and settings in a folder."""
    if not Path(name).is_dir():
        return name
    files = sorted(file for kind in ("*.json", "*.safetensors") for file in Path(name).glob(kind))
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as opened:
            while chunk := opened.read(2**24):
                digest.update(chunk)
    return digest.hexdigest()


def _load(name: str) -> Any:
    transformers = require("transformers", "teacher")
    try:
        model = transformers.AutoModel.from_pretrained(name, use_safetensors=True)
    except (OSError, ValueError) as error:
        raise PidnetError(f"cannot load the teacher {name}: {summary(error)}") from error
    if not model.config.model_type.startswith("dinov2"):
        raise PidnetError(f"the teacher must be a DINOv2; {name} is a {model.config.model_type}")
    return model.eval()


def _features(model: Any, image: Sample, device: str) -> Tensor:
    pixels = torch.tensor(image.pixels(), device=device)[None]
    side = max(math.sqrt(pixels[..., 0].numel() / _PATCHES), _PIXELS_PER_PATCH)
    rows, columns = (max(round(length / side), 1) for length in pixels.shape[1:3])
    size = rows * model.config.patch_size, columns * model.config.patch_size
    planes = functional.interpolate(normalise(pixels), size, mode="bicubic", antialias=True)
    with torch.no_grad(), torch.autocast(pixels.device.type, torch.bfloat16, has_bf16(device)):
        tokens = model(planes).last_hidden_state[0, -rows * columns :]
    return tokens.float().reshape(rows, columns, -1).cpu()


def _components(features: Tensor) -> Tensor:
    """Return the principal components, half whitened so that the largest do not dominate."""
    variances, directions = torch.linalg.eigh(features.T.cov())
    return directions[:, -CHANNELS:] / variances[-CHANNELS:].clamp(min=1e-6) ** 0.25
