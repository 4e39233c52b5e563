"""The migration of cards from format version 1, which releases up to 0.3 wrote.

Those knew only four PIDNets. Their shapes are repeated here because they must never change, and
because a card is read without the `models` package.
"""

from typing import Any, Literal

import msgspec

# Base width, blocks in a stage of the detail and context branches, pyramid and head widths.
_SIZES = {"s": (32, 2, 3, 96, 128), "m": (64, 2, 3, 96, 128), "l": (64, 3, 4, 112, 256)}


class _Ablation(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    lateral: Literal["none", "add", "pag"] | None = None
    fusion: Literal["add", "light-bag", "bag"] | None = None
    pyramid: Literal["pappm", "dappm"] | None = None
    widest_pool: bool | None = None


class _Network(msgspec.Struct):
    variant: Literal["s", "m", "l", "s-simple"]
    network: _Ablation = msgspec.field(default_factory=_Ablation)


def migrate(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a version 1 card's fields as version 2's."""
    old = msgspec.convert(fields, _Network)
    return fields | {
        "format_version": 2,
        "architecture": "pidnet",
        "title": f"PIDNet-{old.variant.upper()}",
        "config": _config(old.variant) | msgspec.to_builtins(old.network),
        "output_stride": 8,
        "align_corners": True,
    }


def _config(variant: str) -> dict[str, Any]:
    def basic(width: int, shortcut: str = "identity") -> dict[str, Any]:
        return {"inner": [width], "width": width, "shortcut": shortcut}

    def bottleneck(width: int, shortcut: str = "conv") -> dict[str, Any]:
        return {"inner": [width // 2] * 2, "width": width, "shortcut": shortcut}

    c, m, n, pyramid, head = _SIZES[variant[0]]
    large, simple = variant == "l", variant == "s-simple"
    return {
        "stem": [c, c],
        "stage1": [basic(c)] * m,
        "stage2": [basic(2 * c, "conv")] + [basic(2 * c)] * (m - 1),
        "context3": [basic(4 * c, "conv")] + [basic(4 * c)] * (n - 1),
        "context4": [basic(8 * c, "conv")] + [basic(8 * c)] * (n - 1),
        "context5": [bottleneck(16 * c), bottleneck(16 * c, "identity")],
        "detail3": [basic(2 * c)] * m,
        "detail4": [basic(2 * c)] * m,
        "detail5": bottleneck(4 * c),
        "boundary3": basic(2 * c) if large else basic(c, "conv"),
        "boundary4": basic(2 * c) if large else bottleneck(2 * c),
        "boundary5": bottleneck(4 * c),
        "lateral": "add" if simple else "pag",
        "pag_widths": [c, c],
        "pyramid": "dappm" if large else "pappm",
        "pyramid_width": pyramid,
        "pyramid_paths": [pyramid] * 4,
        "widest_pool": True,
        "fusion": "add" if simple else "bag" if large else "light-bag",
        "fusion_width": 4 * c,
        "head_width": head,
        "detail_head_width": head,
        "boundary_head_width": c,
    }
