"""What the processor offers. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES cap it, as they do for Numba."""

import os
import sys
from dataclasses import dataclass
from functools import cache

from llvmlite import binding

LINE = 64  # bytes in a cache line


@dataclass(frozen=True)
class Target:
    """The processor that code is compiled for."""

    name: str
    features: str  # as LLVM lists them

    def has(self, feature: str) -> bool:
        """Say whether an instruction set is on offer."""
        return f"+{feature}" in self.features.split(",")

    @property
    def supported(self) -> bool:
        """Say whether the kernels are tuned for this kind of processor."""
        return self.has("avx2") and self.has("fma") and sys.platform == "linux"

    @property
    def lanes(self) -> int:
        """Return the number of floats in a vector."""
        return 16 if self.has("avx512bw") else 8

    @property
    def accumulators(self) -> int:
        """Return the number of registers that a matrix product may fill with sums."""
        return 24 if self.lanes == 16 else 12

    @property
    def vnni(self) -> bool:
        """Say whether bytes can be multiplied and summed into 32 bits, with no saturation."""
        return self.has("avx512vnni" if self.lanes == 16 else "avxvnni")


@cache
def host() -> Target:
    """Describe this processor."""
    name = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    return Target(name, binding.get_host_cpu_features().flatten() if features is None else features)
