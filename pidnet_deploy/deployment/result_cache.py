"""What earlier runs into a folder made and measured, so that a later one repeats none of it."""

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
_RUNTIMES = ("tensorrt", "onnxruntime", "openvino", "torch", "triton", "numba", "llvmlite")


class ResultCache:
    """Every key includes our own code, the runtimes' releases and the hardware."""

    def __init__(self, folder: Path, hardware: str, fresh: bool, proofs: Sequence[Path]) -> None:
        self._proofs = proofs
        self._folder, self._fresh = folder / ".reuse", fresh
        installed = (f"{d.name} {d.version}".lower() for d in metadata.distributions())
        releases = sorted({text for text in installed if text.startswith(_RUNTIMES)})
        self._setting = cache.code_stamp(), releases, hardware
        self._save: Callable[[Path, bytes], None] = cache.save
        self.reused = 0

    def value(
        self,
        kind: type[Value],
        key: object,
        compute: Callable[[], Value],
        reusable: Callable[[Value], bool] = lambda _: True,
    ) -> Value:
        """Return a stored result, or compute one and store it if it is `reusable`."""
        entry = self._entry(key)
        if not self._fresh and (stored := cache.load(entry)) is not None:
            self.reused += 1
            return msgspec.json.decode(stored, type=kind)
        if reusable(result := compute()):
            self._save(entry, msgspec.json.encode(result))
        return result

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Store the block's results only if it succeeds, so that bad input writes nothing."""
        held: dict[Path, bytes] = {}
        self._save = held.__setitem__
        try:
            yield
        finally:
            self._save = cache.save
        for entry, data in held.items():
            cache.save(entry, data)

    def files(self, paths: Sequence[Path], key: object, make: Callable[[], object]) -> str:
        """Run `make` unless its files for this key are there. Return a hash of their contents."""
        entry = self._entry(([path.name for path in paths], key))
        with suppress(PidnetError):  # one is missing
            if not self._fresh and cache.load(entry) == (found := _contents(paths)).encode():
                self.reused += 1
                return found
        self._remove_proofs()
        make()
        cache.save(entry, (found := _contents(paths)).encode())
        return found

    def made(self, paths: Sequence[Path]) -> bool:
        """Say whether some run made these files, under any key, and they are unchanged."""
        return _contents(paths).encode() in map(cache.load, self._folder.glob("*.json"))

    def remove(self, paths: Sequence[Path]) -> None:
        """Remove files, and the report on them."""
        self._remove_proofs()
        for path in paths:
            try:
                path.unlink()
            except OSError as error:
                raise PidnetError(f"cannot remove {path}: {error.strerror}") from error

    def _remove_proofs(self) -> None:
        for proof in self._proofs:  # a report must never vouch for files that it did not measure
            with suppress(OSError):
                proof.unlink()

    def _entry(self, key: object) -> Path:
        return self._folder / cache.entry("json", key, self._setting).name


def _contents(paths: Sequence[Path]) -> str:
    return sha256("".join(sha256(read_bytes(path)) for path in paths).encode())
