"""Translation of the authors' and mmsegmentation's state-dict keys into ours."""

import re

from pidnet_deploy.models.architecture import StateDict
from pidnet_deploy.models.keys import DDRNET_PARTS, RESNET, Rules, rewrite

_AUTHORS: Rules = (
    *RESNET,
    *DDRNET_PARTS,
    (r"(compression\d|diff\d|f_[xy]|conv_[pi])\.0\.", r"\1.conv."),
    (r"(compression\d|diff\d|f_[xy]|conv_[pi])\.1\.", r"\1.bn."),
    (r"^dfm\.conv\.[01]\.", "dfm.conv.bn."),
    (r"^dfm\.conv\.[23]\.", "dfm.conv.conv."),
    (r"^layer([345])_d\.", r"boundary\1."),
    (r"^compression([34])\.", r"pag\1.lateral."),
    (r"\.f_x\.", ".query."),
    (r"\.f_y\.", ".key."),
    (r"^diff([34])\.", r"boundary_add\1.lateral."),
    (r"^spp\.scale_process\.", "spp.mix."),
    (r"^dfm\.conv_p\.", "bag.detail."),
    (r"^dfm\.conv_i\.", "bag.context."),
    (r"^seghead_p\.", "detail_head."),
    (r"^seghead_d\.", "boundary_head."),
)

_MMSEG = (
    (r"^backbone\.", ""),
    (r"^stem\.4\.", "stem.3."),
    *((rf"^i_branch_layers\.{n}\.", f"context{n + 3}.") for n in range(3)),
    *((rf"^p_branch_layers\.{n}\.", f"detail{n + 3}.") for n in range(3)),
    *((rf"^d_branch_layers\.{n}\.", f"boundary{n + 3}.") for n in range(3)),
    *((rf"^compression_{n}\.", f"pag{n + 2}.lateral.") for n in (1, 2)),
    *((rf"^pag_{n}\.f_p\.", f"pag{n + 2}.query.") for n in (1, 2)),
    *((rf"^pag_{n}\.f_i\.", f"pag{n + 2}.key.") for n in (1, 2)),
    *((rf"^diff_{n}\.", f"boundary_add{n + 2}.lateral.") for n in (1, 2)),
    (r"^spp\.scales\.0\.", "spp.base."),
    *((rf"^spp\.scales\.{n + 1}\.1\.", f"spp.scales.{n}.") for n in range(4)),
    (r"^spp\.processes\.", "spp.mix."),
    (r"^dfm\.f_p\.", "bag.detail."),
    (r"^dfm\.f_i\.", "bag.context."),
    (r"^decode_head\.conv_seg\.", "head.scores.conv."),
    (r"^decode_head\.p_cls_seg\.", "detail_head.scores.conv."),
    (r"^decode_head\.d_cls_seg\.", "boundary_head.scores.conv."),
    (r"^decode_head\.i_head\.", "head."),
    (r"^decode_head\.p_head\.", "detail_head."),
    (r"^decode_head\.d_head\.", "boundary_head."),
    (r"head\.conv\.", "head.hidden."),
    (r"head\.norm\.", "head.scores.bn."),
)

_BOTH: Rules = (
    (r"\.downsample\.", ".shortcut."),
    (r"^(detail5|boundary4|boundary5)\.0\.", r"\1."),
    (r"^boundary3\.", "fork.boundary."),
    (r"^detail3\.0\.", "fork.detail."),
    (r"^detail3\.([0-9]{1,3})\.", lambda found: f"detail3.{int(found[1]) - 1}."),
    (r"^spp\.compression\.", "spp.compress."),
    (r"^spp\.", "pyramid."),
    (r"^dfm\.conv\.", "bag.mix."),
)

_LOSS_BUFFERS = re.compile(r"(sem_loss|sb_loss|bd_loss)\.")


def translate_keys(keys: list[str]) -> dict[str, str] | None:
    """Map each key to ours, or return None if they are not PIDNet's.

    The buffers of the loss functions are left out. Keys that no rule knows pass through, for the
    strict load to refuse.
    """
    rules: Rules = ()
    if not any(key.startswith("context3.") for key in keys):
        rules = (_MMSEG if _is_mmseg(keys) else _AUTHORS) + _BOTH
    names = {key: rewrite(key, rules) for key in keys if not _LOSS_BUFFERS.match(key)}
    has_context = any(name.startswith("context4.") for name in names.values())
    return names if has_context and "stem.0.conv.weight" in names.values() else None


def implied_tensors(state: StateDict, original_keys: list[str]) -> StateDict:
    """Return zeros for the stem's biases, which mmsegmentation does not have."""
    convs = ("stem.0.conv", "stem.1.conv") if _is_mmseg(original_keys) else ()
    weights = {conv: state[f"{conv}.weight"] for conv in convs if f"{conv}.weight" in state}
    return {f"{conv}.bias": weight.new_zeros(weight.shape[:1]) for conv, weight in weights.items()}


def _is_mmseg(keys: list[str]) -> bool:
    return any("i_branch_layers." in key for key in keys)
