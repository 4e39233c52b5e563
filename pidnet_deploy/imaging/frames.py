"""A camera's frame in any of its pixel formats, on the host or on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, NamedTuple

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import check_size

Format = Literal["rgb", "bgr", "nv12", "yuyv", "i420"]
Matrix = Literal["bt601", "bt709", "bt2020"]
Roi = tuple[int, int, int, int]  # x, y, width, height


class Plane(NamedTuple):
    """A block of memory. Each of its elements serves 2**down rows and 2**across columns."""

    down: int
    across: int


class Channel(NamedTuple):
    """Where a row of R, G or B, or of Y, U or V, lies in its plane."""

    plane: int
    offset: int  # bytes before the first sample
    step: int  # bytes from one sample to the next
    across: int  # a sample serves 2**across columns


class Layout(NamedTuple):
    """A pixel format."""

    planes: tuple[Plane, ...]
    channels: tuple[Channel, Channel, Channel]
    is_yuv: bool = True


_FULL, _HALF = Plane(0, 0), Plane(1, 1)
_RED, _GREEN, _BLUE = (Channel(0, offset, 3, 0) for offset in range(3))
_LUMA = Channel(0, 0, 1, 0)
LAYOUTS: dict[Format, Layout] = {
    "rgb": Layout((_FULL,), (_RED, _GREEN, _BLUE), is_yuv=False),
    "bgr": Layout((_FULL,), (_BLUE, _GREEN, _RED), is_yuv=False),
    "nv12": Layout((_FULL, _HALF), (_LUMA, Channel(1, 0, 2, 1), Channel(1, 1, 2, 1))),
    "yuyv": Layout((Plane(0, 1),), (Channel(0, 0, 2, 0), Channel(0, 1, 4, 1), Channel(0, 3, 4, 1))),
    "i420": Layout((_FULL, _HALF, _HALF), (_LUMA, Channel(1, 0, 1, 1), Channel(2, 0, 1, 1))),
}
# The shares of red and of blue in luma.
LUMA_SHARES: dict[Matrix, tuple[float, float]] = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
}


class ColourSpace(NamedTuple):
    """What YUV values mean. The limited range has Y from 16 to 235, and U and V from 16 to 240."""

    matrix: Matrix = "bt601"
    full_range: bool = False

    @property
    def scales(self) -> tuple[int, float, float]:
        """Return black's Y, and the shares of 255 that Y's range and that of U and V take."""
        return (0, 1, 1) if self.full_range else (16, 219 / 255, 224 / 255)


@dataclass(frozen=True)
class Frame:
    """An image of `size`, whose first pixel is at `origin` (row, column) of its planes.

    A plane is a uint8 array of (rows, elements, bytes). On the host its rows are contiguous.
    """

    planes: tuple[Any, ...]
    size: Size
    format: Format = "rgb"
    colour_space: ColourSpace = ColourSpace()  # noqa: RUF009
    origin: Size = (0, 0)  # not 0 only where a crop starts inside a sample of U and V

    @classmethod
    def of(cls, image: Any, format: Format = "rgb") -> "Frame":
        """Wrap a (height, width, 3) array."""
        return cls((image,), (image.shape[0], image.shape[1]), format)

    @property
    def layout(self) -> Layout:
        """Return where its channels lie."""
        return LAYOUTS[self.format]

    @property
    def on_gpu(self) -> bool:
        """Say whether its planes are in device memory."""
        return hasattr(self.planes[0], "__cuda_array_interface__")

    def with_planes(self, convert: Callable[[Any], Any]) -> "Frame":
        """Return the same image, with each plane copied or moved by `convert`."""
        planes = tuple(map(convert, self.planes))
        return Frame(planes, self.size, self.format, self.colour_space, self.origin)

    def crop(self, top: int, left: int, size: Size) -> "Frame":
        """Return a view of a part."""
        top, left, shifts = top + self.origin[0], left + self.origin[1], self.layout.planes
        origin = top % 2 ** shifts[-1].down, left % 2 ** shifts[-1].across
        planes = tuple(
            plane[
                (top - origin[0]) >> down : ((top + size[0] - 1) >> down) + 1,
                (left - origin[1]) >> across : ((left + size[1] - 1) >> across) + 1,
            ]
            for plane, (down, across) in zip(self.planes, shifts, strict=True)
        )
        return replace(self, planes=planes, size=size, origin=origin)

    def region(self, roi: Roi) -> "Frame":
        """Return a region of interest, which must lie inside the image."""
        x, y, width, height = roi
        if x + width > self.size[1] or y + height > self.size[0]:
            raise PidnetError(
                f"the region x={x} y={y} width={width} height={height} reaches outside the image,"
                f" which is {self.size[1]} wide and {self.size[0]} high"
            )
        return self.crop(y, x, (height, width))


def checked_roi(roi: Any) -> Roi:
    """Validate a `roi` argument."""
    match roi.tolist() if hasattr(roi, "tolist") else roi:
        case (Integral(), Integral(), Integral(), Integral()) as values:
            x, y, width, height = map(int, values)
            if min(x, y) >= 0 and min(width, height) > 0:
                return x, y, width, height
    raise PidnetError(
        f"a region is x, y, width and height in whole pixels, none negative or empty, not {roi!r}"
    )


def yuv_frame(array: Any, format: Format, colour_space: ColourSpace) -> Frame:
    """Split an array into its planes. It is shaped as OpenCV has these formats."""
    shape = tuple(array.shape)
    if len(shape) == 3 and shape[2] == (2 if format == "yuyv" else 1):
        shape = shape[0], shape[1] * shape[2]
    if format == "yuyv":
        if len(shape) != 2 or shape[1] % 4:
            raise PidnetError(
                f"a YUYV frame is (height, width, 2), with an even width, not {array.shape}"
            )
        check_size(height := shape[0], width := shape[1] // 2, "the frame")
        return Frame((array.reshape(height, width // 2, 4),), (height, width), format, colour_space)
    if len(shape) != 2 or shape[0] % 3 or shape[1] % 2:
        raise PidnetError(
            f"an {format.upper()} frame is (height * 3 // 2, width), with an even height and"
            f" width, not {array.shape}"
        )
    check_size(height := shape[0] // 3 * 2, width := shape[1], "the frame")
    rows = array.reshape(*shape, 1)
    if format == "nv12":
        chroma = [rows[height:].reshape(height // 2, width // 2, 2)]
    else:
        both = rows[height:].reshape(height, width // 2, 1)
        chroma = [both[: height // 2], both[height // 2 :]]
    return Frame((rows[:height], *chroma), (height, width), format, colour_space)
