"""What earlier runs into a folder made and measured, so that a later one repeats none of it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import msgspec

from pidnet_deploy import cache
from pidnet_deploy.errors import PidnetError
from pidnet_deploy.files import read_bytes, sha256

Value = TypeVar("Value")
_RUNTIMES = ("tensorrt", "onnxruntime", "openvino", "torch", "triton", "numba", "llvmlite")


class Ledger:
    """Every key includes our own code, the runtimes' releases and the hardware."""

    def __init__(self, folder: Path, hardware: str, fresh: bool, proofs: Sequence[Path]) -> None:
        self._proofs = proofs
        self._folder, self._fresh = folder / ".reuse", fresh
        installed = (f"{d.name} {d.version}".lower() for d in metadata.distributions())
        releases = sorted({text for text in installed if text.startswith(_RUNTIMES)})
        self._setting = cache.code_stamp(), releases, hardware
        self.reused = 0

    def value(self, kind: type[Value], key: object, compute: Callable[[], Value]) -> Value:
        """Return a stored result, or compute and store it."""
        entry = self._entry(key)
        if not self._fresh and (stored := cache.load(entry)) is not None:
            self.reused += 1
            return msgspec.json.decode(stored, type=kind)
        result = compute()
        cache.save(entry, msgspec.json.encode(result))
        return result

    def files(self, paths: Sequence[Path], key: object, make: Callable[[], object]) -> str:
        """Make files unless they are as this key left them. Return a hash of their contents."""
        entry = self._entry(([path.name for path in paths], key))

        def contents() -> str:
            return sha256("".join(sha256(read_bytes(path)) for path in paths).encode())

        with suppress(PidnetError):  # one is missing
            if not self._fresh and cache.load(entry) == (found := contents()).encode():
                self.reused += 1
                return found
        for proof in self._proofs:  # a report must never vouch for files that it did not measure
            with suppress(OSError):
                proof.unlink()
        make()
        cache.save(entry, (found := contents()).encode())
        return found

    def _entry(self, key: object) -> Path:
        return self._folder / cache.entry("json", key, self._setting).name
