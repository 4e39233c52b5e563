"""The files and measurements of earlier runs into a folder, which a later run reuses."""

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import msgspec

from pidnet_deploy.core import cache
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import kind_of, output_path, read_bytes, sha256

Value = TypeVar("Value")
_log = logging.getLogger(__name__)
_RUNTIMES = ("tensorrt", "onnxruntime", "openvino", "torch", "triton", "numba", "llvmlite")


class ResultCache:
    """Every key also covers this package's code, the runtimes' versions and the hardware.

    With `fresh`, nothing is reused. `reports` are removed as soon as an engine changes. With
    `staged`, new engines wait in a hidden folder, so that nothing changes until `publish`.
    """

    def __init__(
        self, folder: Path, hardware: str, fresh: bool, reports: Sequence[Path], *, staged: bool
    ) -> None:
        self._reports, self._staged, self._stage = reports, staged, folder / ".staged"
        self._waiting: dict[Path, Path] = {}  # each staged file, and where it belongs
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

    def build(self, paths: Sequence[Path], key: object, write: Callable[[Path], object]) -> Path:
        """Run `write` unless the files for this key are cached and unchanged.

        It is given the first file's path, which is also returned, and may be a staged one.
        """
        entry = self._entry(([path.name for path in paths], key))
        places = [paths, [self._stage / path.name for path in paths]] if self._staged else [paths]
        stored = None if self._fresh else cache.load(entry)
        if stored and (files := next((p for p in places if _have_hash(p, stored)), None)):
            self.reused += 1
            digest = stored.decode()
        else:
            files = places[-1]
            if not self._staged:
                self._remove_reports()
            _log.info("Making %s", paths[0])
            write(files[0])
            cache.save(entry, (digest := _hash_files(files)).encode())
        if files is not paths:
            self._waiting.update(zip(files, paths, strict=True))
        self.hashes[str(files[0])] = digest
        return files[0]

    def publish(self) -> dict[str, str]:
        """Move this run's staged files into place, and drop all others. Return their new paths."""
        for staged, path in self._waiting.items():
            output_path(path, kind_of(staged))
        for staged, path in self._waiting.items():
            self._remove_reports()
            try:
                staged.replace(path)
            except OSError as error:
                raise PidnetError(f"cannot write {path}: {error.strerror}") from error
        shutil.rmtree(self._stage, ignore_errors=True)
        moved = {str(staged): str(path) for staged, path in self._waiting.items()}
        self.hashes = {moved.get(file, file): digest for file, digest in self.hashes.items()}
        return moved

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


def _have_hash(paths: Sequence[Path], digest: bytes) -> bool:
    with suppress(PidnetError):  # a file is missing
        return _hash_files(paths).encode() == digest
    return False


def _hash_files(paths: Sequence[Path]) -> str:
    return sha256("".join(sha256(read_bytes(path)) for path in paths).encode())
