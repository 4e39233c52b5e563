"""Listing folders in a fixed order, without hidden files."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.imaging.images import SUFFIXES


def files_in(
    folder: Path, suffixes: Collection[str] = SUFFIXES, _visited: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Yield the files in and below a folder that have these suffixes; by default, the images."""
    if (real := folder.resolve()) in _visited:  # a symbolic link to a parent folder
        return
    for entry in _entries(folder):
        path = folder / entry.name
        if entry.is_dir():
            yield from files_in(path, suffixes, (*_visited, real))
        elif path.suffix.lower() in suffixes:
            yield path


def files_directly_in(folder: Path, suffix: str) -> list[Path]:
    """List a folder's own files that have this suffix, in any letter case."""
    entries = _entries(folder)
    return [folder / e.name for e in entries if e.name.lower().endswith(suffix) and e.is_file()]


def files_named(folder: Path, names: Collection[str]) -> list[Path]:
    """List a folder's own files that have one of these lower-case names, in any letter case."""
    entries = _entries(folder) if folder.is_dir() else []
    return [folder / e.name for e in entries if e.name.lower() in names and e.is_file()]


def subfolders(folder: Path) -> list[Path]:
    """List the folders directly in another."""
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir()]


def subfolder(folder: Path, relative: str) -> Path | None:
    """Find a folder inside another, ignoring letter case."""
    for name in relative.split("/"):
        entries = _entries(folder) if folder.is_dir() else []
        matches = [e.name for e in entries if e.name.lower() == name.lower() and e.is_dir()]
        if not matches:
            return None
        folder = folder / matches[0]
    return folder


def class_folders(root: Path) -> dict[str, list[Path]]:
    """Return each class's images, in a classification data set with a folder for each class."""
    folders = {e.name: [*files_in(root / e.name)] for e in _entries(root) if e.is_dir()}
    if not any(folders.values()):
        raise PidnetError(f"{root} must hold a folder of images for each class")
    return folders


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        visible = (e for e in os.scandir(folder) if not e.name.startswith((".", "__MACOSX")))
        return sorted(visible, key=lambda entry: entry.name)
    except OSError as error:
        raise PidnetError(f"cannot read {folder}: {error.strerror}") from error
