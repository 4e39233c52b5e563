"""The table of network sizes."""

from dataclasses import dataclass, replace
from typing import Literal

from msgspec.structs import asdict

from pidnet_deploy.artifacts.card import Switches
from pidnet_deploy.core.errors import PidnetError


@dataclass(frozen=True)
class Variant:
    """What sets one PIDNet apart from another."""

    name: str
    width: int  # the paper's C
    depth: int  # blocks in each stage of the stem and of the detail branch
    context_depth: int  # blocks in each stage of the context branch
    pyramid: Literal["pappm", "dappm"]
    pyramid_width: int
    fusion: Literal["add", "light-bag", "bag"]
    head_width: int
    wide_boundary: bool  # basic blocks of width 2C, in place of a narrow block and a bottleneck
    lateral: Literal["none", "add", "pag"] = "pag"
    widest_pool: bool = True

    @property
    def base(self) -> str:
        """Name the size: s, m or l."""
        return self.name.partition("-")[0]

    def switched(self, switches: Switches) -> "Variant":
        """Apply an ablation."""
        return replace(self, **{k: v for k, v in asdict(switches).items() if v is not None})


VARIANTS = {
    "s": Variant("s", 32, 2, 3, "pappm", 96, "light-bag", 128, False),
    "m": Variant("m", 64, 2, 3, "pappm", 96, "light-bag", 128, False),
    "l": Variant("l", 64, 3, 4, "dappm", 112, "bag", 256, True),
    "s-simple": Variant("s-simple", 32, 2, 3, "pappm", 96, "add", 128, False, lateral="add"),
}


def find_variant(name: str) -> Variant:
    """Look up "s", "M" or "PIDNet-L"."""
    key = str(name).lower().removeprefix("pidnet").lstrip("-_")
    if key not in VARIANTS:
        raise PidnetError(f"unknown variant {name!r}; choose from {', '.join(VARIANTS)}")
    return VARIANTS[key]
