"""The PIDNet authors' `SPLIT.lst` files: each line names an image, and optionally its mask."""

import os
import re
from pathlib import Path

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import read_text
from pidnet_deploy.data.dataset import SPLIT_NAMES, Listing, Sample, Split
from pidnet_deploy.data.masks import MaskFile
from pidnet_deploy.imaging.images import SUFFIXES

_IMAGE = rf".+?(?:{'|'.join(map(re.escape, SUFFIXES))})"
_LINE = re.compile(rf'"?({_IMAGE})"?(?:[\s,;]+"?(.+?)"?)?', re.IGNORECASE)


def find_splits(root: Path) -> dict[str | None, Split]:
    """Find the lists. The authors keep data/list/NAME/val.lst for the files in data/NAME."""
    if not root.is_dir():
        return {None: Split(root, _read_list)} if root.suffix.lower() == ".lst" else {}
    splits: dict[str | None, Split] = {}
    for name in SPLIT_NAMES:
        inside = [root / f"{name}.lst", *sorted(root.glob(f"list/*/{name}.lst"))]
        files = [file for file in inside if file.is_file()]
        if len(files) > 1:
            raise PidnetError(f"{root} lists several data sets; pass one list, such as {files[1]}")
        beside = root.resolve().parent / "list" / root.resolve().name / f"{name}.lst"
        if files or beside.is_file():
            splits[name] = Split(files[0] if files else beside, _read_list)
    return splits


def _read_list(file: Path) -> Listing:
    lines = (line.strip(" \t\xa0,;").replace("\\", "/") for line in read_text(file).splitlines())
    rows = []
    for line in filter(None, lines):
        if len(line) > 1024 or not (match := _LINE.fullmatch(line)):
            raise PidnetError(f"{file} has a line that is not 'image mask': {line[:80]!r}")
        rows.append(match.groups())
    if not rows:
        return Listing([])
    if len({mask is None for _, mask in rows}) > 1:
        raise PidnetError(f"{file} gives a mask for some images and not for others")

    # The paths are relative to the first of these folders that holds the first image.
    here = file.resolve().parent
    roots = [file.parent, here.parent.parent / here.name, here.parent.parent, here.parent]
    root = next((root for root in roots if os.path.exists(root / rows[0][0])), file.parent)
    for path in (root / name for row in rows for name in row if name):
        if not os.path.isfile(path):
            raise PidnetError(f"{file} lists {path}, which does not exist")
    return Listing(
        [Sample(root / image, MaskFile(root / mask) if mask else None) for image, mask in rows]
    )
