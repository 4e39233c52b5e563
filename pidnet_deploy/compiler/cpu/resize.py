"""Resizing, for kernels that read a map at another size."""

from collections.abc import Iterable

from pidnet_deploy.codegen.llvm import FLOAT, INT, INT32, Value
from pidnet_deploy.codegen.target import LINE
from pidnet_deploy.compiler.cpu.kernel import KernelArgs
from pidnet_deploy.compiler.terms import Output, Term

_OVERHANG = 32  # pixels past a row's end that a tile may ask for
_COLUMN_BYTES = 8  # in the table: the offset of the left pixel, and the weight of the right one


def resized_terms(outputs: Iterable[Output]) -> list[Term]:
    """List the resizes in a kernel's arithmetic."""
    terms = (term for output in outputs for term in output.term.walk())
    return [*dict.fromkeys(term for term in terms if term.op == "resize")]


def cache_bytes(term: Term, source_width: int, output_width: int) -> int:
    """Return the scratch memory that `RowCache` needs for one resize."""
    return (output_width + _OVERHANG) * _COLUMN_BYTES + (source_width + 1) * 4 * term.size + LINE


def taps(position: Value, source: Value, target: Value, mode: str) -> tuple[Value, Value, Value]:
    """Mirror `reference.taps`."""
    if mode == "nearest":
        first = (position * source // target).at_most(source - 1)
        return first, first, position.code.constant(FLOAT)
    at, length, wanted = (value.cast("sitofp", FLOAT) for value in (position, source, target))
    if mode == "align_corners":
        exact = at * ((length - 1) / (wanted - 1).at_least(1))
    else:
        exact = ((at + 0.5) * (length / wanted) - 0.5).at_least(0)
    first = exact.cast("fptosi", INT).at_most(source - 1)  # a tile may overhang the output
    return first, (first + 1).at_most(source - 1), exact - first.cast("sitofp", FLOAT)


class RowCache:
    """Resizes vertically once for each output row, so that a pixel only blends two neighbours."""

    def __init__(self, args: KernelArgs, outputs: Iterable[Output], scratch: Value) -> None:
        self._args, self._places = args, dict[Term, tuple[Value, Value]]()
        width = args.operands[0].width
        for term in resized_terms(outputs):
            source_width, pitch = args.operands[term.source.slot].width, 4 * term.size
            for x in args.code.loop(0, width + _OVERHANG):
                left, _, weight = taps(x, source_width, width, term.mode)
                (scratch + x * _COLUMN_BYTES).store((left * pitch).cast("trunc", INT32))
                (scratch + (x * _COLUMN_BYTES + 4)).store(weight)
            row = scratch + ((width + _OVERHANG) * _COLUMN_BYTES + (LINE - 1)) // LINE * LINE
            self._places[term], scratch = (scratch, row), row + (source_width + 1) * pitch

    def fill(self, y: Value) -> None:
        """Generate the blend of the two source rows around `y`. The last pixel is repeated."""
        args, code = self._args, self._args.code
        for term, (_, row) in self._places.items():
            source = args.operands[term.source.slot]
            top, bottom, down = taps(y, source.height, args.operands[0].height, term.mode)
            for x in code.loop(0, source.width + 1):
                column = x.at_most(source.width - 1)
                for channel in code.loop(0, term.size, code.lanes):
                    above, below = (
                        args.load(term.source, line, column, channel) for line in (top, bottom)
                    )
                    blend = above + down.splat() * (below - above)
                    (row + (x * term.size + channel) * 4).store(blend)

    def column(self, term: Term, x: Value) -> tuple[Value, Value]:
        """Return the address of the cached pixel left of `x`, and the weight of the next one."""
        table, row = self._places[term]
        entry = table + x * _COLUMN_BYTES
        return row + entry.load(INT32).cast("zext", INT), (entry + 4).load(FLOAT).splat()
