"""The files and measurements of earlier runs into a folder, which a later run reuses."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import msgspec

from pidnet_deploy.core import cache
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import read_bytes, sha256

Value = TypeVar("Value")
_log = logging.getLogger(__name__)
_RUNTIMES = ("tensorrt", "onnxruntime", "openvino", "torch", "triton", "numba", "llvmlite")


class ResultCache:
    """Every key also covers this package's code, the runtimes' versions and the hardware.

    With `fresh`, nothing is reused. `reports` are removed as soon as an engine changes.
    """

    def __init__(self, folder: Path, hardware: str, fresh: bool, reports: Sequence[Path]) -> None:
        self._reports = reports
        self._folder, self._fresh = folder / ".reuse", fresh
        installed = (f"{d.name} {d.version}".lower() for d in metadata.distributions())
        releases = sorted({text for text in installed if text.startswith(_RUNTIMES)})
        self._environment = cache.source_hash(), releases, hardware
        self._save: Callable[[Path, bytes], None] = cache.save
        self.reused = 0
        self.hashes: dict[str, str] = {}  # of the files that this run built or reused

    def value(
        self, kind: type[Value], key: object, compute: Callable[[], Value], message: str = ""
    ) -> Value:
        """Return a stored result. Or else log `message`, compute one, and store it."""
        entry = self._entry(key)
        if not self._fresh and (stored := cache.load(entry)) is not None:
            self.reused += 1
            return msgspec.json.decode(stored, type=kind)
        if message:
            _log.info("%s", message)
        result = compute()
        if not getattr(result, "busy", False):  # a busy machine's timing is never reused
            self._save(entry, msgspec.json.encode(result))
        return result

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Store the block's results only if it succeeds, so that bad input writes nothing."""
        pending: dict[Path, bytes] = {}
        self._save = pending.__setitem__
        try:
            yield
        finally:
            self._save = cache.save
        for entry, data in pending.items():
            cache.save(entry, data)

    def build(self, paths: Sequence[Path], key: object, write: Callable[[], object]) -> None:
        """Run `write` unless the files for this key are cached and unchanged."""
        entry = self._entry(([path.name for path in paths], key))
        digest = None
        with suppress(PidnetError):  # a file is missing
            digest = None if self._fresh else _hash_files(paths)
        if digest and cache.load(entry) == digest.encode():
            self.reused += 1
        else:
            self._remove_reports()
            _log.info("Making %s", paths[0])
            write()
            cache.save(entry, (digest := _hash_files(paths)).encode())
        self.hashes[str(paths[0])] = digest

    def remove_outdated(self, paths: Sequence[Path]) -> bool:
        """Remove another model's files. Keep them, and return False, if they are not a run's."""
        if _hash_files(paths).encode() not in map(cache.load, self._folder.glob("*.json")):
            return False
        _log.info("Removing %s, which was made from other weights or classes", paths[0])
        self._remove_reports()
        for path in paths:
            try:
                path.unlink()
            except OSError as error:
                raise PidnetError(f"cannot remove {path}: {error.strerror}") from error
        return True

    def _remove_reports(self) -> None:
        for report in self._reports:  # they describe files that are about to change
            with suppress(OSError):
                report.unlink()

    def _entry(self, key: object) -> Path:
        return self._folder / cache.entry("json", key, self._environment).name


def _hash_files(paths: Sequence[Path]) -> str:
    return sha256("".join(sha256(read_bytes(path)) for path in paths).encode())
