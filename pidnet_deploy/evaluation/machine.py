"""The hardware and the software that a figure was measured on."""

import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from pidnet_deploy.core.devices import parse_device
from pidnet_deploy.core.version import VERSION
from pidnet_deploy.core.workers import usable_cores
from pidnet_deploy.runtime.gpu.driver import call, open_gpu

_LIBRARIES = "tensorrt tensorrt_rtx onnxruntime openvino torch triton numba nncf".split()


class Machine(Struct, frozen=True):
    """Where a measurement was made."""

    cpu: str
    cores: int
    gpu: str | None
    power_mode: str | None  # a Jetson's
    system: str
    versions: dict[str, str]

    def hardware(self) -> str:
        """Describe the hardware in one line. Timings are comparable where it is equal."""
        mode = self.power_mode and f"power mode {self.power_mode}"
        cores = "1 core" if self.cores == 1 else f"{self.cores} cores"
        return ", ".join(filter(None, [self.gpu, mode, self.cpu, cores]))

    def software(self) -> str:
        """List the versions in one line."""
        return ", ".join(f"{name} {number}" for name, number in self.versions.items())


def this_machine(device: str = "cpu") -> Machine:
    """Describe this machine, with the libraries that have been loaded."""
    versions = {"pidnet-deploy": VERSION, "python": platform.python_version()}
    for name in filter(sys.modules.get, _LIBRARIES):
        versions[name] = str(sys.modules[name].__version__).partition("-")[0]
    gpu = None
    if (index := parse_device(device)) is not None:
        gpu = open_gpu(index).describe()
        major, minor = divmod(call("cuDriverGetVersion"), 1000)
        versions["cuda-driver"] = f"{major}.{minor // 10}"
    system = f"{platform.system()} {platform.machine()}"
    return Machine(_cpu(), usable_cores(), gpu, power_mode(), system, versions)


def _cpu() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1]
    return platform.processor() or platform.machine()


def power_mode() -> str | None:
    """Return a Jetson's power mode, which changes its speed severalfold."""
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(["nvpmodel", "-q"], capture_output=True, timeout=5, check=False)
        match = re.search(r"Power Mode: *(.+)", answer.stdout.decode(errors="replace"))
        return match[1].strip() if match else "unknown"
    return None
