"""The folder for downloads, and a store for results that can be computed again."""

import logging
import os
import struct
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import replacing, sha256

MAX_STORE_BYTES = 2**31
_CHECKSUM = struct.Struct("<I")
_log = logging.getLogger(__name__)


def folder() -> Path:
    """Return `PIDNET_CACHE`, or the platform's usual place."""
    return Path(os.environ.get("PIDNET_CACHE") or user_cache_path("pidnet-deploy"))


@cache
def code_stamp() -> str:
    """Identify the installed code, which can change under one version number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return sha256(b"".join(file.read_bytes() for file in files))


def entry(kind: str, *key: object) -> Path:
    """Name a stored result. The key must hold everything that the result depends on."""
    return folder() / "store" / f"{sha256(repr(key).encode())[:32]}.{kind}"


def load(path: Path) -> bytes | None:
    """Return a stored result, or None where it is missing or damaged."""
    try:
        with path.open("rb") as file:
            checksum, data = file.read(_CHECKSUM.size), file.read()
    except OSError:
        return None
    with suppress(OSError):  # a read-only cache still serves
        path.touch()
    return data if checksum == _CHECKSUM.pack(zlib.crc32(data)) else None


def save(path: Path, data: bytes) -> None:
    """Store a result, and drop the least recently used ones once the store is full."""
    try:
        with replacing(path) as file:
            file.write(_CHECKSUM.pack(zlib.crc32(data)))
            file.write(data)
    except PidnetError as error:
        _log.warning("%s; the next start will repeat this work (set PIDNET_CACHE)", error)
        return
    with suppress(OSError):  # another process may be pruning too
        stored = [(other.stat(), other) for other in path.parent.iterdir()]
        total = 0
        for stat, other in sorted(stored, key=lambda pair: -pair[0].st_mtime):
            total += stat.st_size
            if total > MAX_STORE_BYTES:
                other.unlink()
