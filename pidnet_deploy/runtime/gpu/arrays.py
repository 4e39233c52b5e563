"""Arrays on the GPU, exchanged through `__cuda_array_interface__`."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import check_size
from pidnet_deploy.runtime.gpu.driver import Gpu, Memory, Stream, api, call

_LEGACY_DEFAULT_STREAM = 1


@dataclass(frozen=True)
class GpuArray:
    """A uint8 array in device memory, which torch, CuPy and PyCUDA can wrap with no copy."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    owner: object  # keeps the memory alive
    stream: int | None = None  # where the work that fills it was queued

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": "|u1",
            "stream": self.stream,
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.uint8]:
        """Copy a mask to the host."""
        if not (isinstance(self.owner, Memory) and self.strides == _strides(self.shape)):
            raise PidnetError("this array is on the GPU; copy it with the library that made it")
        return download(self.owner.gpu, self.address, np.empty(self.shape, np.uint8))

    def __getitem__(self, index: slice | tuple[slice, ...]) -> "GpuArray":
        """Return a view of neighbouring rows and columns."""
        address, shape = self.address, [*self.shape]
        for axis, part in enumerate(index if isinstance(index, tuple) else (index,)):
            start, stop, step = part.indices(shape[axis])
            assert step == 1
            address, shape[axis] = address + start * self.strides[axis], stop - start
        return replace(self, address=address, shape=tuple(shape))

    def reshape(self, *shape: int) -> "GpuArray":
        """Return a view in another shape. Unless the rows stay, they must have no gaps."""
        strides = _strides(shape)
        if shape[0] == self.shape[0]:
            strides = self.strides[0], *strides[1:]
        elif self.strides[0] != math.prod(self.shape[1:]):
            raise PidnetError("in this format, a frame on the GPU must have no gaps between rows")
        return replace(self, shape=shape, strides=strides)


@dataclass(frozen=True)
class GpuLogits:
    """One image's logits, which stay on the device unless someone reads them."""

    memory: Memory
    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.float32]:
        return download(self.memory.gpu, self.memory.address, np.empty(self.shape, np.float32))

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)


def download(gpu: Gpu, address: int, out: NDArray[Any]) -> NDArray[Any]:
    """Fill a host array from device memory that no queued work writes to."""
    with gpu.current():
        stream = Stream(gpu)
        call("cuMemcpyDtoHAsync", out.ctypes.data, address, out.nbytes, stream.handle)
        stream.wait()
    return out


def contiguous(address: int, shape: tuple[int, ...], owner: object) -> GpuArray:
    """Describe a contiguous image or mask."""
    return GpuArray(address, shape, _strides(shape), owner)


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def gpu_image(image: Any, gpu: Gpu, is_yuv: bool) -> GpuArray:
    """Validate another library's array. RGB may have any strides, and a fourth channel."""
    interface = image.__cuda_array_interface__
    shape, address = tuple(interface["shape"]), interface["data"][0]
    strides, kind = tuple(interface.get("strides") or _strides(shape)), interface["typestr"][1:]
    found = f"the GPU array is {interface['typestr']} with shape {shape}"
    if is_yuv:
        axes = zip(shape[1:], strides[1:], _strides(shape)[1:], strict=True)
        if kind != "u1" or any(length > 1 and a != b for length, a, b in axes):
            raise PidnetError(f"{found}; pass a uint8 frame whose rows are contiguous")
    elif kind != "u1" or len(shape) != 3 or shape[2] not in (3, 4):
        raise PidnetError(
            f"{found}; pass uint8 pixels shaped (height, width, 3). A channels-first tensor can"
            " be permuted with no copy"
        )
    else:
        check_size(shape[0], shape[1], "the image")
        shape = *shape[:2], 3
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with gpu.current():
        index = call("cuPointerGetAttribute", attribute, address)
    if index != gpu.index:
        raise PidnetError(f"the image is on cuda:{index} and the engine is on cuda:{gpu.index}")
    return GpuArray(address, shape, strides, image, _producing_stream(image, interface))


def _producing_stream(image: Any, interface: dict[str, Any]) -> int:
    torch = sys.modules.get("torch")  # no tensor exists unless it has been imported
    if torch is not None and isinstance(image, torch.Tensor):  # whose interface names no stream
        return int(torch.cuda.current_stream(image.device).cuda_stream) or _LEGACY_DEFAULT_STREAM
    return int(interface.get("stream") or _LEGACY_DEFAULT_STREAM)
