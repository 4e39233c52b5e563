"""The output folder: what each input's files are called, and writing them."""

import hashlib
import os
import re
import secrets
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from pathlib import Path

from PIL import Image, PngImagePlugin

from pidnet_deploy.core.files import sha256, write_bytes
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.images import encode_image, palette_image, to_pixels
from pidnet_deploy.prediction.sources import Source
from pidnet_deploy.report import charts
from pidnet_deploy.runtime.result import Result
from pidnet_deploy.runtime.segmenter import Segmenter

# Each output holds a tag: a hash of its input's path, its input's contents and the model. A later
# run overwrites only files whose tag equals its own.
_TAG_PREFIX = "pidnet-predict"
_TAG = re.compile(rf"{_TAG_PREFIX} [0-9a-f]{{16}}".encode())
_TAG_WITHIN = 1024  # bytes of either end of the file
_OVERLAYS = ".overlay.jpg", ".overlay.mp4"
_BLOCK_BYTES, _MAX_BLOCKS = 2**20, 256
_MAX_STEM_BYTES = 200  # which leaves room for the endings


@dataclass
class Target:
    """One input, and the files that its results go to."""

    source: Source
    model_hash: str
    legend_name: str
    stem: Path  # the outputs' path, without their endings

    @property
    def mask(self) -> Path:
        """Return an image's mask, or a video's folder of masks."""
        return Path(f"{self.stem}{'.png' if self.source.kind == 'image' else '.masks'}")

    def mask_file(self, frame: int | None) -> Path:
        """Return the mask of an image, or of a video's frame."""
        return self.mask if frame is None else self.mask / f"{frame:06}.png"

    @property
    def overlay(self) -> Path:
        """Return the overlay image or video."""
        return Path(f"{self.stem}{_OVERLAYS[0] if self.source.kind == 'image' else _OVERLAYS[1]}")

    @cached_property
    def tag(self) -> str:
        """Return the outputs' tag. The first call reads the input."""
        location = self.source.location
        if self.source.live or not os.path.isfile(location):  # it can be read only once
            return _make_tag(secrets.token_hex())
        return _make_tag(f"{os.path.abspath(location)} {self.model_hash} {_sample_hash(location)}")

    @property
    def comment(self) -> str:
        """Return the text that goes inside each file."""
        return f"{self.tag}, {self.legend_name}"

    def read_image(self, bits: int | None) -> Frame:
        """Decode an image. Its tag is computed now, before a camera can replace the file."""
        _ = self.tag
        return Frame.of(to_pixels(self.source.location, bits))

    def may_overwrite(self) -> bool:
        """Say whether every existing file at these paths came from the same input and model."""
        is_folder = self.source.kind != "image" and self.mask.is_dir()
        files = *(self.mask.glob("*.png") if is_folder else [self.mask]), self.overlay
        return all(_read_tag(file) == self.tag for file in files if os.path.lexists(file))

    def write_mask(self, result: Result, frame: int | None = None) -> None:
        """Write the class ids as a palette PNG."""
        image, info = palette_image(result.mask, result.card.palette), PngImagePlugin.PngInfo()
        info.add_text("Software", self.comment)
        data = encode_image(
            image, "PNG", bits=8, compress_level=1, compress_type=zlib.Z_RLE, pnginfo=info
        )
        write_bytes(self.mask_file(frame), data, sync=False)

    def write_overlay(self, result: Result, legend: bool) -> None:
        """Write the image with the mask's colours blended over it."""
        data = encode_image(
            Image.fromarray(result.overlay(legend=legend)), "JPEG", quality=90, comment=self.comment
        )
        write_bytes(self.overlay, data, sync=False)


def is_output(file: Path) -> bool:
    """Say whether a file is a mask or an overlay that `pidnet-predict` wrote."""
    return file.name.endswith((".png", *_OVERLAYS)) and _read_tag(file) is not None


class Outputs:
    """Names the files in an output folder, so that only a rerun's earlier results are replaced."""

    def __init__(self, folder: Path, segmenter: Segmenter, options: object = None) -> None:
        """`options` holds whatever else changes the results."""
        self.folder, card = folder, segmenter.card
        used = segmenter.sha256, segmenter.precision, segmenter.size, card.classes, card.palette
        self._model_hash = sha256(repr((used, segmenter.tile, segmenter.bits, options)).encode())
        self._legend_svg, self._legend_written = charts.legend(card, _make_tag("")), False
        names = chain(["legend.svg"], (f"legend-{n}.svg" for n in count(2)))
        paths = (folder / name for name in names)
        self.legend = next(path for path in paths if _is_absent_or_equal(path, self._legend_svg))

    def targets(self, sources: Sequence[Source]) -> list[Target]:
        """Give each input the shortest name that collides with no input and no other output.

        The choices are its relative path, its path from the inputs' common folder, that path with
        its suffix, and then that with a number.
        """
        files = [os.path.abspath(source.location) for source in sources if not source.live]
        inputs = {*map(os.path.realpath, files)}
        inputs |= {*map(os.path.dirname, inputs)}
        top = os.path.commonpath([*map(os.path.dirname, files)] or ["/"])
        choices = []
        for source in sources:
            whole = source.relative if source.live else Path(os.path.relpath(source.location, top))
            stems = source.relative.with_suffix(""), whole.with_suffix(""), whole
            choices.append([*map(_shortened, stems)])
        uses = Counter((n, _key(stem)) for row in choices for n, stem in enumerate(row))
        taken: set[str] = set()
        targets = []
        for source, row in zip(sources, choices, strict=True):
            unique = (stem for n, stem in enumerate(row) if uses[n, _key(stem)] == 1)
            target = Target(source, self._model_hash, self.legend.name, self.folder)
            for stem in chain(unique, (Path(f"{row[-1]}-{n}") for n in count(2))):
                target.stem = self.folder / stem
                paths = map(os.path.realpath, (target.mask, target.overlay))
                if _key(stem) not in taken and inputs.isdisjoint(paths) and target.may_overwrite():
                    break
            taken.add(_key(stem))
            targets.append(target)
        return targets

    def write_legend(self) -> None:
        """Write the legend, unless this run already has."""
        if not self._legend_written:
            self._legend_written = True
            write_bytes(self.legend, self._legend_svg)


def _is_absent_or_equal(path: Path, data: bytes) -> bool:
    with suppress(OSError):
        return not os.path.lexists(path) or (path.is_file() and path.read_bytes() == data)
    return False


def _shortened(stem: Path) -> Path:
    return stem.with_name(os.fsdecode(os.fsencode(stem.name)[:_MAX_STEM_BYTES]))


def _key(stem: Path) -> str:
    return str(stem).casefold()  # some file systems ignore case


def _sample_hash(path: str) -> str:
    """Hash a file, or evenly spaced blocks of one as large as a long video."""
    digest = hashlib.sha256()
    with suppress(OSError), open(path, "rb") as file:  # decoding will report the error
        size = file.seek(0, os.SEEK_END)
        digest.update(str(size).encode())
        for start in range(0, size, max(_BLOCK_BYTES, size // _MAX_BLOCKS)):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()


def _make_tag(identity: str) -> str:
    return f"{_TAG_PREFIX} {sha256(os.fsencode(identity))[:16]}"


def _read_tag(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        start = file.read(_TAG_WITHIN)
        file.seek(max(file.seek(0, os.SEEK_END) - _TAG_WITHIN, 0))
        if found := _TAG.search(start + file.read()):
            return found[0].decode()
    return None
