"""Compiles pipeline.cu to the PTX that the package ships: `python -m pidnet_deploy.imaging.ptx`.

Shipping PTX means that running needs only the driver. The `dev` extra pins an early NVRTC,
because a driver reads no PTX newer than itself.
"""

import ctypes
from pathlib import Path

from pidnet_deploy.core.files import write_bytes

SOURCE = Path(__file__).with_name("pipeline.cu")
PTX = SOURCE.with_suffix(".ptx")
_OPTIONS = (b"--gpu-architecture=compute_70", b"--std=c++17")


def compile_ptx() -> bytes:
    """Return the PTX of the current source."""
    from importlib.metadata import files  # which is slow to import

    # cuda-bindings would load the NVRTC of its own release, not the pinned one.
    libraries = {file.name: str(file.locate()) for file in files("nvidia-cuda-nvrtc-cu12") or ()}
    ctypes.CDLL(libraries["libnvrtc-builtins.so.12.0"])
    nvrtc = ctypes.CDLL(libraries["libnvrtc.so.12"])
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE.read_bytes(), b"", 0, None, None)
    options = (ctypes.c_char_p * len(_OPTIONS))(*_OPTIONS)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), options)
    result = "nvrtcGetProgramLog" if failed else "nvrtcGetPTX"
    nvrtc[f"{result}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[result](program, text)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise RuntimeError(text.value.decode())
    return text.value


if __name__ == "__main__":
    write_bytes(PTX, compile_ptx())
