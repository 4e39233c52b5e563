"""Arrays that start on a cache line."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pidnet_deploy.codegen.target import LINE


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return zeros that start on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    """Return a contiguous copy that starts on a cache line."""
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy
