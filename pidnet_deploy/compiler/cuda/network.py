"""The whole network, launched step by step."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import onnx
import torch
from torch import Tensor as Array

from pidnet_deploy.artifacts.card import Card, Shape
from pidnet_deploy.compiler.cuda.branches import assign_streams
from pidnet_deploy.compiler.cuda.steps import LANES, GpuAssembly, Option, Step
from pidnet_deploy.compiler.program import Program
from pidnet_deploy.compiler.reading import read_graph
from pidnet_deploy.compiler.values import Tensor

Chooser = Callable[[Step, Callable[[Option], None]], Option]  # given a way to try each option
Placer = Callable[[int], AbstractContextManager[object]]  # puts a step's launch on its stream


class Network:
    """uint8 NHWC images to FP32 NCHW logits."""

    def __init__(self, graph: onnx.GraphProto, card: Card, device: str, dtype: torch.dtype) -> None:
        classes, self._card = len(card.classes), card
        program: Program[Step] = Program(LANES, partial(GpuAssembly, device=device, dtype=dtype))
        self._logits = read_graph(graph, program, classes).tensor
        self.steps, self._image = program.steps, program.image
        self._classes, self._device, self.dtype = classes, device, dtype
        self.dtypes = {step.output: dtype for step in self.steps}
        self.dtypes |= {self._image: torch.uint8, self._logits: torch.float32}

        self._writers: dict[Tensor, list[int]] = defaultdict(list)
        for index, step in enumerate(self.steps):
            self._writers[step.output].append(index)
            if step.output is self._logits:
                step.planar, step.cudnn = True, None
        self.needs = [
            [n for x in step.inputs for n in self._writers.get(x, ())] for step in self.steps
        ]
        self.streams = assign_streams(self.needs)
        self._ends = self._find_ends()

    def run(
        self,
        images: Array,
        choose: Chooser,
        place: Placer = lambda _: nullcontext(),
        logits: Array | None = None,
    ) -> Array:
        """Launch every step, and return the logits, in `logits` if that is given."""
        shape: Shape = images.shape[0], images.shape[1], images.shape[2]
        # A map that several streams fill must not take the place of one that is still being read.
        maps = {x: self._new_map(x, shape) for x, writers in self._writers.items() if writers[1:]}
        maps[self._image] = images
        if logits is not None:
            maps[self._logits] = logits
        overflow = torch.zeros(1, dtype=torch.float32, device=self._device)

        def launch(step: Step, option: Option) -> None:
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
            for tensor in self._ends[index]:
                del maps[tensor]
        with place(len(self.steps) - 1):  # a NaN in the logits is reported to the caller
            maps[self._logits].view(-1)[:1].add_(overflow)
        return maps[self._logits]

    def _new_map(self, tensor: Tensor, shape: Shape) -> Array:
        size: Sequence[int] = tensor.shape(shape)
        if tensor is self._logits:
            size = shape[0], self._classes, *self._card.logits_size(shape[1:])
        return torch.empty(*size, dtype=self.dtypes[tensor], device=self._device)

    def _find_ends(self) -> dict[int, list[Tensor]]:
        """Say after which step each map is freed.

        torch reuses memory in the order of the stream that allocated it. So only a map that one
        stream alone has touched is freed before the end.
        """
        touched = defaultdict(list)
        for index, step in enumerate(self.steps):
            for tensor in (step.output, *step.inputs):
                touched[tensor].append(index)
        ends = defaultdict(list)
        for tensor, steps in touched.items():
            alone = len(self._writers.get(tensor, ())) == 1 and tensor is not self._logits
            if alone and len({self.streams[index] for index in steps}) == 1:
                ends[steps[-1]].append(tensor)
        return ends
