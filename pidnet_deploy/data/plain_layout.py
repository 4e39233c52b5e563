"""Writing a data set in the plain layout: upright images, masks of ids, and classes.txt."""

import csv
import io
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from PIL import Image, ImageOps

from pidnet_deploy.artifacts.class_files import read_table
from pidnet_deploy.artifacts.classes import Classes, are_numbers
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import output_folder, read_bytes, write_bytes
from pidnet_deploy.core.parallel import parallel_map
from pidnet_deploy.core.progress import bar
from pidnet_deploy.core.workers import usable_cores
from pidnet_deploy.data.dataset import Sample
from pidnet_deploy.data.orientation import Photo
from pidnet_deploy.data.summary import Survey
from pidnet_deploy.imaging.images import encode_image, open_image

_VOID_ID = 255


def check_output(path: object) -> Path:
    """Refuse a folder that holds anything, before the work starts."""
    out = output_folder(path)
    with suppress(OSError):
        if any(out.iterdir()):
            raise PidnetError(f"{out} is not empty; choose another -o")
    return out


def write_plain(survey: Survey, out: Path, progress: bool) -> None:
    """Convert every split. The folder appears once it is whole."""
    reader = survey.reader
    if reader and len(reader.classes) > _VOID_ID:
        raise PidnetError(
            f"the plain layout keeps {_VOID_ID} for void, so it holds {_VOID_ID} classes"
        )
    jobs = [
        (split.split or "train", stem, sample)
        for split in survey.splits
        for stem, sample in zip(_stems(split.samples), split.samples, strict=True)
    ]
    with _new_folder(out) as folder:

        def convert(job: tuple[str, str, Sample]) -> None:
            split, stem, sample = job
            suffix, data = _upright_image(sample.image)
            write_bytes(folder / "images" / split / f"{stem}{suffix}", data, sync=False)
            if reader and sample.annotation:
                mask = Image.fromarray(reader.read(sample).astype(np.uint8))  # VOID wraps to 255
                png = encode_image(mask, "PNG")
                write_bytes(folder / "masks" / split / f"{stem}.png", png, sync=False)

        results = parallel_map(convert, jobs, usable_cores())
        for _ in bar("Converting", progress, results, total=len(jobs), unit="image"):
            pass
        if reader:
            _write_classes(reader.classes, folder / "classes.txt")


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(mkdtemp(".partial", f".{target.name[:64]}.", target.parent))
        try:
            (folder := scratch / "data").mkdir()  # with the user's own permissions
            yield folder
            folder.replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise PidnetError(f"cannot write {out}: {error.strerror}") from error


def _stems(samples: Sequence[Sample]) -> list[str]:
    """Keep each image's name. Namesakes get their folders in front, and then a number."""
    images = [Path(os.path.abspath(sample.image)) for sample in samples]
    uses = Counter(image.stem.casefold() for image in images)
    common = len(Path(os.path.commonpath([image.parent for image in images])).parts)
    stems, taken = [], {stem for stem, count in uses.items() if count == 1}
    for image in images:
        stem = base = image.stem
        if uses[stem.casefold()] > 1:
            stem = base = "_".join([*image.parts[common:-1], image.stem])
            for number in range(2, len(images) + 2):
                if stem.casefold() not in taken:
                    break
                stem = f"{base}_{number}"
        taken.add(stem.casefold())
        stems.append(stem)
    return stems


def _upright_image(path: Path) -> tuple[str, bytes]:
    """Return a suffix and a file. A turned photo becomes a PNG, so that it loses nothing."""
    if Photo.read(path).orientation == 1:
        return path.suffix, read_bytes(path)
    with open_image(path) as image:
        turned = ImageOps.exif_transpose(image)
        turned = turned.convert("RGB") if turned.mode == "CMYK" else turned
        return ".png", encode_image(turned, "PNG", compress_level=3, exif=b"")


def _write_classes(classes: Classes, path: Path) -> None:
    """Write name,r,g,b lines, or a table with a header if a name would be misread among those."""
    rows = [
        [name] if are_numbers([*classes]) else [name, *colour] for name, colour in classes.items()
    ]
    write_bytes(path, "".join(f"{','.join(map(str, row))}\n" for row in rows).encode())
    with suppress(PidnetError):
        if read_table(path).names == [*classes]:
            return
    table = [[name, n, *colour] for n, (name, colour) in enumerate(classes.items())]
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(
        [["name", "id", *"rgb"], *table]
    )
    write_bytes(path, text.getvalue().encode())
