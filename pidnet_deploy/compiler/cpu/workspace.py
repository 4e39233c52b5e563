"""A program's memory and argument tables, for one image size."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.compiler.cpu.alignment import aligned
from pidnet_deploy.compiler.cpu.kernel import MapArgument, TaskSplit, ceil_div
from pidnet_deploy.compiler.cpu.model import CpuModel, CpuProgram
from pidnet_deploy.compiler.cpu.resize import cache_bytes
from pidnet_deploy.compiler.cpu.scheduler import COUNTER_BYTES
from pidnet_deploy.compiler.steps import Buffer, View
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.images import Pixels

_OVERHANG = 32  # pixels that the last tile of the last row may read past the end


class Memory:
    """The maps of one image, each as (height, width, bytes of a pixel)."""

    def __init__(self, program: CpuProgram, size: Size) -> None:
        self._program, self._size = program, size
        owners = program.memory_owners
        allocated = {owner: self._allocate(owner, n) for owner, n in program.borders.items()}
        self.maps = {buffer: allocated[owner] for buffer, owner in owners.items()}
        self.logits = self.maps[program.steps[-1].output].view(np.float32)  # with padding

    def splits(self, threads: int) -> list[TaskSplit]:
        """Divide each step's work among some threads."""
        splits = []
        for kernel, step in zip(self._program.kernels, self._program.steps, strict=True):
            split = kernel.split(size := self._size_of(step.output), threads)
            caches = sum(
                cache_bytes(term, self._size_of(step.view(term.source.slot).buffer)[1], size[1])
                for term in kernel.cached_resizes
            )
            splits.append(split._replace(scratch_bytes=split.scratch_bytes + caches))
        return splits

    def argument(self, operand: View | NDArray[Any]) -> tuple[int, int, int, int]:
        """Return an operand's words in a table, which a kernel reads as a `MapArgument`."""
        if not isinstance(operand, View):
            return operand.ctypes.data, 0, 0, 0
        if operand.buffer is self._program.image:  # whose address comes with each call
            return 0, 3 * self._size[1], *self._size
        pixels = self.maps[operand.buffer]
        address = pixels.ctypes.data + operand.start * operand.buffer.itemsize
        return address, pixels.strides[0], pixels.shape[0], pixels.shape[1]

    def _size_of(self, buffer: Buffer) -> Size:
        return buffer.shape((1, *self._size))[1:3]

    def _allocate(self, buffer: Buffer, border: int) -> NDArray[np.uint8]:
        """Return the inside of an array whose border surrounds whole 4x4 tiles."""
        height, width = self._size_of(buffer)
        rows, columns = (ceil_div(side, 4) * 4 + 2 * border for side in (height, width))
        pitch = buffer.type.channels * buffer.itemsize
        pixels = aligned((rows * columns + _OVERHANG, pitch), np.uint8)
        if buffer.zero_point:
            pixels.fill(buffer.zero_point)
        return pixels[:-_OVERHANG].reshape(rows, columns, -1)[border:, border:][:height, :width]


class StepCall(NamedTuple):
    """One step, ready to run. The image's operand has the address 0."""

    function: int
    split: TaskSplit
    operands: Sequence[Sequence[int]]


class Schedule:
    """Runs the steps on one image at a time, and allocates nothing while it does."""

    def __init__(
        self,
        scheduler: Callable[..., None],
        steps: Sequence[StepCall],
        threads: int,
        memory: object,
    ) -> None:
        self._scheduler, self._threads, self._memory = scheduler, threads, memory
        self._tables = [np.array([*s.split, *chain(*s.operands)], np.int64) for s in steps]
        calls = [
            (step.function, table.ctypes.data, step.split.chunks * step.split.channel_groups)
            for step, table in zip(steps, self._tables, strict=True)
        ]
        self._calls = np.array(calls, np.int64)
        scratch_bytes = max(step.split.scratch_bytes for step in steps)
        self._scratch = [aligned((scratch_bytes,), np.uint8) for _ in range(threads)]
        self._counters = aligned((len(calls), threads + 1, COUNTER_BYTES), np.uint8)
        slot = [operand[0] for operand in steps[0].operands].index(0)  # no other step reads it
        self._image_word = len(TaskSplit._fields) + len(MapArgument._fields) * slot

    def run(self, image: Pixels, workers: Workers) -> None:
        """Run the network on a contiguous image."""
        self._tables[0][self._image_word] = image.ctypes.data
        self._counters.fill(0)
        calls, counters = self._calls, self._counters

        def work(thread: int, threads: int, image: Pixels = image) -> None:
            # After Ctrl-C this can outlive the call, so it must hold the image that it reads.
            self._scheduler(calls, len(calls), counters, thread, threads, self._scratch[thread])

        workers.run(work, self._threads)


class Workspace(NamedTuple):
    """A network's memory and its steps, for one size and one call at a time."""

    schedule: Schedule
    logits: NDArray[np.float32]  # (height, width, classes and padding), valid until the next run

    @classmethod
    def of(cls, model: CpuModel, size: Size, threads: int) -> "Workspace":
        """Allocate one."""
        memory = Memory(model, size)
        steps = zip(model.addresses, memory.splits(threads), model.steps, strict=True)
        calls = [StepCall(f, split, [*map(memory.argument, s.operands)]) for f, split, s in steps]
        return cls(Schedule(model.scheduler, calls, threads, memory), memory.logits)
