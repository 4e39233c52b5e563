"""How a kernel is called: its table of arguments, and the division of its work into tasks."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.codegen.llvm import BYTE, FLOAT, INT, INT32, POINTER, FunctionBuilder, Value
from pidnet_deploy.compiler.terms import Access, Term

PARAMETERS = (POINTER, INT, POINTER)  # the table, the task's number and the thread's scratch memory


class TaskSplit(NamedTuple):
    """How a step is divided among threads. A task is one chunk of one group of channels.

    These are the first 64-bit words of the table. A `MapArgument` for each operand follows.
    """

    chunks: int
    chunk_size: int  # in rows of the output, or in Winograd's tiles
    channel_groups: int = 1
    scratch_bytes: int = 0  # for each thread


class MapArgument(NamedTuple):
    """What a kernel learns of a map when it is called. A constant has only an address."""

    address: Value  # of the first pixel inside the border
    row_stride: Value  # in bytes
    height: Value
    width: Value


class KernelArgs:
    """A kernel's arguments, as values in the function being built."""

    def __init__(self, code: FunctionBuilder, operands: int) -> None:
        self.code = code
        table, task, self.scratch = code.parameters
        chunks, size, self.channel_groups = ((table + 8 * word).load(INT) for word in range(3))
        self.channel_group = task // chunks
        self.start = task % chunks * size
        self.stop = self.start + size  # the last chunk's may be past the end
        self.operands = []
        for slot in range(operands):
            words = table + 8 * (len(TaskSplit._fields) + len(MapArgument._fields) * slot)
            sizes = ((words + 8 * word).load(INT) for word in (1, 2, 3))
            self.operands.append(MapArgument(words.load(POINTER), *sizes))

    def address(self, access: Access, y: Value, x: Value | int) -> Value:
        """Return the address of a pixel."""
        operand = self.operands[access.slot]
        return operand.address + y * operand.row_stride + x * access.pitch

    def load(self, access: Access, y: Value, x: Value, channels: Value) -> Value:
        """Read a vector of a pixel's channels, as floats."""
        address = self.address(access, y, x) + channels * access.itemsize
        if access.itemsize == 4:
            return address.load(self.code.floats)
        return address.load(self.code.vector(BYTE)).cast("zext", INT32).cast("sitofp", FLOAT)

    def channel_blocks(self, blocks: int) -> tuple[Value, Value]:
        """Return the range of a conv's blocks of output channels that this task computes."""
        count = self.code.integer(blocks) // self.channel_groups
        return self.channel_group * count, (self.channel_group + 1) * count


class Kernel(ABC):
    """The code of one step. Operand 0 is its output."""

    @abstractmethod
    def emit(self, args: KernelArgs) -> None:
        """Generate the code that runs one task."""

    @property
    def cached_resizes(self) -> list[Term]:
        """List the terms whose `RowCache` follows the scratch memory that `split` asks for."""
        return []

    def split(self, size: Size, threads: int) -> TaskSplit:
        """Divide the work on an output of this size."""
        rows = ceil_div(size[0], 8 * threads)
        return TaskSplit(ceil_div(size[0], rows), rows)


def ceil_div(a: int, b: int) -> int:
    """Divide, rounding up."""
    return -(-a // b)


def channel_groups(chunks: int, blocks: int, threads: int) -> int:
    """Return the fewest groups of a conv's channel blocks that keep every thread busy."""

    def utilisation(groups: int) -> float:
        tasks = chunks * groups
        return min(tasks / (ceil_div(tasks, threads) * threads), 0.9)

    return max((groups for groups in range(1, blocks + 1) if blocks % groups == 0), key=utilisation)
