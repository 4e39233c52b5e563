"""Launching the kernels of imaging/pipeline.cu."""

from ctypes import c_float, c_int, c_longlong, c_void_p
from typing import Any

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.ptx import PTX
from pidnet_deploy.imaging.reference import rgb_coefficients
from pidnet_deploy.runtime.gpu.driver import Gpu, Stream, call

_BLOCK = (32, 8)
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "preprocess": (*[c_void_p] * 3, *[c_longlong] * 4, *[c_int] * 8, c_void_p, *[c_int] * 8),
    "winners": (c_void_p, c_int, c_int, c_int, c_void_p, c_void_p),
    "mask": (c_void_p, c_void_p, c_int, c_int, c_int, c_void_p, c_int, c_int, *[c_float] * 4),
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

    def preprocess(self, stream: Stream, frame: Frame, placement: Placement, out: int) -> None:
        """Write a frame that is on the device to `out`, as the network's input."""
        layout, addresses, strides = frame.layout, list[int](), list[int]()
        for index, offset, step, _ in layout.channels:
            plane = frame.planes[index]
            addresses.append(plane.address + offset * plane.strides[2])
            strides += plane.strides[0], step * plane.strides[1] // plane.shape[2]
        self._launch(
            *("preprocess", stream, placement.input),
            *(*addresses, *strides[:4], *layout.planes[-1], *frame.origin, *frame.size),
            *(*placement.content, out, *placement.input),
            *(rgb_coefficients(frame.colour_space) if layout.is_yuv else [0] * 6),
        )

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
        placement: Placement,
        align_corners: bool,
    ) -> None:
        """Write the mask at the image's size."""
        rows, columns = (placement.logit_line(n, shape[1 + n], align_corners) for n in (0, 1))
        size = placement.image
        self._launch("mask", stream, size, logits, winners, *shape, out, *size, *rows, *columns)

    def _launch(self, name: str, stream: Stream, size: Size, *values: float) -> None:
        grid = -(-size[1] // _BLOCK[0]), -(-size[0] // _BLOCK[1]), 1
        arguments = values, _PARAMETERS[name]
        function = self._functions[name]
        call("cuLaunchKernel", function, *grid, *_BLOCK, 1, 0, stream.handle, arguments, 0)
