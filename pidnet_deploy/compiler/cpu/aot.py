"""Ahead-of-time compilation, to the CPU engine that engine_file.py describes."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np
import onnx
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.codegen.machine_code import ObjectCompiler
from pidnet_deploy.codegen.target import LINE, Target
from pidnet_deploy.compiler.cpu.engine_file import FLAGS, FORMAT_VERSION, Header, StepRecord, pack
from pidnet_deploy.compiler.cpu.model import CpuProgram
from pidnet_deploy.compiler.cpu.scheduler import COUNTER_BYTES, SCHEDULER
from pidnet_deploy.compiler.cpu.workspace import Memory
from pidnet_deploy.compiler.steps import View
from pidnet_deploy.core.errors import PidnetError, summary

_MOST_THREADS = 64  # more threads share the tasks of this many
_IMPLIED = (
    "64bit cmov cx8 cx16 fxsr mmx popcnt sse sse2 sse3 ssse3 sse4.1 sse4.2 crc32 avx bmi evex512"
)


def compile_ahead(model: onnx.ModelProto, card: Card, size: Size, processor: Target) -> bytes:
    """Return an engine for one kind of processor."""
    target = _narrowed(processor, card.precision == "int8")
    program, compiler = CpuProgram(model.graph, card, target), ObjectCompiler(target, shared=True)
    code = _link(compiler.object_files([SCHEDULER, *program.functions]))

    # The layout is read off real arrays, so the two languages cannot come to differ.
    memory, arena = Memory(program, size), _Arena()
    operands = [operand for step in program.steps for operand in step.operands]
    constants = b"".join(arena.add(x) for x in operands if not isinstance(x, View))
    fills = []
    for buffer, pixels in memory.maps.items():
        start = arena.size
        if arena.add(pixels) and buffer.zero_point:
            fills.append((start, arena.size - start, buffer.zero_point))

    def argument(operand: View | NDArray[Any]) -> Any:
        address, *rest = memory.argument(operand)
        array = memory.maps.get(operand.buffer) if isinstance(operand, View) else operand
        return None if array is None else address + arena.shift(array), *rest

    splits = zip(*(memory.splits(n + 1) for n in range(_MOST_THREADS)), strict=True)
    steps = [
        StepRecord(
            compiler.name(function),
            [[*split] for split in by_threads],
            [*map(argument, step.operands)],
        )
        for step, function, by_threads in zip(program.steps, program.functions, splits, strict=True)
    ]
    row, pixel, _ = memory.logits.strides
    header = Header(
        format_version=FORMAT_VERSION,
        card=msgspec.Raw(card.to_json()),
        needs=[flag for name, flag in FLAGS.items() if target.has(name)],
        code=len(code),
        memory=arena.size,
        fills=fills,
        scheduler=compiler.name(SCHEDULER),
        counter=COUNTER_BYTES,
        steps=steps,
        logits=(argument(program.steps[-1].view(0))[0], row, pixel),
    )
    return pack(header, code, constants)


class _Arena:
    """Lays the allocations of `aligned` end to end."""

    def __init__(self) -> None:
        self.size = 0
        self._shifts: dict[int, int] = {}

    def add(self, array: NDArray[Any]) -> memoryview:
        """Place an array's allocation, and return its bytes, or none if it has a place already."""
        raw = array.base
        assert isinstance(raw, np.ndarray)
        if id(raw) in self._shifts:
            return memoryview(b"")
        start = -raw.ctypes.data % LINE
        block = raw[start : start + (len(raw) - 1) // LINE * LINE]
        if len(block) % LINE:
            block = np.pad(block, (0, -len(block) % LINE))
        self._shifts[id(raw)] = self.size - raw.ctypes.data - start
        self.size += len(block)
        return block.data

    def shift(self, array: NDArray[Any]) -> int:
        """Return what turns an address in the array into an offset."""
        return self._shifts[id(array.base)]


def _narrowed(target: Target, int8: bool) -> Target:
    """Keep the processor's tuning, and leave out the instruction sets that gain nothing."""
    vnni = "avx512vnni" if target.lanes == 16 else "avxvnni"
    kept = {name for name in FLAGS if "vnni" not in name or (int8 and name == vnni)}
    kept.update(_IMPLIED.split())
    features = (f if f[1:] in kept else f"-{f[1:]}" for f in target.features.split(",") if f)
    return Target(target.name, ",".join(features))


def _link(objects: dict[str, bytes]) -> bytes:
    with TemporaryDirectory() as name:
        folder = Path(name)
        files = [f"{symbol}.o" for symbol in objects]
        try:
            for file, data in zip(files, objects.values(), strict=True):
                (folder / file).write_bytes(data)
            line = ["cc", "-shared", "-Wl,-z,noexecstack", "-o", "engine.so", *files, "-lm"]
            subprocess.run(line, cwd=folder, check=True, capture_output=True, text=True)
        except OSError as error:
            raise PidnetError(f"a CPU engine is linked by the C compiler, cc: {error}") from error
        except subprocess.CalledProcessError as error:
            reason = summary(RuntimeError(error.stderr))
            raise PidnetError(f"cc cannot link the engine: {reason}") from error
        return (folder / "engine.so").read_bytes()
