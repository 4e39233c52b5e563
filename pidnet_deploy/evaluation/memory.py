"""Peak memory and start-up time, measured in a process that does nothing else."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from pidnet_deploy.core.devices import parse_device
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.runtime.gpu.driver import open_gpu
from pidnet_deploy.runtime.segmenter import Segmenter

_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.child(sys.argv[1])"


class MemoryUse(Struct, frozen=True):
    """The memory and the time that a new process needs to segment a few images."""

    host_mib: float | None  # the peak resident size, interpreter and libraries included
    gpu_mib: float | None  # the growth in the GPU's used memory, without the CUDA context
    first_mask_s: float | None  # from the start of the process
    failure: str | None = None  # a small device may have no room for a second process


def open_segmenter(**options: Any) -> Callable[[Pixels], object]:
    """Return the function that is measured by default."""
    return Segmenter(**options).predict


def measure_memory(
    image: Pixels, options: dict[str, Any], opener: str = f"{__name__}:open_segmenter"
) -> MemoryUse:
    """In a new process, call `opener` ("module:function") with `options`, and run its result."""
    job = json.dumps([opener, options, image.shape, time.time()])
    command = [sys.executable, "-c", _CHILD, job, *sys.path]
    child = subprocess.run(command, input=image.tobytes(), capture_output=True, check=False)
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return MemoryUse(None, None, None, reason or f"exit code {child.returncode}")
    return msgspec.json.decode(child.stdout.splitlines()[-1], type=MemoryUse)


def child(job: str) -> None:
    """Run in the new process: segment the image on stdin, and print the figures as JSON."""
    opener, options, shape, started = json.loads(job)
    image = np.frombuffer(sys.stdin.buffer.read(), np.uint8).reshape(shape)
    index = parse_device(options.get("device", "cpu"))
    gpu = None if index is None else open_gpu(index)
    before = gpu.used_bytes() if gpu else 0
    module, _, function = opener.partition(":")
    segment = getattr(import_module(module), function)(**options)
    segment(image)
    first = time.time() - started
    for _ in range(2):
        segment(image)
    on_gpu = (gpu.used_bytes() - before) / 2**20 if gpu else None
    sys.stdout.write(f"\n{msgspec.json.encode(MemoryUse(_peak_mib(), on_gpu, first)).decode()}\n")


def _peak_mib() -> float | None:
    # getrusage would not do: its peak is inherited from the parent process.
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) / 1024
    return None
