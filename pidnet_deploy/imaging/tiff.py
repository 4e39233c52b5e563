"""TIFF files that Pillow cannot read, or misreads, such as most GeoTIFFs. tifffile reads them."""

import io
import logging
import os
from importlib.util import find_spec
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from pidnet_deploy.core.errors import PidnetError, install_hint
from pidnet_deploy.core.limits import MAX_PIXELS

_BITS, _PHOTOMETRIC, _BANDS, _PLANAR, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 258, 262, 277, 284, 338, 339
_COMPRESSION, _ORIENTATION = 259, 274
_OFFSETS_AND_LENGTHS = (273, 279), (324, 325)  # of strips, and of tiles
_MAX_BYTES = 32 * MAX_PIXELS  # of all bands
_reported_folders: set[Path] = set()
_log = logging.getLogger(__name__)
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # a damaged file gets one error


class TiffHeader(ImageFile.ImageFile):
    """The size of a TIFF that Pillow cannot open. Only `read_bands` gives its pixels."""

    format = "TIFF"

    def _open(self) -> None:
        from tifffile import TiffFile

        with TiffFile(self.fp) as file:  # type: ignore[arg-type]
            if not file.pages:
                raise OSError("it is cut off or damaged")
            self._size = file.pages.first.imagewidth, file.pages.first.imagelength
        self._mode = "RGB"

    def load(self) -> Any:
        raise OSError("its bands can be read only as a photo")


def is_tiff(path: Path) -> bool:
    """Say whether a file starts as a TIFF or a BigTIFF does."""
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def depth(image: Image.Image) -> int | None:
    """Return the bits of a TIFF's samples, or None for any other image."""
    return int(np.max(image.tag_v2.get(_BITS, 1))) if hasattr(image, "tag_v2") else None


def check_whole(image: Image.Image, path: Path) -> None:
    """Refuse a TIFF whose pixels go past its end, before libtiff prints its own complaint."""
    tags, file = getattr(image, "tag_v2", {}), getattr(image, "fp", None)
    if not file or tags.get(_COMPRESSION, 1) == 1:  # which libtiff does not read
        return
    position, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(position)
    for offsets, lengths in _OFFSETS_AND_LENGTHS:
        if max(map(add, tags.get(offsets, ()), tags.get(lengths, ())), default=0) > size:
            raise PidnetError(f"{path} is cut off")


def needs_tifffile(image: Image.Image) -> bool:
    """Pillow drops bands of grey files, divides by a fourth band, and misreads separate planes.

    It also has to decode 16-bit colour twice, so plain files of that kind go to tifffile too.
    """
    tags = getattr(image, "tag_v2", {})
    bands, bits = tags.get(_BANDS, 1), depth(image) or 8
    if bands < 3 or image.mode == "CMYK":
        return isinstance(image, TiffHeader) or (bits, tags.get(_SAMPLE_FORMAT)) == (16, (2,))
    plain = tags.get(_COMPRESSION, 1) == tags.get(_ORIENTATION, 1) == 1
    if plain and (bands, bits, tags.get(_PHOTOMETRIC)) == (3, 16, 2):
        return True
    in_planes = tags.get(_PLANAR) == 2 and (bands > 3 or bits > 8)
    return bool(in_planes or tags.get(_PHOTOMETRIC) == 1 or 1 in tags.get(_EXTRA_SAMPLES, ()))


def read_bands(path: Path, data: bytes | None = None) -> NDArray[Any]:
    """Return the first three bands, or a grey image's one, as uint8 or uint16."""
    from tifffile import TiffFile

    with TiffFile(path if data is None else io.BytesIO(data)) as file:
        page = file.pages.first
        starts, lengths = page.dataoffsets, page.databytecounts
        if (
            not 0 < len(starts) == len(lengths)
            or np.add(starts, lengths).max() > file.filehandle.size
        ):
            raise PidnetError(f"{path} is cut off")  # tifffile would pad it
        if page.dtype not in (np.uint8, np.uint16, np.int16) or page.photometric not in (1, 2):
            raise PidnetError(f"{path} is not grey or RGB in 8 or 16 bits; save it so")
        turned = page.tags.valueof(_ORIENTATION, 1) != 1
        if page.nbytes > _MAX_BYTES or page.imagedepth > 1 or turned:
            raise PidnetError(f"{path} has too many bands, or is turned; save three, upright")
        try:
            planes, _, height, width, interleaved = page.shaped
            values = page.asarray().reshape(planes, height, width, interleaved)
        except (ValueError, ImportError, RuntimeError) as error:
            if find_spec("imagecodecs") or "imagecodecs" not in str(error):
                raise ValueError(error) from error
            raise PidnetError(f"the compression of {path} needs {install_hint('tiff')}") from error
    report_extra_bands(bands := planes * interleaved, path)
    values = values.transpose(1, 2, 0, 3).reshape(height, width, bands)[
        ..., : 3 if bands > 2 else 1
    ]
    if values.dtype == np.int16 and values.min() < 0:
        raise PidnetError(f"{path} has negative samples; save it as unsigned")
    return values.astype(np.uint16) if values.dtype == np.int16 else values


def band_count(image: Image.Image) -> int:
    """Count a TIFF's bands. Any other file, and CMYK, counts as one."""
    return 1 if image.mode == "CMYK" else getattr(image, "tag_v2", {}).get(_BANDS, 1)


def report_extra_bands(bands: int, path: Path) -> None:
    """In a TIFF, a fourth band is often near infrared, whatever the file calls it."""
    if bands > 3 and path.parent not in _reported_folders:
        _reported_folders.add(path.parent)
        _log.warning(
            "%s has %d bands. In it and in others like it, only the first three are used, as red,"
            " green and blue",
            path,
            bands,
        )
