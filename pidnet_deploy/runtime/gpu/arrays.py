"""Arrays on the GPU, exchanged through `__cuda_array_interface__`."""

import sys
from dataclasses import dataclass
from typing import Any

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import check_size
from pidnet_deploy.runtime.gpu.driver import Gpu, api, call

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


def contiguous(address: int, shape: tuple[int, ...], owner: object) -> GpuArray:
    """Describe a contiguous image or mask."""
    strides = (shape[1] * shape[2], shape[2], 1) if len(shape) == 3 else (shape[1], 1)
    return GpuArray(address, shape, strides, owner)


def gpu_image(image: Any, gpu: Gpu) -> GpuArray:
    """Validate another library's array. Any strides will do, and a fourth channel is ignored."""
    interface = image.__cuda_array_interface__
    shape, address = tuple(interface["shape"]), interface["data"][0]
    if interface["typestr"][1:] != "u1" or len(shape) != 3 or shape[2] not in (3, 4):
        raise PidnetError(
            f"the GPU array is {interface['typestr']} with shape {shape}; pass uint8 pixels"
            " shaped (height, width, 3). A channels-first tensor can be permuted with no copy"
        )
    check_size(shape[0], shape[1], "the image")
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with gpu.current():
        index = call("cuPointerGetAttribute", attribute, address)
    if index != gpu.index:
        raise PidnetError(f"the image is on cuda:{index} and the engine is on cuda:{gpu.index}")
    strides = tuple(interface.get("strides") or contiguous(address, shape, None).strides)
    return GpuArray(address, (*shape[:2], 3), strides, image, _producing_stream(image, interface))


def _producing_stream(image: Any, interface: dict[str, Any]) -> int:
    torch = sys.modules.get("torch")  # no tensor exists unless it has been imported
    if torch is not None and isinstance(image, torch.Tensor):  # whose interface names no stream
        return int(torch.cuda.current_stream(image.device).cuda_stream) or _LEGACY_DEFAULT_STREAM
    return int(interface.get("stream") or _LEGACY_DEFAULT_STREAM)
