"""An index in the cache, from a file's hash to its paths on this machine.

Cards hold no paths, because users share them. So a card's source file is looked up here.
"""

import os
from contextlib import suppress
from pathlib import Path

from pidnet_deploy.core import cache
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import sha256, write_bytes

_MOST_PATHS = 8  # copies of one file


def record(key: str, file: Path) -> None:
    """Record a file's path. Without a writable cache, later commands ask for the file."""
    known, path = lookup(key), file.resolve()
    if known[:1] != [path]:
        paths = [*dict.fromkeys([path, *known])][:_MOST_PATHS]
        with suppress(PidnetError):
            write_bytes(_index_file(key), b"\0".join(map(os.fsencode, paths)), sync=False)


def lookup(key: str) -> list[Path]:
    """List the recorded paths, the latest first. The file may since have gone or changed."""
    with suppress(OSError):
        return [Path(os.fsdecode(path)) for path in _index_file(key).read_bytes().split(b"\0")]
    return []


def _index_file(key: str) -> Path:
    return cache.folder() / "locations" / sha256(key.encode())[:32]
