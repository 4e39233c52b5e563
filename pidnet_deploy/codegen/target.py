"""What the processor offers. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES cap it, as they do for Numba."""

import os
import sys
from dataclasses import dataclass
from functools import cache

from llvmlite import binding

from pidnet_deploy.core.errors import PidnetError

LINE = 64  # bytes in a cache line
_AVX2 = "+avx,+avx2,+bmi2,+f16c,+fma"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
# The processors that code can be built for by name, as in GCC's and Clang's -march.
_PROCESSORS = {
    _AVX2: "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3",
    f"{_AVX2},+avxvnni": "alderlake raptorlake meteorlake gracemont",
    _AVX512: "x86-64-v4 skylake-avx512",
    f"{_AVX512},+avx512vnni": "cascadelake icelake-server tigerlake sapphirerapids znver4 znver5",
}
_ALIASES = {"avx2": "x86-64-v3", "avx512": "x86-64-v4"}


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


def named(name: str) -> Target:
    """Describe a processor by its name. "native" is this one."""
    known = {each: features for features, names in _PROCESSORS.items() for each in names.split()}
    wanted = str(name).strip().lower().replace("_", "-")
    if (wanted := _ALIASES.get(wanted, wanted)) == "native":
        return host()
    if wanted not in known:
        raise PidnetError(
            f"a CPU engine needs AVX2, and its target is native or one of {', '.join(known)};"
            f" not {name}"
        )
    return Target(wanted, known[wanted])


@cache
def host() -> Target:
    """Describe this processor."""
    name = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    return Target(name, binding.get_host_cpu_features().flatten() if features is None else features)
