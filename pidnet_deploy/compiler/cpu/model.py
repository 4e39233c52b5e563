"""A network compiled for one kind of processor."""

from functools import partial

import onnx

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.compiler.cpu.compiler import compiler
from pidnet_deploy.compiler.cpu.steps import CpuAssembly, Step
from pidnet_deploy.compiler.cpu.target import Target
from pidnet_deploy.compiler.program import Program
from pidnet_deploy.compiler.reading import read_graph
from pidnet_deploy.compiler.values import expect


class CpuModel:
    """Kernels and packed weights. It never changes, so any number of workspaces can share it."""

    def __init__(self, graph: onnx.GraphProto, card: Card, target: Target) -> None:
        expect(target.supported, "here: it needs Linux and AVX2")
        expect(card.precision != "int8" or target.vnni, "INT8 on this processor, which lacks VNNI")
        self.target = target
        self.program: Program[Step] = Program(target.lanes, partial(CpuAssembly, target=target))
        self.logits = read_graph(graph, self.program, len(card.classes))
        self.functions = [
            compiler(target).kernel(s.kernel, len(s.operands)) for s in self.program.steps
        ]
