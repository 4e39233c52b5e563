"""A saved baseline: PyTorch's masks and figures, for a target that has no torch.

The file is a zip of `baseline.json` and one PNG mask for each image, named by the image's hash.
For a few images it also has the logits, as little-endian float32 (classes, height, width).
"""

import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import msgspec
import numpy as np
from msgspec import Struct
from PIL import Image

from pidnet_deploy.artifacts.card import ORIGINAL, Card, Size, Weights, format_size
from pidnet_deploy.core.errors import PidnetError, summary
from pidnet_deploy.core.limits import MAX_PIXELS
from pidnet_deploy.evaluation.comparison import Prediction
from pidnet_deploy.evaluation.examples import DRAWN_SCENE, EvalImage
from pidnet_deploy.evaluation.results import Measurements
from pidnet_deploy.imaging.images import Mask
from pidnet_deploy.imaging.placement import Placement

FORMAT_VERSION = 1
_MANIFEST = "baseline.json"
_DAMAGED = (BadZipFile, KeyError, ValueError, TypeError, RuntimeError, EOFError, zlib.error)


class Manifest(Struct):
    """What a baseline was made from."""

    format_version: int
    weights: Weights
    size: Size | None
    figures: Measurements
    keeps_aspect: bool = False  # before 0.6, images were stretched, and shrunk with no antialiasing


class BaselineWriter:
    """Fills a zip one mask at a time, so that memory does not grow with the set."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive

    def add(self, example: EvalImage, engine: Prediction, baseline: Prediction) -> None:
        """Store the baseline's prediction."""
        key, stored = example.key, self._archive.NameToInfo
        if f"{key}.png" not in stored:
            with self._archive.open(f"{key}.png", "w") as file:
                Image.fromarray(baseline.mask).save(file, "PNG", compress_level=1)
        if baseline.logits is not None and f"{key}.logits" not in stored:
            with self._archive.open(f"{key}.logits", "w") as file:
                file.write(baseline.logits.astype("<f4").tobytes())

    def finish(self, weights: Weights, size: Size | None, figures: Measurements) -> None:
        """Store what the masks were made from."""
        manifest = Manifest(FORMAT_VERSION, weights.without_folders(), size, figures, True)
        self._archive.writestr(_MANIFEST, msgspec.json.encode(manifest))


class SavedBaseline:
    """A `Predictor` that reads a file, which must be of the engine's own weights and of `size`."""

    same_weights = True

    def __init__(self, path: Path, card: Card, size: Size | None) -> None:
        self._path, self._classes, self.size = path, len(card.classes), size
        self._logits_size = card.logits_size
        with self._reading():
            self._archive = ZipFile(path)
            text = self._read_member(_MANIFEST)
            if (version := msgspec.json.decode(text)["format_version"]) != FORMAT_VERSION:
                raise PidnetError(f"{path} has format version {version}; upgrade pidnet-deploy")
            manifest = msgspec.json.decode(text, type=Manifest)
        self.figures, self._keeps_aspect = manifest.figures, manifest.keeps_aspect
        if manifest.weights.sha256 != card.weights.sha256:
            raise PidnetError(
                f"{path} was made from other weights ({manifest.weights.name},"
                f" {manifest.weights.sha256[:12]}) than the engine ({card.weights.name},"
                f" {card.weights.sha256[:12]})"
            )
        if manifest.size != size:
            theirs, ours = (format_size(s) if s else "any size" for s in (manifest.size, size))
            advice = "" if card.size else f"; pass --size {theirs if manifest.size else ORIGINAL}"
            raise PidnetError(f"{path} was made for an engine of {theirs}, not of {ours}{advice}")
        if self._classes == 2 and self._only_background():
            raise PidnetError(
                f"{path} has no logits and only empty masks, as releases before 0.3 saved for a"
                " head with one output; save it again"
            )

    def predict(self, example: EvalImage) -> Prediction:
        """Return PyTorch's mask for an image, and its logits if they were saved."""
        size, member = example.image.shape[:2], f"{example.key}.logits"
        if self.size not in (None, size) and not self._keeps_aspect:
            raise PidnetError(
                f"{self._path} is from a release that resized images in another way; save it again"
            )
        mask = self.mask(example.key, str(example.file or DRAWN_SCENE), size)
        if not example.with_logits or member not in self._archive.NameToInfo:
            return Prediction(mask)
        shape = self._classes, *self._logits_size(Placement.fit(size, self.size).content)
        with self._reading():
            data = self._read_member(member, 4 * math.prod(shape) + 1)
            return Prediction(mask, np.frombuffer(data, "<f4").reshape(shape))

    def mask(self, key: str, name: str, size: Size) -> Mask:
        """Return PyTorch's mask for the image with this hash."""
        if f"{key}.png" not in self._archive.NameToInfo:
            raise PidnetError(
                f"{self._path} holds no mask for {name}; use the --data that it was saved with"
            )
        with self._reading(), Image.open(io.BytesIO(self._read_member(f"{key}.png"))) as image:
            if (image.mode, image.height, image.width) != ("L", *size):
                raise ValueError(f"the mask of {name} has another size")
            mask = np.asarray(image)
            if mask.max() >= self._classes:
                raise ValueError(f"the mask of {name} has an unknown class")
        return mask

    def close(self) -> None:
        """Close the file."""
        self._archive.close()

    def _only_background(self) -> bool:
        names = self._archive.namelist()
        if any(name.endswith(".logits") for name in names):
            return False
        with self._reading():
            masks = (io.BytesIO(self._read_member(name)) for name in names if name.endswith(".png"))
            return not any(Image.open(mask).getbbox() for mask in masks)

    def _read_member(self, name: str, limit: int = 2 * MAX_PIXELS) -> bytes:
        with self._archive.open(name) as file:
            return file.read(limit)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PidnetError(f"cannot read {self._path}: {error.strerror or error}") from error
        except _DAMAGED as error:
            raise PidnetError(
                f"{self._path} is not a saved baseline, or is damaged ({summary(error)})"
            ) from error
