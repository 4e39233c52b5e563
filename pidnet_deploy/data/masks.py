"""Annotations that are stored as mask images, one for each photo."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import read_bytes, sha256
from pidnet_deploy.data.dataset import Sample
from pidnet_deploy.data.folders import files_in
from pidnet_deploy.imaging.images import open_image

_IMAGE_ENDING = re.compile(r"_leftImg8bit$")
_MASK_ENDINGS = ("_gtFine_labelIds", "_gtFine_labelTrainIds", "", "_L", "_mask")


@dataclass(frozen=True)
class MaskFile:
    """An `Annotation` in an image file, whose pixels are class ids or class colours."""

    path: Path

    def decode(self, *, as_colours: bool = False) -> tuple[NDArray[np.int32], bool]:
        """Decode the file. Grey and palette images give ids, unless colours are asked for."""
        path = self.path
        with open_image(path) as image:
            if image.format == "JPEG":
                raise PidnetError(f"the mask {path} is a JPEG, which alters ids; save masks as PNG")
            if not as_colours and image.mode not in ("RGB", "RGBA", "CMYK"):
                band = image.getchannel(0) if image.mode in ("LA", "PA") else image
                ids = np.asarray(band.convert("L") if band.mode == "1" else band).astype(np.int32)
                if ids.min() < 0 or ids.max() > 0xFFFF:
                    raise PidnetError(f"the mask {path} has values outside 0 to 65535")
                return ids, False
            red, green, blue = np.asarray(image.convert("RGB")).astype(np.int32).transpose(2, 0, 1)
        if not as_colours and np.array_equal(red, green) and np.array_equal(red, blue):
            return red, False
        return red << 16 | green << 8 | blue, True

    def sha256(self) -> str:
        """Hash the file."""
        return sha256(read_bytes(self.path))


def looks_like_a_mask(file: Path) -> bool:
    """Say whether an image has one channel and few distinct values."""
    with open_image(file) as image:
        return image.mode in ("L", "P") and image.getcolors(40) is not None


def pair_with_masks(
    folder: Path, mask_folder: Path, images: Iterable[Path] | None = None
) -> list[Sample]:
    """Match each image in `folder`, or only `images`, to the mask with the same relative name."""
    masks: dict[str, Path] = {}
    for mask in files_in(mask_folder):
        stem = str(mask.relative_to(mask_folder).with_suffix("")).casefold()
        if masks.setdefault(stem, mask) != mask:
            raise PidnetError(f"both {masks[stem]} and {mask} could be one image's mask")
    samples = []
    for image in files_in(folder) if images is None else images:
        stem = _IMAGE_ENDING.sub("", str(image.relative_to(folder).with_suffix("")))
        names = ((stem + ending).casefold() for ending in _MASK_ENDINGS)
        if (match := next((masks[name] for name in names if name in masks), None)) is None:
            raise PidnetError(f"{image} has no mask in {mask_folder}")
        samples.append(Sample(image, MaskFile(match)))
    return samples
