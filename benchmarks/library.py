"""The C++ library, built and then called through its C interface, so that Python can time it."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int32, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import numpy as np

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.imaging.frames import LAYOUTS, Roi

ROOT = Path(__file__).parent.parent


class _Options(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("threads", "device")),
        ("precision", c_char_p),
        *((name, c_int32) for name in ("tile", "height", "width", "original_size")),
    )


class _Image(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("size", c_int32 * 2),
        ("stride", c_size_t),
        *((name, c_int32) for name in ("format", "matrix", "full_range", "bits")),
        ("roi", c_int32 * 4),
        ("chroma", c_void_p * 2),
    )


@cache
def library() -> ctypes.CDLL:
    """Build it in `build` under the current folder."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for line in (["-S", ROOT / "engines", "-B", "build"], ["--build", "build", "-j2"]):
        subprocess.run(["cmake", *line], check=True, stdout=subprocess.DEVNULL, env=env)
    loaded = ctypes.CDLL(os.path.abspath("build/libpidnet.so"))
    loaded.pidnet_open.restype, loaded.pidnet_last_error.restype = c_void_p, c_char_p
    loaded.pidnet_predict.argtypes = *[c_void_p] * 4, c_size_t
    return loaded


class CppSegmenter:
    def __init__(self, model: Path, tile: bool = False) -> None:
        options = ctypes.byref(_Options(tile=tile))
        self._handle = c_void_p(library().pidnet_open(bytes(model), options))

    def bind(
        self,
        frame: np.ndarray,
        size: Size,
        format: str = "rgb",
        roi: Roi = (0, 0, 0, 0),
        bits: int = 0,
        confidence: bool = False,
    ) -> Callable[[], np.ndarray]:
        """Return a call that segments this frame into one buffer."""
        mask = np.empty(roi[:1:-1] if any(roi) else size, np.uint8)
        scores = np.empty(mask.shape, np.float32)
        image = _Image(size=size, format=[*LAYOUTS].index(format), bits=bits, roi=roi)

        def predict() -> np.ndarray:
            image.data = frame.ctypes.data
            outputs = mask.ctypes.data, scores.ctypes.data if confidence else None, mask.size
            if library().pidnet_predict(self._handle, ctypes.byref(image), *outputs):
                raise RuntimeError(library().pidnet_last_error().decode())
            return mask

        return predict

    def close(self) -> None:
        library().pidnet_close(self._handle)
