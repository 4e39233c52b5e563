"""The output folder: what each input's files are called, and writing them."""

import hashlib
import html
import os
import re
import secrets
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from PIL import Image, PngImagePlugin

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.core.files import sha256, write_bytes
from pidnet_deploy.imaging.images import Pixels, encoded, palette_image, to_pixels
from pidnet_deploy.prediction.sources import Source
from pidnet_deploy.runtime.result import Result
from pidnet_deploy.runtime.segmenter import Segmenter

# Every file that we write is marked inside, with a hash of its input's path and contents and of the
# model. The name of its legend follows.
_MARK = "pidnet-predict"
_MARKED = re.compile(rf"{_MARK} [0-9a-f]{{16}}".encode())
_MARK_WITHIN = 1024  # bytes of either end
_OVERLAYS = ".overlay.jpg", ".overlay.mp4"
_BLOCK_BYTES, _MOST_BLOCKS = 2**20, 256
_LONGEST_STEM = 200  # bytes, which leaves room for the endings


class Origin:
    """One input and the model that segments it."""

    def __init__(self, source: Source, model: str, legend: str) -> None:
        self.source, self.legend, self._model = source, legend, model

    @cached_property
    def mark(self) -> str:
        """Return the text that its files are marked with. The first call reads the input."""
        if self.source.live:  # it never gives the same frames again
            return _mark(secrets.token_hex())
        return _mark(f"{os.path.abspath(self.source.place)} {self._model} {self._contents()}")

    def _contents(self) -> str:
        """Hash the input, or of a long video evenly spaced parts."""
        digest = hashlib.sha256()
        if not os.path.isfile(self.source.place):  # a pipe can be read only once
            return secrets.token_hex()
        with suppress(OSError), open(self.source.place, "rb") as file:  # decoding will say why
            size = file.seek(0, os.SEEK_END)
            digest.update(str(size).encode())
            for start in range(0, size, max(_BLOCK_BYTES, size // _MOST_BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
        return digest.hexdigest()


class Target(NamedTuple):
    """Where one input's results go."""

    origin: Origin
    mask: Path  # for a video, a folder of them
    overlay: Path

    @classmethod
    def at(cls, origin: Origin, stem: Path) -> "Target":
        """Name an input's files."""
        image = origin.source.kind == "image"
        mask, overlay = (".png", _OVERLAYS[0]) if image else (".masks", _OVERLAYS[1])
        return cls(origin, Path(f"{stem}{mask}"), Path(f"{stem}{overlay}"))

    @property
    def source(self) -> Source:
        """Return the input."""
        return self.origin.source

    @property
    def comment(self) -> str:
        """Return the text that goes inside each file."""
        return f"{self.origin.mark}, {self.origin.legend}"

    def read_image(self) -> Pixels:
        """Decode an image, and take its mark now, before a camera can replace the file."""
        _ = self.origin.mark
        return to_pixels(self.source.place)

    def is_free(self) -> bool:
        """Say whether all that writing would replace came from this same input and model."""
        masks = (
            self.mask.glob("*.png")
            if self.source.kind != "image" and self.mask.is_dir()
            else [self.mask]
        )
        return all(
            _mark_in(file) == self.origin.mark
            for file in (*masks, self.overlay)
            if os.path.lexists(file)
        )

    def write_mask(self, result: Result, frame: int | None = None) -> None:
        """Write class ids as a PNG that shows them in colour."""
        image, info = palette_image(result.mask, result.card.palette), PngImagePlugin.PngInfo()
        info.add_text("Software", self.comment)
        data = encoded(
            image, "PNG", bits=8, compress_level=1, compress_type=zlib.Z_RLE, pnginfo=info
        )
        write_bytes(self.mask if frame is None else self.mask / f"{frame:06}.png", data, sync=False)

    def write_overlay(self, result: Result) -> None:
        """Write the picture that is for people."""
        data = encoded(Image.fromarray(result.overlay()), "JPEG", quality=90, comment=self.comment)
        write_bytes(self.overlay, data, sync=False)


def is_output(file: Path) -> bool:
    """Say whether a file is a mask or an overlay of ours."""
    return file.name.endswith((".png", *_OVERLAYS)) and _mark_in(file) is not None


class Outputs:
    """Replaces only the earlier results of the same input and model."""

    def __init__(self, folder: Path, segmenter: Segmenter) -> None:
        self.folder, card = folder, segmenter.card
        used = segmenter.sha256, segmenter.precision, segmenter.size, card.classes, card.palette
        self._model = sha256(repr(used).encode())
        self._legend_page, self._legend_written = _legend(card), False
        paths = (folder / f"legend{f'-{n}' * (n > 1)}.svg" for n in count(1))
        self.legend = next(path for path in paths if _is_free_for(path, self._legend_page))

    def targets(self, sources: Sequence[Source]) -> list[Target]:
        """Name each input's files, in the shortest form that is its own."""
        files = [os.path.abspath(source.place) for source in sources if not source.live]
        inputs = {*map(os.path.realpath, files)}
        inputs |= {*map(os.path.dirname, inputs)}
        top = os.path.commonpath([*map(os.path.dirname, files)] or ["/"])
        forms = []
        for source in sources:
            whole = source.relative if source.live else Path(os.path.relpath(source.place, top))
            stems = source.relative.with_suffix(""), whole.with_suffix(""), whole
            forms.append([*map(_shortened, stems)])
        users = Counter((n, _key(form)) for row in forms for n, form in enumerate(row))
        taken: set[str] = set()
        targets = []
        for source, row in zip(sources, forms, strict=True):
            own = (form for n, form in enumerate(row) if users[n, _key(form)] == 1)
            origin = Origin(source, self._model, self.legend.name)
            for stem in chain(own, (Path(f"{row[-1]}-{n}") for n in count(2))):
                target = Target.at(origin, self.folder / stem)
                places = map(os.path.realpath, (target.mask, target.overlay))
                if _key(stem) not in taken and inputs.isdisjoint(places) and target.is_free():
                    break
            taken.add(_key(stem))
            targets.append(target)
        return targets

    def write_legend(self) -> None:
        """Write the legend, once. Masks with other classes keep the one that they have."""
        if not self._legend_written:
            self._legend_written = True
            write_bytes(self.legend, self._legend_page)


def _legend(card: Card) -> bytes:
    """Draw each class's id, colour and name."""
    rows = []
    for n, (name, colour) in enumerate(zip(card.classes, card.palette, strict=True)):
        text = html.escape("".join(letter if letter.isprintable() else " " for letter in name))
        rows.append(
            f'<rect x="8" y="{8 + 24 * n}" width="28" height="18" fill="rgb{colour}"/>'
            f'<text x="44" y="{22 + 24 * n}">{n}: {text}</text>'
        )
    size = f'width="{100 + 14 * max(map(len, card.classes))}" height="{10 + 24 * len(rows)}"'
    page = (
        f'<svg class="{_mark("")}" xmlns="http://www.w3.org/2000/svg" {size}'
        f' font-family="sans-serif" font-size="14">'
        f'<rect width="100%" height="100%" fill="white"/>'
        f"{''.join(rows)}</svg>\n"
    )
    return page.encode()


def _is_free_for(path: Path, data: bytes) -> bool:
    with suppress(OSError):
        return path.is_file() and path.read_bytes() == data if os.path.lexists(path) else True
    return False


def _shortened(stem: Path) -> Path:
    return stem.with_name(os.fsdecode(os.fsencode(stem.name)[:_LONGEST_STEM]))


def _key(stem: Path) -> str:
    return str(stem).casefold()  # some file systems ignore case


def _mark(origin: str) -> str:
    return f"{_MARK} {sha256(os.fsencode(origin))[:16]}"


def _mark_in(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        start = file.read(_MARK_WITHIN)
        file.seek(max(file.seek(0, os.SEEK_END) - _MARK_WITHIN, 0))
        if found := _MARKED.search(start + file.read()):
            return found[0].decode()
    return None
