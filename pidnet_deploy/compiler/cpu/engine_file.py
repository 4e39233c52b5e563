"""A CPU engine: one size's program, in a file that C++ can run. aot.py writes it.

The file is MAGIC, the SHA-256 of the rest in hexadecimal, one line of JSON, a shared object, and
the constants that open the program's memory. engines/src/native.cpp reads it as this module does.
"""

import ctypes
from pathlib import Path
from tempfile import NamedTemporaryFile

import msgspec
import numpy as np
from msgspec import Struct

from pidnet_deploy.artifacts.card import Card, parse_card
from pidnet_deploy.codegen.machine_code import callable_at
from pidnet_deploy.codegen.target import host
from pidnet_deploy.compiler.cpu.alignment import aligned
from pidnet_deploy.compiler.cpu.kernel import TaskSplit
from pidnet_deploy.compiler.cpu.scheduler import SCHEDULER
from pidnet_deploy.compiler.cpu.workspace import Schedule, StepCall, Workspace
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import sha256

MAGIC, FORMAT_VERSION = b"PIDNETCP", 1
# What an engine may use, by LLVM's names and by those of /proc/cpuinfo, which the file has.
FLAGS = {
    **{n: n for n in "avx2 fma f16c bmi2 avx512f avx512bw avx512dq avx512vl".split()},
    "avx512vnni": "avx512_vnni",
    "avxvnni": "avx_vnni",
}
_HASH_END = len(MAGIC) + 64


class StepRecord(Struct):
    """One call of a kernel. An operand starts with its offset in memory, or None for the image."""

    function: str
    tasks: list[list[int]]  # a `TaskSplit` for one thread, for two, and so on
    operands: list[tuple[int | None, int, int, int]]


class Header(Struct):
    """The line of JSON. Sizes and offsets are in bytes."""

    format_version: int
    card: msgspec.Raw
    needs: list[str]
    code: int
    memory: int
    fills: list[tuple[int, int, int]]  # offset, size and value
    scheduler: str
    counter: int
    steps: list[StepRecord]
    logits: tuple[int, int, int]  # offset, and the strides of a row and of a pixel


def pack(header: Header, code: bytes, constants: bytes) -> bytes:
    """Return the file."""
    rest = b"".join([msgspec.json.encode(header), b"\n", code, constants])
    return MAGIC + sha256(rest).encode() + rest


def unpack(data: bytes, path: Path) -> tuple[Header, Card, bytes]:
    """Return a file's header, its card, and its code with its constants."""
    if data[len(MAGIC) : _HASH_END] != sha256(rest := data[_HASH_END:]).encode():
        raise PidnetError(
            f"{path} is cut off or damaged; copy it again, or run pidnet-build-engine --cpu"
        )
    line, _, body = rest.partition(b"\n")
    try:
        header = msgspec.json.decode(line, type=Header)
        if header.format_version != FORMAT_VERSION:
            raise msgspec.DecodeError("its format version differs")
    except msgspec.DecodeError as error:
        raise PidnetError(f"{path} is from another release ({error}); build it again") from error
    return header, parse_card(bytes(header.card).decode(), path), body


class CpuEngine:
    """An engine's file, with its machine code loaded."""

    def __init__(self, data: bytes, path: Path) -> None:
        self._header, self.card, self._body = unpack(data, path)
        if len(self.card.classes) == 1:
            raise PidnetError(f"{path} has one class and no background; build it again")
        offered = {flag for name, flag in FLAGS.items() if host().has(name)}
        if missing := [flag for flag in self._header.needs if flag not in offered]:
            raise PidnetError(
                f"{path} was built for a processor with {missing[0]}, which this one lacks; build"
                " it here with pidnet-build-engine --cpu, or elsewhere with --cpu-target"
            )
        self._library = _load_library(self._body[: self._header.code], path)

    def workspace(self, threads: int) -> Workspace:
        """Allocate and fill the memory."""
        header, card = self._header, self.card
        memory, constants = aligned((header.memory,), np.uint8), self._body[header.code :]
        memory[: len(constants)] = np.frombuffer(constants, np.uint8)
        for offset, size, value in header.fills:
            memory[offset : offset + size] = value
        calls = [
            StepCall(
                self._address(step.function),
                TaskSplit(*step.tasks[min(threads, len(step.tasks)) - 1]),
                [
                    (0 if at is None else memory.ctypes.data + at, *rest)
                    for at, *rest in step.operands
                ],
            )
            for step in header.steps
        ]
        scheduler = callable_at(self._address(header.scheduler), len(SCHEDULER.parameters))
        assert card.size
        offset, *strides = header.logits
        shape = *card.logits_size(card.size), strides[1] // 4
        logits = np.ndarray(shape, np.float32, memory.data, offset, (*strides, 4))
        return Workspace(Schedule(scheduler, calls, threads, memory), logits)

    def _address(self, symbol: str) -> int:
        return ctypes.cast(self._library[symbol], ctypes.c_void_p).value or 0


_libraries: dict[str, ctypes.CDLL] = {}  # by their hash; they stay for the life of the process


def _load_library(code: bytes, path: Path) -> ctypes.CDLL:
    if (key := sha256(code)) not in _libraries:
        try:
            with NamedTemporaryFile(prefix=key) as file:  # the loader knows a library by its name
                file.write(code)
                file.flush()
                _libraries[key] = ctypes.CDLL(file.name)
        except OSError as error:
            raise PidnetError(
                f"cannot load the code of {path} ({error}); try another TMPDIR"
            ) from error
    return _libraries[key]
