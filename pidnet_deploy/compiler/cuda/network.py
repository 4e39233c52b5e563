"""The whole network, launched step by step."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import onnx
import torch
from torch import Tensor

from pidnet_deploy.artifacts.card import Card, Shape
from pidnet_deploy.compiler.cuda.steps import LANES, GpuStep, Option
from pidnet_deploy.compiler.cuda.streams import assign_streams
from pidnet_deploy.compiler.lower import compile_program
from pidnet_deploy.compiler.passes.liveness import last_uses
from pidnet_deploy.compiler.steps import Buffer

Chooser = Callable[[GpuStep, Callable[[Option], None]], Option]  # given a way to try each option
Placer = Callable[[int], AbstractContextManager[object]]  # puts a step's launch on its stream


class Network:
    """uint8 NHWC images to FP32 NCHW logits."""

    def __init__(self, graph: onnx.GraphProto, card: Card, device: str, dtype: torch.dtype) -> None:
        program = compile_program(graph, card, LANES)
        self.steps = [GpuStep(step, program, device, dtype) for step in program.steps]
        self._image, self._logits = program.image, self.steps[-1].output
        self._classes, self._device, self.dtype = program.classes, device, dtype
        self.dtypes = {step.output: dtype for step in self.steps}
        self.dtypes |= {self._image: torch.uint8, self._logits: torch.float32}

        self._writers: dict[Buffer, list[int]] = defaultdict(list)
        for index, step in enumerate(self.steps):
            self._writers[step.output].append(index)
        self.needs = [
            [n for x in step.inputs for n in self._writers.get(x, ())] for step in self.steps
        ]
        self.streams = assign_streams(self.needs)
        freeable = self._on_one_stream()
        self.freed_after = [freeable.intersection(dead) for dead in last_uses(program.steps)]

    def run(
        self,
        images: Tensor,
        choose: Chooser,
        place: Placer = lambda _: nullcontext(),
        logits: Tensor | None = None,
    ) -> Tensor:
        """Launch every step, and return the logits, in `logits` if that is given."""
        shape: Shape = images.shape[0], images.shape[1], images.shape[2]
        # A map that several streams fill must not take the place of one that is still being read.
        maps = {x: self._new_map(x, shape) for x, writers in self._writers.items() if writers[1:]}
        maps[self._image] = images
        if logits is not None:
            maps[self._logits] = logits
        overflow = torch.zeros(1, dtype=torch.float32, device=self._device)

        def launch(step: GpuStep, option: Option) -> None:
            if option is None:
                step.check_source(maps, overflow)
                maps[step.output] = step.run_cudnn(maps)
                return
            if step.output not in maps:
                maps[step.output] = self._new_map(step.output, shape)
            step.run(option, maps, shape)

        for index, step in enumerate(self.steps):
            with place(index):
                launch(step, choose(step, partial(launch, step)))
            for buffer in self.freed_after[index]:
                del maps[buffer]
        with place(len(self.steps) - 1):  # a NaN in the logits is reported to the caller
            maps[self._logits].view(-1)[:1].add_(overflow)
        return maps[self._logits]

    def _new_map(self, buffer: Buffer, shape: Shape) -> Tensor:
        size = buffer.shape(shape)
        if buffer is self._logits:
            size = shape[0], self._classes, *size[1:3]
        return torch.empty(*size, dtype=self.dtypes[buffer], device=self._device)

    def _on_one_stream(self) -> set[Buffer]:
        """Return the maps that may be freed early: torch reuses memory in one stream's order."""
        streams = defaultdict(set)
        for step, stream in zip(self.steps, self.streams, strict=True):
            for buffer in (step.output, *step.inputs):
                streams[buffer].add(stream)
        return {x for x, writers in self._writers.items() if len(writers) == len(streams[x]) == 1}
