"""From what a user passes to a `Frame`."""

import os
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from pidnet_deploy.core.errors import PidnetError, check_choice
from pidnet_deploy.imaging.bit_depth import to_eight_bits
from pidnet_deploy.imaging.frames import (
    LAYOUTS,
    ColourSpace,
    Format,
    Frame,
    Matrix,
    Roi,
    checked_roi,
    yuv_frame,
)
from pidnet_deploy.imaging.images import to_pixels
from pidnet_deploy.runtime.pipeline import Pipeline


@dataclass(frozen=True)
class FrameOptions:
    """The options of `Segmenter.predict`, once they are validated."""

    format: Format
    colour_space: ColourSpace
    roi: Roi | None

    @classmethod
    def of(
        cls,
        bgr: bool = False,
        format: str | None = None,
        matrix: str | None = None,
        full_range: bool = False,
        roi: Roi | None = None,
    ) -> "FrameOptions":
        """Validate them."""
        name: Any = str(format or ("bgr" if bgr else "rgb")).lower()
        check_choice("format", name, get_args(Format))
        if bgr and name != "bgr":
            raise PidnetError(f"bgr=True and format={format!r} disagree; pass one of them")
        if not isinstance(full_range, bool | np.bool_):
            raise PidnetError(f"full_range is True or False, not {full_range!r}")
        if (matrix or full_range) and not LAYOUTS[name].is_yuv:
            raise PidnetError("matrix and full_range describe YUV frames; pass their format too")
        standard: Any = str(matrix or "bt601").lower().replace(".", "")
        check_choice("matrix", standard, get_args(Matrix))
        region = None if roi is None else checked_roi(roi)
        return cls(name, ColourSpace(standard, bool(full_range)), region)

    def read(self, image: Any, bits: int | None, pipeline: Pipeline[Any]) -> Frame:
        """Return the part of an image that is to be segmented, with no copy if it is an array."""
        frame = image if isinstance(image, Frame) else self._frame(image, bits, pipeline)
        return frame.region(self.roi) if self.roi else frame

    def _frame(self, image: Any, bits: int | None, pipeline: Pipeline[Any]) -> Frame:
        is_file = isinstance(image, str | os.PathLike) or hasattr(image, "getbands")
        if is_file and self.format != "rgb":
            option = "bgr=True" if self.format == "bgr" else f"format={self.format!r}"
            raise PidnetError(f"{option} is for arrays; files and PIL images are always RGB")
        is_yuv = LAYOUTS[self.format].is_yuv
        if hasattr(image, "__cuda_array_interface__"):
            array = pipeline.accept_gpu_array(image, is_yuv)
        else:
            array = _yuv_bytes(image, bits) if is_yuv else to_pixels(image, bits)
        if is_yuv:
            return yuv_frame(array, self.format, self.colour_space)
        return Frame.of(array, self.format)


def _yuv_bytes(image: Any, bits: int | None) -> Any:
    if isinstance(image, np.ndarray) and image.dtype == np.uint16 and image.size and bits:
        return to_eight_bits(image, bits, "the frame")
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8):
        kind = getattr(image, "dtype", type(image).__name__)
        raise PidnetError(f"a YUV frame is a uint8 array, or uint16 with bits, not {kind}")
    return image if image[:1].flags.c_contiguous else np.ascontiguousarray(image)
