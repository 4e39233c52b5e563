"""Arrays for callers to keep, in pinned or device memory that is reused once they let go."""

import ctypes
import math
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.engines.arrays import GpuArray, packed
from pidnet_deploy.engines.driver import Gpu, Memory, Pinned, call

_MOST_PINNED = 2**29  # bytes; it cannot be swapped
_MOST_IDLE = 64


class _Loan:
    """Lives as long as the array that it backs."""


class Pool:
    """Allocating either kind of memory takes longer than a frame does, so blocks are recycled."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pinned: weakref.WeakSet[Pinned] = weakref.WeakSet()
        # Finalizers append to these two, and must take no lock.
        self._idle: list[Pinned | Memory] = []
        self._returned: list[
            Pinned | Memory
        ] = []  # which the caller's queued kernels may still be reading
        self._lock = threading.Lock()

    def host_array(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """Return a pinned array, or an ordinary one if callers hold all that may be pinned."""
        size = _block_size(shape)
        with self._lock:
            block = self._reuse(Pinned, size)
            if block is None:
                if self._pinned_bytes() + size > _MOST_PINNED:
                    self._idle.clear()
                if self._pinned_bytes() + size > _MOST_PINNED:
                    return np.empty(shape, np.uint8)
                with self._gpu.current():
                    block = Pinned(self._gpu, size)
                self._pinned.add(block)
        owner = (ctypes.c_ubyte * size).from_address(block.address)
        weakref.finalize(owner, self._idle.append, block).atexit = False
        return np.ndarray(shape, np.uint8, memoryview(owner))

    def gpu_array(self, shape: tuple[int, ...]) -> GpuArray:
        """Return an array in device memory. The GPU must be current."""
        size = _block_size(shape)
        with self._lock:
            if (count := len(self._returned)) >= _MOST_IDLE // 2:
                call("cuCtxSynchronize")
                self._idle.extend(self._returned[:count])
                del self._returned[:count]
            block = self._reuse(Memory, size) or Memory(self._gpu, size)
        loan = _Loan()
        weakref.finalize(loan, self._returned.append, block).atexit = False
        return packed(block.address, shape, loan)

    def holds(self, array: NDArray[np.uint8]) -> bool:
        """Say whether a host array is pinned."""
        address = array.ctypes.data
        with self._lock:
            return any(0 <= address - block.address < block.size for block in self._pinned)

    def release(self) -> None:
        """Free the blocks that nobody holds."""
        with self._lock:
            self._idle.clear()
            self._returned.clear()

    def _pinned_bytes(self) -> int:
        return sum(block.size for block in self._pinned)

    def _reuse(self, kind: type, size: int) -> Pinned | Memory | None:
        del self._idle[:-_MOST_IDLE]
        for index in reversed(range(len(self._idle))):
            if isinstance(self._idle[index], kind) and self._idle[index].size == size:
                return self._idle.pop(index)
        return None


def _block_size(shape: tuple[int, ...]) -> int:
    """Round up to a power of two, so that images of many sizes share a few blocks."""
    return 1 << max(math.prod(shape) - 1, 4095).bit_length()
