"""A network compiled for one kind of processor."""

import onnx

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.codegen.machine_code import Function, callable_at, load_functions
from pidnet_deploy.codegen.target import Target
from pidnet_deploy.compiler.cpu.kernel import PARAMETERS, Kernel, KernelArgs
from pidnet_deploy.compiler.cpu.scheduler import SCHEDULER
from pidnet_deploy.compiler.cpu.selection import select_kernels
from pidnet_deploy.compiler.cpu.winograd import Winograd
from pidnet_deploy.compiler.lower import compile_program
from pidnet_deploy.compiler.passes.liveness import share_memory
from pidnet_deploy.core.errors import UnsupportedError


class CpuProgram:
    """Kernels, their packed weights and the plan of their memory, but no machine code yet."""

    def __init__(self, graph: onnx.GraphProto, card: Card, target: Target) -> None:
        if not target.supported:
            raise UnsupportedError("this backend needs Linux and AVX2")
        program = compile_program(graph, card, target.lanes)
        self.image, self.classes = program.image, program.classes
        self.kernels, self.steps = zip(*select_kernels(program, target), strict=True)
        self.functions = [*map(_function, self.kernels, (len(s.operands) for s in self.steps))]
        self.memory_owners = owners = share_memory(self.steps)
        self.borders = dict.fromkeys(owners.values(), 1)  # in pixels, for the padding of convs
        for kernel, step in zip(self.kernels, self.steps, strict=True):
            if (conv := step.conv) and (border := conv.size // 2 * conv.dilation) > 1:
                if isinstance(kernel, Winograd):  # whose last tiles overhang by up to four taps
                    border *= 5
                owner = owners[step.view(conv.source.slot).buffer]
                self.borders[owner] = max(self.borders[owner], border)


class CpuModel(CpuProgram):
    """A program with its code loaded. It never changes, so any number of workspaces share it."""

    def __init__(self, graph: onnx.GraphProto, card: Card, target: Target) -> None:
        super().__init__(graph, card, target)
        scheduler, *self.addresses = load_functions([SCHEDULER, *self.functions], target)
        self.scheduler = callable_at(scheduler, len(SCHEDULER.parameters))


def _function(kernel: Kernel, operands: int) -> Function:
    return Function(kernel, PARAMETERS, lambda code: kernel.emit(KernelArgs(code, operands)))
