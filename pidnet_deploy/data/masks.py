"""Annotations that are stored as mask images, one for each photo."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import read_bytes, sha256
from pidnet_deploy.core.limits import MAX_MASK_VALUE
from pidnet_deploy.data.dataset import Sample
from pidnet_deploy.data.folders import files_in
from pidnet_deploy.data.options import Orientation
from pidnet_deploy.data.orientation import Photo, exif_orientation, opens_upright, upright
from pidnet_deploy.data.raster import GREY, Raster
from pidnet_deploy.imaging.images import open_image

_IMAGE_ENDING = re.compile(r"_leftImg8bit$")
_DARKEST_SHOWN = 32  # a level of grey
_MASK_ENDINGS = ("_gtFine_labelIds", "_gtFine_labelTrainIds", "", "_L", "_mask")


@dataclass(frozen=True)
class MaskFile:
    """An `Annotation` in an image file, whose pixels are class ids or class colours."""

    path: Path

    def decode(self, photo: Photo, orientation: Orientation | None) -> Raster:
        """Decode the file, and turn it as its photo is turned."""
        with open_image(self.path) as image:
            own, raster = exif_orientation(image), self._raster(image)
            values = upright(raster.values, 1 if opens_upright(image) else own)
        either_fits = photo.orientation in (2, 3, 4) or photo.size[0] == photo.size[1]
        if own == 1 and photo.orientation != 1 and either_fits:
            turned = upright(values, photo.orientation)
            if orientation is None and not np.array_equal(turned, values):
                raise PidnetError(
                    f"{photo.path} is turned by its EXIF orientation, and its mask {self.path} has"
                    " none. Pass --mask-orientation upright if the masks were drawn on the photos"
                    " as a viewer shows them, or stored if on their pixels as stored"
                )
            values = turned if orientation == "stored" else values
        return raster._replace(values=photo.fit(values, f"the mask {self.path}"))

    def sha256(self) -> str:
        """Hash the file."""
        return sha256(read_bytes(self.path))

    def _without_transparency(self, pixels: NDArray[np.uint8]) -> Image.Image:
        """Make what is transparent black, whichever colour lies hidden there."""
        colours, drawn = pixels[..., :3], pixels[..., 3] > 0
        if not np.ptp(colours, (0, 1)).any():  # only its transparency was drawn
            alpha = pixels[..., 3]  # with more than two levels, they are ids or shades
            return Image.fromarray(drawn if len(np.unique(alpha[drawn])) == 1 else alpha)
        if not drawn.all() and not colours[drawn].any(1).all():
            raise PidnetError(
                f"the mask {self.path} has both black and transparent pixels, and either could be"
                " the background; save it with no transparency"
            )
        return Image.fromarray(colours * drawn[..., None])

    def _raster(self, image: Image.Image) -> Raster:
        lossy, palette = image.format == "JPEG", None
        if image.mode in ("RGBA", "LA") and np.ptp(np.asarray(image.getchannel("A"))):
            image = self._without_transparency(np.array(image.convert("RGBA")))
        if image.mode in ("RGB", "RGBA", "CMYK"):
            red, green, blue = (np.asarray(band) for band in image.convert("RGB").split())
            if np.array_equal(red, green) and np.array_equal(red, blue):
                return Raster(red, lossy=lossy)
            colours = red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
            return Raster(colours, coloured=True, lossy=lossy)
        if image.mode in ("P", "PA"):
            entries, stored = np.zeros(768, np.int32), image.getpalette() or []
            entries[: len(stored)] = stored
            palette = entries[::3] << 16 | entries[1::3] << 8 | entries[2::3]
        band = image.getchannel(0) if image.mode in ("LA", "PA") else image
        ids = np.asarray(band.convert("L") if band.mode == "1" else band)
        if palette is not None and _holds_ids(palette[Raster(ids).present()]):
            return Raster((palette & 255).astype(np.uint8)[ids])
        if ids.dtype != np.uint8:
            if not (ids.min() >= 0 and ids.max() <= MAX_MASK_VALUE) or (ids % 1).any():
                raise PidnetError(
                    f"the mask {self.path} has values that are not whole numbers from 0 to"
                    f" {MAX_MASK_VALUE}"
                )
            ids = ids.astype(np.uint16)
        return Raster(ids, palette=palette, lossy=lossy)


def _holds_ids(colours: NDArray[np.int32]) -> bool:
    """Say whether a palette's colours are greys too dark to be meant for the eye.

    Programs that shrink PNG files store a grey mask of ids in that way.
    """
    levels = colours[colours != 255 * GREY] / GREY
    return bool(levels.any() and (levels < _DARKEST_SHOWN).all() and not (levels % 1).any())


def looks_like_a_mask(file: Path) -> bool:
    """Say whether an image has one channel and few distinct values."""
    with open_image(file) as image:
        return image.mode in ("L", "P") and image.getcolors(40) is not None


def masks_by_stem(folder: Path) -> dict[str, Path]:
    """Index a folder's masks by `relative_stem`."""
    masks: dict[str, Path] = {}
    for mask in files_in(folder):
        if masks.setdefault(stem := relative_stem(mask, folder), mask) != mask:
            raise PidnetError(f"both {masks[stem]} and {mask} could be one image's mask")
    return masks


def relative_stem(file: Path, folder: Path) -> str:
    """Return a file's path in a folder, in one letter case and without its suffix."""
    return "/".join([*file.parts[len(folder.parts) : -1], file.stem]).casefold()


def pair_with_masks(
    folder: Path, mask_folder: Path, images: Iterable[Path] | None = None
) -> list[Sample]:
    """Match each image in `folder`, or only `images`, to the mask with the same relative name.

    The masks' names may have an ending, such as `_label`, which is then the same for all.
    """
    masks, samples = masks_by_stem(mask_folder), list[Sample]()
    endings = [ending.casefold() for ending in _MASK_ENDINGS]
    for image in files_in(folder) if images is None else images:
        stem = relative_stem(image.with_stem(_IMAGE_ENDING.sub("", image.stem) or "_"), folder)
        if not samples and not any(stem + ending in masks for ending in endings):
            endings += _find_ending(stem, masks, image)
        names = [*(stem + ending for ending in endings), stem + image.suffix.casefold()]
        if (match := next((masks[name] for name in names if name in masks), None)) is None:
            raise PidnetError(f"{image} has no mask in {mask_folder}")
        samples.append(Sample(image, MaskFile(match)))
    return samples


def _find_ending(stem: str, masks: dict[str, Path], image: Path) -> list[str]:
    """Find the word that follows an image's name in its mask's. A number is another image's."""
    found = [
        name for name in masks if re.fullmatch(rf"{re.escape(stem)}[_.\- ]\d?[a-z][^/]*", name)
    ]
    if len(found) > 1:
        raise PidnetError(f"both {masks[found[0]]} and {masks[found[1]]} could be {image}'s mask")
    return [name.removeprefix(stem) for name in found]
