"""Choosing the channels and blocks that lose least for the time they save, and removing them."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from pidnet_deploy.artifacts.card import Card, Size
from pidnet_deploy.compression.channels import ChannelGraph, Layout, trace_channels, width_of
from pidnet_deploy.evaluation.compression_results import Footprint
from pidnet_deploy.models.architecture import StateDict, Variant
from pidnet_deploy.models.network import Network
from pidnet_deploy.models.registry import variant_of

# Widths become multiples of this: a vector of AVX-512, and a tensor core's tile in FP16 and INT8.
MULTIPLE = 16
# What else takes time, in multiply-adds. These come from profiles of the CPU's kernels.
_STORE_COST = 24  # for each value that a conv writes
_POINTWISE_COST = 32  # for each value of a resize or a product
_WEIGHT_COST = 8  # for reading each weight


class Plan(NamedTuple):
    """What is left of a network."""

    widths: dict[int, int]  # of each group
    removed: frozenset[str] = frozenset()  # the paths of residual blocks


def cost(graph: ChannelGraph, plan: Plan | None = None) -> int:
    """Estimate the time that a network takes, in multiply-adds. This only guides the choice."""
    widths, removed = plan or Plan(graph.widths)
    total = 0
    for module, outputs, pixels, inputs, taps in graph.operations:
        if not _inside(module, removed):
            each = _STORE_COST if taps else _POINTWISE_COST
            products = width_of(inputs, widths) * taps * (pixels + _WEIGHT_COST)
            total += width_of(outputs, widths) * (products + each * pixels)
    return total


def plan_pruning(
    model: Network,
    graph: ChannelGraph,
    importance: Mapping[int, Tensor],
    target: float,
    final_target: float,
) -> Plan:
    """Remove what loses least for each unit of cost, until the cost is `target` or cannot fall.

    A saving counts only as far as `final_target`, so that the last choice does not overshoot it.
    """
    # The importance that is kept at each width, from 0 up.
    kept = {
        group: [0.0, *scores.double().sort(descending=True).values.cumsum(0).tolist()]
        for group, scores in importance.items()
    }
    blocks = {path: _inner_groups(graph, path) for path in _removable_blocks(model)}

    def options(plan: Plan) -> Iterator[tuple[float, Plan]]:
        for group in kept:
            width = plan.widths[group]
            if narrower := (width - 1) // MULTIPLE * MULTIPLE:
                loss = kept[group][width] - kept[group][narrower]
                yield loss, plan._replace(widths=plan.widths | {group: narrower})
        for path, inner in blocks.items():
            # Removing many channels at once loses more than the sum of their scores.
            if inner <= kept.keys() and min(plan.widths[g] for g in inner) <= MULTIPLE:
                loss = max(kept[group][plan.widths[group]] for group in inner)
                yield loss, plan._replace(removed=plan.removed | {path})

    plan = Plan(graph.widths)
    while (now := cost(graph, plan)) > target:
        savings = [
            (loss, now - max(cost(graph, option), final_target), option)
            for loss, option in options(plan)
        ]
        if not (useful := [(loss / saved, option) for loss, saved, option in savings if saved]):
            break
        plan = min(useful, key=lambda pair: pair[0])[1]
    return plan


def prune(
    model: Network, graph: ChannelGraph, importance: Mapping[int, Tensor], plan: Plan
) -> tuple[Network, dict[str, str]]:
    """Return the smaller network on the CPU, and for each of its convs the path that it had."""
    kept = {group: torch.arange(width) for group, width in graph.widths.items()}
    for group, scores in importance.items():
        kept[group] = scores.topk(plan.widths[group]).indices.sort().values

    def indices(layout: Layout) -> Tensor:
        starts = (width_of(layout[:n], graph.widths) for n in range(len(layout)))
        return torch.cat([kept[group] + start for group, start in zip(layout, starts, strict=True)])

    moves: dict[str, str] = {}  # the blocks that remain move up, to close the gaps in their stage
    for stage in model.stages():
        moves |= dict(
            zip((path for path in stage if path not in plan.removed), stage, strict=False)
        )

    def moved(key: str) -> str:
        block = next((path for path in moves if _inside(key, [path])), None)
        return moves[block] + key.removeprefix(block) if block else key

    state = {}
    for key, tensor in model.state_dict().items():
        if not _inside(key, plan.removed):
            tensor = tensor.cpu()
            for axis, layout in enumerate(graph.axes.get(key, ())):
                tensor = tensor.index_select(axis, indices(layout))
            state[moved(key)] = tensor
    convs = [path for path in conv_widths(model) if not _inside(path, plan.removed)]
    return rebuild(model.card, state), {moved(path): path for path in convs}


def rebuild(card: Card, state: StateDict) -> Network:
    """Return the network that these tensors' shapes describe, with the main head alone."""
    architecture = variant_of(card, "the model").architecture
    training_only = [head.module for head in architecture.heads[1:]]
    state = {key: tensor for key, tensor in state.items() if not _inside(key, training_only)}
    variant = architecture.identify(architecture.read_config(state, False))
    with torch.device("meta"):
        model = variant.build(len(card.classes), auxiliary=False)
    model.load_state_dict({k: v.cpu().contiguous().clone() for k, v in state.items()}, assign=True)
    config = variant.stored_config
    model.card = replace(card, variant=variant.name, title=variant.title, config=config)
    return model.eval()


def footprint(model: Network, size: Size, origins: Mapping[str, str] | None = None) -> Footprint:
    """Measure a network's size. `origins` renames its convs."""
    graph = trace_channels(model, size)
    multiply_adds = sum(
        width_of(outputs, graph.widths) * width_of(inputs, graph.widths) * taps * pixels
        for _, outputs, pixels, inputs, taps in graph.operations
    )
    widths = {origins[k] if origins else k: v for k, v in conv_widths(model).items()}
    return Footprint(multiply_adds, sum(tensor.numel() for tensor in model.parameters()), widths)


def variant_footprint(variant: Variant, classes: int, size: Size) -> Footprint:
    """Measure a network's size from its config alone."""
    with torch.device("meta"):
        return footprint(variant.build(classes, auxiliary=False).eval(), size)


def conv_widths(model: nn.Module) -> dict[str, int]:
    """Return the number of filters of each conv, by its path."""
    modules = model.named_modules()
    return {path: layer.out_channels for path, layer in modules if isinstance(layer, nn.Conv2d)}


def _removable_blocks(model: Network) -> list[str]:
    paths = [path for stage in model.stages() for path in stage]
    return [path for path in paths if isinstance(model.get_submodule(path).shortcut, nn.Identity)]


def _inner_groups(graph: ChannelGraph, block: str) -> set[int]:
    """Return the groups that exist only inside a block."""
    inside = {g for each in graph.operations if _inside(each.module, [block]) for g in each.outputs}
    others = [each for each in graph.operations if not _inside(each.module, [block])]
    return inside - {group for each in others for group in each.outputs}


def _inside(path: str, modules: Collection[str]) -> bool:
    return any(f"{path}.".startswith(f"{module}.") for module in modules)
