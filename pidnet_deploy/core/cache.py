"""The folder for downloads, and a store for results that can be computed again."""

import logging
import os
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import atomic_writer, sha256

MAX_STORE_BYTES = 2**31
_CHECKSUM_BYTES = 4
_unwritable: set[Path] = set()  # the caches that have had their one warning
_log = logging.getLogger(__name__)


def folder() -> Path:
    """Return `PIDNET_CACHE`, or the platform's usual place."""
    return Path(os.environ.get("PIDNET_CACHE") or user_cache_path("pidnet-deploy"))


@cache
def source_hash() -> str:
    """Hash the package's source, which can change while its version number does not."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return sha256(b"".join(file.read_bytes() for file in files))


def entry(kind: str, *key: object) -> Path:
    """Return a cached result's path. The key must hold everything that the result depends on."""
    return folder() / "store" / f"{sha256(repr(key).encode())[:32]}.{kind}"


def load(path: Path) -> bytes | None:
    """Return a stored result, or None where it is missing or damaged."""
    try:
        with path.open("rb") as file:
            data = file.read(max(os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES, 0))
            checksum = file.read()
    except OSError:
        return None
    with suppress(OSError):  # a read-only cache still serves
        path.touch()
    return data if checksum == _checksum(data) else None


def write(path: Path, data: bytes) -> None:
    """Write a file for `load`: the data, and then its checksum. A failure is only a warning."""
    try:
        with atomic_writer(path, sync=False) as file:  # the checksum shows a power cut
            file.write(data)
            file.write(_checksum(data))
    except PidnetError as error:
        if folder() not in _unwritable:
            _unwritable.add(folder())
            setting = "PIDNET_CACHE" if folder() in path.parents else "NUMBA_CACHE_DIR"
            _log.warning("%s; the next start will repeat this work (set %s)", error, setting)


def save(path: Path, data: bytes) -> None:
    """Store a result."""
    save_all({path: data})


def save_all(results: dict[Path, bytes]) -> None:
    """Store results, and drop the least recently used ones once the store is full."""
    for path, data in results.items():
        write(path, data)
    with suppress(OSError):  # another process may be pruning too
        folders = {path.parent for path in results}
        stored = [(other.stat(), other) for each in folders for other in each.iterdir()]
        total = 0
        for stat, other in sorted(stored, key=lambda pair: -pair[0].st_mtime):
            total += stat.st_size
            if total > MAX_STORE_BYTES:
                other.unlink()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")
