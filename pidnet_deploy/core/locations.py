"""Where files were last seen on this machine, by their hashes.

A card names its source without a path, because users pass cards on. The path is kept here.
"""

import os
from contextlib import suppress
from pathlib import Path

from pidnet_deploy.core import cache
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import sha256, write_bytes

_MOST = 8  # copies of one file


def remember(key: str, file: Path) -> None:
    """Note a file's place. Without a writable cache, later commands ask for the file."""
    known, place = recall(key), file.resolve()
    if known[:1] != [place]:
        places = [*dict.fromkeys([place, *known])][:_MOST]
        with suppress(PidnetError):
            write_bytes(_record(key), b"\0".join(map(os.fsencode, places)), sync=False)


def recall(key: str) -> list[Path]:
    """List the places, the latest first. The file may since have gone or changed."""
    with suppress(OSError):
        return [Path(os.fsdecode(place)) for place in _record(key).read_bytes().split(b"\0")]
    return []


def _record(key: str) -> Path:
    return cache.folder() / "locations" / sha256(key.encode())[:32]
