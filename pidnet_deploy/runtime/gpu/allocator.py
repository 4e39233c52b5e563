"""Allocating the images and masks that callers keep, in pinned or device memory."""

import ctypes
import math
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.runtime.gpu.arrays import GpuArray, GpuLogits, contiguous
from pidnet_deploy.runtime.gpu.driver import Gpu, Memory, Pinned

_MOST_PINNED = 2**29  # bytes; it cannot be swapped
_MOST_IDLE = 64
_MOST_LOGITS, _MOST_LOGITS_BYTES = 16, 2**27  # that results keep on the device
_SLAB_ARRAYS, _SLAB_BYTES = 16, 2**25  # the most in one allocation of device memory
_ALIGNMENT = 256


class Allocator:
    """Reuses or subdivides blocks, because a driver allocation takes longer than a frame."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pinned: weakref.WeakSet[Pinned] = weakref.WeakSet()
        self._idle: list[Pinned] = []  # finalizers append to this, and must take no lock
        self._slab: Memory | None = None
        self._slab_used = 0
        self._logits: weakref.WeakSet[Memory] = weakref.WeakSet()
        self._idle_logits: list[Memory] = []
        self._lock = threading.Lock()

    def host_array(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """Return a pinned array, or an ordinary one once the limit on pinned memory is reached."""
        size = _block_size(shape)
        with self._lock:
            block = self._reuse(size)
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
        """Return an array in device memory. The GPU must be current.

        The caller's kernels may still read an array that it has dropped, on a stream unknown to
        us, and waiting for the whole device would break any thread's graph capture. So this memory
        is never reused: arrays are cut from a slab, which the driver frees after the last of them.
        """
        size = -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
        with self._lock:
            if self._slab is None or self._slab_used + size > self._slab.size:
                self._slab = None  # first, so that both need not fit at once
                count = max(min(_SLAB_ARRAYS, _SLAB_BYTES // size), 1)
                self._slab, self._slab_used = Memory(self._gpu, count * size), 0
            address = self._slab.address + self._slab_used
            self._slab_used += size
            return contiguous(address, shape, self._slab)

    def gpu_logits(self, shape: tuple[int, ...]) -> GpuLogits | None:
        """Return room for a result's logits, or None if results already hold their share."""
        size = 4 * math.prod(shape)
        with self._lock:
            while self._idle_logits and self._idle_logits[-1].size < size:
                self._idle_logits.pop()
            if self._idle_logits:
                block = self._idle_logits.pop()
            else:
                held = [block.size for block in self._logits]
                if len(held) >= _MOST_LOGITS or sum(held) + size > _MOST_LOGITS_BYTES:
                    return None
                self._logits.add(block := Memory(self._gpu, size))
        logits = GpuLogits(block, shape)
        weakref.finalize(logits, self._idle_logits.append, block).atexit = False
        return logits

    def is_pinned(self, array: NDArray[np.uint8]) -> bool:
        """Say whether a host array is pinned."""
        address = array.ctypes.data
        with self._lock:
            return any(0 <= address - block.address < block.size for block in self._pinned)

    def free_idle(self) -> None:
        """Free the blocks that nobody holds."""
        with self._lock:
            self._idle.clear()
            self._idle_logits.clear()
            self._slab = None

    def _pinned_bytes(self) -> int:
        return sum(block.size for block in self._pinned)

    def _reuse(self, size: int) -> Pinned | None:
        del self._idle[:-_MOST_IDLE]
        for index in reversed(range(len(self._idle))):
            if self._idle[index].size == size:
                return self._idle.pop(index)
        return None


def _block_size(shape: tuple[int, ...]) -> int:
    """Round up to a power of two, so that images of many sizes share a few blocks."""
    return 1 << max(math.prod(shape) - 1, 4095).bit_length()
