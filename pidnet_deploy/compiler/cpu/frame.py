"""How a kernel is called: its table of arguments, and the division of its work into tasks."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.compiler.cpu.code import INT, POINTER, Code, Value
from pidnet_deploy.compiler.terms import Access

PARAMETERS = (POINTER, INT, POINTER)  # the table, the task's number and the thread's scratch memory


class Tasks(NamedTuple):
    """How a step divides. These words open the table; four for each operand follow."""

    spans: int  # divisions of the output's rows or tiles
    span: int  # rows or tiles in each
    groups: int = 1  # divisions of the output's channels
    scratch: int = 0  # bytes for each thread


class Operand(NamedTuple):
    """What a kernel learns of a tensor when it is called. A constant has only an address."""

    address: Value  # of the first pixel inside the border
    row: Value  # bytes from one row to the next
    height: Value
    width: Value


class Frame:
    """A kernel's view of its arguments."""

    def __init__(self, code: Code, operands: int) -> None:
        self.code = code
        table, task, self.scratch = code.parameters
        spans, span, self.groups = ((table + 8 * word).load(INT) for word in range(3))
        self.group = task // spans
        self.start = task % spans * span
        self.stop = self.start + span  # the last task's may be past the end
        self.operands = []
        for slot in range(operands):
            words = table + 8 * (len(Tasks._fields) + 4 * slot)
            sizes = ((words + 8 * word).load(INT) for word in (1, 2, 3))
            self.operands.append(Operand(words.load(POINTER), *sizes))

    def at(self, tensor: Access, y: Value, x: Value | int) -> Value:
        """Return the address of a pixel."""
        operand = self.operands[tensor.slot]
        return operand.address + y * operand.row + x * tensor.pitch


class Kernel(ABC):
    """One step of a network. Operand 0 is its output."""

    @abstractmethod
    def write(self, frame: Frame) -> None:
        """Write the code of one task."""

    @abstractmethod
    def tasks(self, size: Size, threads: int) -> Tasks:
        """Divide the work on an output of this size."""


def ceil_div(a: int, b: int) -> int:
    """Divide, rounding up."""
    return -(-a // b)


def channel_groups(spans: int, blocks: int, threads: int) -> int:
    """Return the fewest divisions of a layer's channel blocks that keep every thread busy."""

    def busy(groups: int) -> float:
        tasks = spans * groups
        return min(tasks / (ceil_div(tasks, threads) * threads), 0.9)

    return max((groups for groups in range(1, blocks + 1) if blocks % groups == 0), key=busy)
