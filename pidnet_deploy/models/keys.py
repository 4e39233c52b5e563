"""Renaming another project's state-dict keys by a table of rules."""

import re
from collections.abc import Callable

Rules = tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]

# The residual blocks of torchvision's ResNet, which most projects copy.
RESNET: Rules = (
    (r"\b(layer.*)\.conv(\d)\.", r"\1.conv\2.conv."),
    (r"\b(layer.*)\.bn(\d)\.", r"\1.conv\2.bn."),
    (r"\.downsample\.0\.", ".shortcut.conv."),
    (r"\.downsample\.1\.", ".shortcut.bn."),
)
# DDRNet's stem, pyramid and heads, which PIDNet's authors kept.
DDRNET_PARTS: Rules = (
    (r"^conv1\.0\.", "stem.0.conv."),
    (r"^conv1\.1\.", "stem.0.bn."),
    (r"^conv1\.3\.", "stem.1.conv."),
    (r"^conv1\.4\.", "stem.1.bn."),
    (r"^layer1\.", "stem.2."),
    (r"^layer2\.", "stem.3."),
    (r"^layer([345])\.", r"context\1."),
    (r"^layer([345])_\.", r"detail\1."),
    (r"^(spp\.\w+)\.[01]\.", r"\1.bn."),
    (r"^(spp\.\w+)\.[23]\.", r"\1.conv."),
    (r"^spp\.scale0\.", "spp.base."),
    *((rf"^spp\.scale{n + 1}\.", f"spp.scales.{n}.") for n in range(4)),
    *((rf"^spp\.process{n + 1}\.", f"spp.mix.{n}.") for n in range(4)),
    (r"^final_layer\.", "head."),
    (r"^(\w*head\w*)\.(bn|conv)1\.", r"\1.hidden.\2."),
    (r"^(\w*head\w*)\.(bn|conv)2\.", r"\1.scores.\2."),
)


def rewrite(key: str, rules: Rules) -> str:
    """Apply every rule, each to the result of the one before."""
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key, count=1)
    return key
