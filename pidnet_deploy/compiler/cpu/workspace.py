"""A program's memory and argument tables, for one image size."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.compiler.cpu.compiler import compiler
from pidnet_deploy.compiler.cpu.frame import Tasks, ceil_div
from pidnet_deploy.compiler.cpu.model import CpuModel
from pidnet_deploy.compiler.cpu.schedule import COUNTER_BYTES
from pidnet_deploy.compiler.cpu.steps import Step, aligned
from pidnet_deploy.compiler.program import Program
from pidnet_deploy.compiler.values import Tensor, View
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.images import Pixels

_OVERHANG = 32  # pixels that the last tile of the last row may read past the end


class Workspace:
    """Runs one image at a time, and allocates nothing while it does."""

    def __init__(self, model: CpuModel, size: Size, threads: int) -> None:
        program, functions, self._model = model.program, model.functions, model
        self.size, self._threads = size, threads
        self.maps = self._allocate(program)
        self._tables: list[NDArray[np.int64]] = []
        self._image_words: list[NDArray[np.int64]] = []
        steps, scratch = [], 0
        for step, function in zip(program.steps, functions, strict=True):
            tasks = self.tasks(step, threads)
            table = np.array([*tasks, *(w for o in step.operands for w in self.words(o))], np.int64)
            for slot, operand in enumerate(step.operands):
                if isinstance(operand, View) and operand.tensor is program.image:
                    self._image_words.append(table[len(Tasks._fields) + 4 * slot :])
            self._tables.append(table)
            steps.append((function, table.ctypes.data, tasks.spans * tasks.groups))
            scratch = max(scratch, tasks.scratch)
        self._steps = np.array(steps, np.int64)
        self._scratch = [aligned((scratch,), np.uint8) for _ in range(threads)]
        self._counters = aligned((len(steps), threads + 1, COUNTER_BYTES), np.uint8)

    def run(self, image: Pixels, workers: Workers) -> NDArray[np.float32]:
        """Return a contiguous image's (height, width, classes) logits, until the next run."""
        for words in self._image_words:
            words[0] = image.ctypes.data
        self._counters.fill(0)
        steps, counters = self._steps.ctypes.data, self._counters.ctypes.data

        def work(thread: int, threads: int) -> None:
            scratch = self._scratch[thread].ctypes.data
            compiler(self._model.target).run(
                steps, len(self._steps), counters, thread, threads, scratch
            )

        workers.run(work, self._threads)
        return self.read(self._model.logits)

    def read(self, view: View) -> NDArray[np.float32]:
        """Return an FP32 view's (height, width, channels) values, until the next run."""
        return self.maps[view.tensor].view(np.float32)[..., view.start : view.start + view.width]

    def tasks(self, step: Step, threads: int) -> Tasks:
        """Divide a step's work among some threads."""
        output = step.operands[0]
        assert isinstance(output, View)
        return step.kernel.tasks(self._size_of(output.tensor), threads)

    def _size_of(self, tensor: Tensor) -> Size:
        return tensor.shape((1, *self.size))[1:3]

    def words(self, operand: View | NDArray[np.generic]) -> tuple[int, int, int, int]:
        """Return an operand's place in a table: its address, row stride, height and width."""
        if not isinstance(operand, View):
            return operand.ctypes.data, 0, 0, 0
        if operand.tensor not in self.maps:  # the image, whose address comes with each call
            return 0, 3 * self.size[1], *self.size
        pixels = self.maps[operand.tensor]
        address = pixels.ctypes.data + operand.start * operand.tensor.item
        return address, pixels.strides[0], *self._size_of(operand.tensor)

    def _allocate(self, program: Program[Step]) -> dict[Tensor, NDArray[np.uint8]]:
        """Give each tensor a buffer. Only tensors of one form share, so borders are set once."""
        tensors = [[o.tensor for o in s.operands if isinstance(o, View)] for s in program.steps]
        last_use = {tensor: index for index, used in enumerate(tensors) for tensor in used}
        del last_use[program.image]
        maps: dict[Tensor, NDArray[np.uint8]] = {}
        free: dict[object, list[NDArray[np.uint8]]] = defaultdict(list)

        def form(tensor: Tensor) -> tuple[int, ...]:
            return tensor.stride, tensor.channels, tensor.item, tensor.fill

        for index, (step, (output, *inputs)) in enumerate(zip(program.steps, tensors, strict=True)):
            ending = [tensor for tensor in dict.fromkeys(inputs) if last_use.get(tensor) == index]
            if output not in maps:
                # Writing over a residual spares the cache a second map.
                whole = step.operands[0].width == output.channels  # type: ignore[union-attr]
                heirs = [
                    t
                    for t in ending
                    if whole and t in step.overwritable and form(t) == form(output)
                ]
                if heirs:
                    ending.remove(heirs[0])
                    maps[output] = maps[heirs[0]]
                else:
                    spare = free[form(output)]
                    maps[output] = spare.pop() if spare else self._new_map(output)
            for tensor in ending:
                free[form(tensor)].append(maps[tensor])
        return maps

    def _new_map(self, tensor: Tensor) -> NDArray[np.uint8]:
        """Return the inside of a buffer whose border reaches round whole 4x4 tiles."""
        height, width = self._size_of(tensor)
        rows, columns = (ceil_div(side, 4) * 4 + 2 for side in (height, width))
        pixels = aligned((rows * columns + _OVERHANG, tensor.channels * tensor.item), np.uint8)
        if tensor.fill:
            pixels.fill(tensor.fill)
        return pixels[:-_OVERHANG].reshape(rows, columns, -1)[1 : height + 1, 1 : width + 1]
