"""Finding an overflow before a kernel that would hide it."""

import triton
import triton.language as tl

BLOCK = 4096  # values that one program reads


@triton.jit
def flag_not_finite(
    values: tl.tensor, flag: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Write NaN to `flag` if any of the values is NaN or infinite."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.sum(tl.load(values + index, index < count, 0.0).to(tl.float32) * 0.0, 0)
    tl.store(flag, total, total != 0.0)  # infinity times zero is NaN
