"""The output folder: what each input's files are called, and writing them."""

import html
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from PIL import Image, PngImagePlugin

from pidnet_deploy.card import Card
from pidnet_deploy.files import output_folder, write_bytes
from pidnet_deploy.images import encoded, palette_image
from pidnet_deploy.prediction.sources import Source
from pidnet_deploy.result import Result

# A mask has its image's own stem, as people's labels do, so ours are marked inside.
_MARK = "pidnet-predict"
_MARK_WITHIN = 1024  # bytes
_OVERLAYS = ".overlay.jpg", ".overlay.mp4"


class Outputs:
    """Replaces its own earlier files, and never any other."""

    def __init__(self, folder: object) -> None:
        self.folder = output_folder(folder)
        self._real = self.folder.resolve()
        self._info = PngImagePlugin.PngInfo()
        self._info.add_text("Software", _MARK)

    def made(self, file: Path) -> bool:
        """Say whether a file is the output of an earlier run into this folder."""
        inside = file.resolve().is_relative_to(self._real)
        return inside and (file.name.endswith(_OVERLAYS) or _is_marked(file))

    def stems(self, sources: Sequence[Source]) -> list[Path]:
        """Return the start of each input's file names, in the shortest form that is its own."""
        files = [os.path.abspath(source.place) for source in sources if not source.live]
        inputs = {*map(os.path.realpath, files)}
        input_folders = {*map(os.path.dirname, inputs)}
        top = os.path.commonpath([*map(os.path.dirname, files)] or ["/"])
        forms = []
        for source in sources:
            whole = source.relative if source.live else Path(os.path.relpath(source.place, top))
            forms.append((source.relative.with_suffix(""), whole.with_suffix(""), whole))
        users = Counter((n, _key(form)) for row in forms for n, form in enumerate(row))
        taken: set[str] = set()

        def candidates(row: tuple[Path, ...]) -> Iterator[Path]:
            yield from (form for n, form in enumerate(row) if users[n, _key(form)] == 1)
            yield from (Path(f"{row[-1]}-{n}") for n in count(2))

        def free(source: Source, stem: Path) -> bool:
            if _key(stem) in taken:
                return False
            mask, overlay = (os.path.realpath(f) for f in self.files(source, self.folder / stem))
            if source.kind != "image":
                return mask not in input_folders and overlay not in inputs
            ours = not os.path.exists(mask) or _is_marked(Path(mask))
            return ours and inputs.isdisjoint((mask, overlay))

        stems = []
        for source, row in zip(sources, forms, strict=True):
            stem = next(form for form in candidates(row) if free(source, form))
            taken.add(_key(stem))
            stems.append(self.folder / stem)
        return stems

    @staticmethod
    def files(source: Source, stem: Path) -> tuple[Path, Path]:
        """Return where the mask (for a video, a folder of them) and the overlay go."""
        if source.kind == "image":
            return Path(f"{stem}.png"), Path(f"{stem}{_OVERLAYS[0]}")
        return Path(f"{stem}.masks"), Path(f"{stem}{_OVERLAYS[1]}")

    def write_mask(self, result: Result, path: Path) -> None:
        """Write class ids as a PNG that shows them in colour."""
        image = palette_image(result.mask, result.card.palette)
        data = encoded(
            image, "PNG", bits=8, compress_level=1, compress_type=zlib.Z_RLE, pnginfo=self._info
        )
        write_bytes(path, data, sync=False)

    def write_overlay(self, result: Result, path: Path) -> None:
        """Write the picture that is for people."""
        data = encoded(Image.fromarray(result.overlay()), "JPEG", quality=90)
        write_bytes(path, data, sync=False)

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
            f'<svg id="{_MARK}" xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif"'
            f' font-size="14"><rect width="100%" height="100%" fill="white"/>'
            f"{''.join(rows)}</svg>\n"
        )
        paths = (self.folder / f"legend{f'-{n}' * (n > 1)}.svg" for n in count(1))
        path = next(path for path in paths if not os.path.lexists(path) or _is_marked(path))
        write_bytes(path, page.encode())
        return path

    def drop_frames(self, folder: Path) -> None:
        """Remove an earlier run's masks, which a shorter run would leave among its own."""
        for file in folder.glob("*.png"):
            if re.fullmatch("[0-9]+", file.stem) and _is_marked(file):
                with suppress(OSError):  # the write that follows will say why
                    file.unlink()


def _key(stem: Path) -> str:
    return str(stem).casefold()  # some file systems ignore case


def _is_marked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _MARK.encode() in file.read(_MARK_WITHIN)
    return False
