"""The output folder: what each input's files are called, and writing them."""

import html
import os
import re
import secrets
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from PIL import Image, PngImagePlugin

from pidnet_deploy.card import Card
from pidnet_deploy.files import output_folder, sha256, write_bytes
from pidnet_deploy.images import encoded, palette_image
from pidnet_deploy.prediction.sources import Source
from pidnet_deploy.result import Result

# Every file that we write is marked inside, with a hash of its input's path.
_MARK = "pidnet-predict"
_MARKED = re.compile(rf"{_MARK} [0-9a-f]{{16}}".encode())
_MARK_WITHIN = 1024  # bytes of either end
_OVERLAYS = ".overlay.jpg", ".overlay.mp4"
_LONGEST_STEM = 200  # bytes, which leaves room for the endings


class Target(NamedTuple):
    """Where one input's results go."""

    source: Source
    mask: Path  # for a video, a folder of them
    overlay: Path
    mark: str

    @classmethod
    def at(cls, source: Source, stem: Path) -> "Target":
        """Name an input's files."""
        mask, overlay = (
            (".png", _OVERLAYS[0]) if source.kind == "image" else (".masks", _OVERLAYS[1])
        )
        # A live source never gives the same frames again, so nothing may replace its recording.
        mark = _mark(secrets.token_hex() if source.live else os.path.abspath(source.place))
        return cls(source, Path(f"{stem}{mask}"), Path(f"{stem}{overlay}"), mark)

    def is_free(self) -> bool:
        """Say whether all that writing would replace came from this same input."""
        masks = (
            self.mask.glob("*.png")
            if self.source.kind != "image" and self.mask.is_dir()
            else [self.mask]
        )
        return all(
            _mark_in(file) == self.mark for file in (*masks, self.overlay) if os.path.lexists(file)
        )

    def write_mask(self, result: Result, frame: int | None = None) -> None:
        """Write class ids as a PNG that shows them in colour."""
        image, info = palette_image(result.mask, result.card.palette), PngImagePlugin.PngInfo()
        info.add_text("Software", self.mark)
        data = encoded(
            image, "PNG", bits=8, compress_level=1, compress_type=zlib.Z_RLE, pnginfo=info
        )
        write_bytes(self.mask if frame is None else self.mask / f"{frame:06}.png", data, sync=False)

    def write_overlay(self, result: Result) -> None:
        """Write the picture that is for people."""
        data = encoded(Image.fromarray(result.overlay()), "JPEG", quality=90, comment=self.mark)
        write_bytes(self.overlay, data, sync=False)

    def drop_frames(self) -> None:
        """Remove an earlier run's masks, which a shorter run would leave among its own."""
        for file in self.mask.glob("*.png"):
            with suppress(OSError):  # the write that follows will say why
                file.unlink()


def is_output(file: Path) -> bool:
    """Say whether a file is a mask or an overlay of ours."""
    return file.name.endswith((".png", *_OVERLAYS)) and _mark_in(file) is not None


class Outputs:
    """Replaces only the earlier results of the same input."""

    def __init__(self, folder: object) -> None:
        self.folder = output_folder(folder)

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
            for stem in chain(own, (Path(f"{row[-1]}-{n}") for n in count(2))):
                target = Target.at(source, self.folder / stem)
                places = map(os.path.realpath, (target.mask, target.overlay))
                if _key(stem) not in taken and inputs.isdisjoint(places) and target.is_free():
                    break
            taken.add(_key(stem))
            targets.append(target)
        return targets

    def write_legend(self, card: Card) -> Path:
        """Write each class's id, colour and name."""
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
        paths = (self.folder / f"legend{f'-{n}' * (n > 1)}.svg" for n in count(1))
        path = next(path for path in paths if not os.path.lexists(path) or _mark_in(path))
        write_bytes(path, page.encode())
        return path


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
