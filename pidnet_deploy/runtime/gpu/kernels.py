"""Launching the kernels of imaging/pipeline.cu."""

from ctypes import c_int, c_longlong, c_void_p
from typing import Any

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.imaging.ptx import PTX
from pidnet_deploy.runtime.gpu.arrays import GpuArray
from pidnet_deploy.runtime.gpu.driver import Gpu, Stream, call

_BLOCK = (32, 8)
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "resize": (c_void_p, c_int, c_int, c_longlong, c_longlong, c_longlong, c_void_p, c_int, c_int),
    "winners": (c_void_p, c_int, c_int, c_int, c_void_p, c_void_p),
    "mask": (c_void_p, c_void_p, c_int, c_int, c_int, c_void_p, c_int, c_int, c_int),
}
LogitsShape = tuple[int, int, int]  # classes, height, width


class Kernels:
    """The kernels, loaded on one GPU. Integer arguments are device addresses."""

    def __init__(self, gpu: Gpu) -> None:
        module = call("cuModuleLoadData", PTX.read_bytes() + b"\0")
        gpu.free_with(self, "cuModuleUnload", module)
        self._functions = {
            name: call("cuModuleGetFunction", module, name.encode()) for name in _PARAMETERS
        }

    def resize(self, stream: Stream, image: GpuArray, bgr: bool, out: int, size: Size) -> None:
        """Write `image` to `out` as contiguous RGB of the given size."""
        row, pixel, channel = image.strides
        red, channel = (image.address + 2 * channel, -channel) if bgr else (image.address, channel)
        self._launch("resize", stream, size, red, *image.shape[:2], row, pixel, channel, out, *size)

    def winners(self, stream: Stream, logits: int, shape: LogitsShape, out: int, flag: int) -> None:
        """Write the argmax at the logits' own size, and set `flag` if a logit is not finite."""
        self._launch("winners", stream, shape[1:], logits, *shape, out, flag)

    def mask(
        self,
        stream: Stream,
        logits: int,
        winners: int,
        shape: LogitsShape,
        out: int,
        size: Size,
        align_corners: bool,
    ) -> None:
        """Write the mask at the given size."""
        self._launch("mask", stream, size, logits, winners, *shape, out, *size, int(align_corners))

    def _launch(self, name: str, stream: Stream, size: Size, *values: int) -> None:
        grid = -(-size[1] // _BLOCK[0]), -(-size[0] // _BLOCK[1]), 1
        arguments = values, _PARAMETERS[name]
        function = self._functions[name]
        call("cuLaunchKernel", function, *grid, *_BLOCK, 1, 0, stream.handle, arguments, 0)
