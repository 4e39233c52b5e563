"""Finding, from a network's graph, the groups of channels that must be pruned together.

A conv's outputs start a group. A sum or a product joins the groups of its operands, so a residual
stream is one group, with everything that adds to it. A concatenation lays groups side by side.
"""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from pidnet_deploy.artifacts.card import Size

Layout = tuple[int, ...]  # the groups that make up a tensor's channels, in order

# In these, each output channel depends only on the same channel of the inputs.
_CHANNELWISE_MODULES = (
    *(nn.BatchNorm2d, nn.Identity, nn.ReLU, nn.Sigmoid),
    *(nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.MaxPool2d, nn.Upsample),
)
_CHANNELWISE_CALLS = {
    *(operator.add, operator.sub, operator.mul, functional.interpolate),
    *(functional.relu, torch.relu, torch.sigmoid, "relu", "relu_", "sigmoid"),
}


class Operation(NamedTuple):
    """A node of the graph that computes a feature map."""

    module: str  # the path of the module that it is, or is in
    outputs: Layout
    pixels: int
    inputs: Layout = ()  # that one filter of a conv reads
    taps: int = 0  # in a conv's kernel; 0 for any other operation


class ChannelGraph(NamedTuple):
    """The groups of one network, and where each occurs."""

    traced: fx.GraphModule  # shares the network's layers
    widths: dict[int, int]  # of each group
    fixed: set[int]  # the image's channels, the classes, and any that an unknown operation touches
    axes: dict[str, tuple[Layout, ...]]  # the leading axes of each tensor of the state dict
    readers: dict[fx.Node, Layout]  # the nodes that mix the channels of their first argument
    operations: list[Operation]


def width_of(layout: Layout, widths: Mapping[int, int]) -> int:
    """Count a tensor's channels."""
    return sum(widths[group] for group in layout)


@torch.no_grad()
def trace_channels(model: nn.Module, size: Size) -> ChannelGraph:
    """Run a network, which must be in eval mode, on one blank image of this size."""
    tracer = _ChannelTracer(traced := fx.symbolic_trace(model))
    tracer.run(torch.zeros(1, 3, *size, device=next(model.parameters()).device))
    merged = tracer.merged
    return ChannelGraph(
        traced,
        {group: tracer.widths[group] for group in merged(range(len(tracer.widths)))},
        {*merged(tracer.fixed)},
        {key: tuple(map(merged, axes)) for key, axes in tracer.axes.items()},
        {node: merged(layout) for node, layout in tracer.readers.items()},
        [
            each._replace(outputs=merged(each.outputs), inputs=merged(each.inputs))
            for each in tracer.operations
        ],
    )


class _ChannelTracer(fx.Interpreter):
    """Gives each tensor a layout, and merges groups in a union-find structure."""

    def __init__(self, traced: fx.GraphModule) -> None:
        super().__init__(traced)
        self.widths: list[int] = []
        self.fixed: list[int] = []
        self.axes: dict[str, tuple[Layout, ...]] = {}
        self.readers: dict[fx.Node, Layout] = {}
        self.operations: list[Operation] = []
        self._parents: list[int] = []
        self._layouts: dict[fx.Node, Layout] = {}

    def merged(self, layout: Iterable[int]) -> Layout:
        """Replace each group by the one that it was merged into."""
        return tuple(
            group if self._parents[group] == group else self.merged([self._parents[group]])[0]
            for group in layout
        )

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        inputs = [self._layouts[x] for x in n.all_input_nodes if x in self._layouts]
        if n.op != "output" and isinstance(value, Tensor) and value.ndim == 4:
            self._layouts[n] = self._layout_of(n, inputs, value)
        elif not (n.target is getattr and n.args[1] == "shape"):
            self._fix(*inputs)
        return value

    def _layout_of(self, node: fx.Node, inputs: list[Layout], value: Tensor) -> Layout:
        _, channels, height, width = value.shape
        layer = self.fetch_attr(str(node.target)) if node.op == "call_module" else None
        path = next(reversed(node.meta.get("nn_module_stack", {"": ("",)}).values()))[0]
        axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        if isinstance(layer, nn.Conv2d):
            outputs, read = self._conv(node, layer, inputs[0])
            taps = layer.weight[0, 0].numel()
            self.operations.append(Operation(path, outputs, height * width, read, taps))
            return outputs
        if isinstance(layer, _CHANNELWISE_MODULES) or node.target in _CHANNELWISE_CALLS:
            # An operand with one channel is broadcast, and so ties nothing together.
            layout = self._join([x for x in inputs if sum(self._widths(x)) == channels])
            for name, tensor in layer.state_dict().items() if layer else ():
                self.axes[f"{node.target}.{name}"] = (layout,) if tensor.ndim else ()
            if node.target in (operator.mul, functional.interpolate):  # no conv absorbs these
                self.operations.append(Operation(path, layout, height * width))
            return layout
        if node.target is torch.cat and axis == 1:
            parts: Any = node.args[0]
            return tuple(group for part in parts for group in self._layouts[part])
        if node.target == "sum" and axis == 1:
            self.readers[node] = inputs[0]
        else:
            self._fix(*inputs)
        return self._fix(self._new(channels))

    def _conv(self, node: fx.Node, conv: nn.Conv2d, inputs: Layout) -> tuple[Layout, Layout]:
        """Return the layouts of a conv's output, and of what one of its filters reads."""
        if conv.groups == 1:
            outputs, read = self._new(conv.out_channels), inputs
        elif conv.groups == conv.in_channels == conv.out_channels:  # depthwise
            outputs, read = inputs, self._fix(self._new(1))
        elif self._widths(inputs) == [conv.in_channels // conv.groups] * conv.groups:
            # Each of its groups reads one part of a concatenation, and all must stay equally wide.
            read = self._join([(group,) for group in inputs])
            outputs = self._new(conv.out_channels // conv.groups) * conv.groups
        else:
            self._fix(inputs)
            outputs = self._fix(self._new(conv.out_channels))
            read = self._fix(self._new(conv.in_channels // conv.groups))
        if earlier := self.axes.get(f"{node.target}.weight"):  # the layer is used twice
            outputs, read = self._join([earlier[0], outputs]), self._join([earlier[1], read])
        self.axes |= {f"{node.target}.weight": (outputs, read), f"{node.target}.bias": (outputs,)}
        if outputs is not inputs:
            self.readers[node] = inputs
        return outputs, read

    def _new(self, width: int) -> Layout:
        self._parents.append(len(self.widths))
        self.widths.append(width)
        return (self._parents[-1],)

    def _join(self, layouts: list[Layout]) -> Layout:
        first, *others = layouts
        for other in others:
            if self._widths(other) != self._widths(first):  # their groups do not line up
                self._fix(first, other)
                continue
            for pair in zip(first, other, strict=True):
                kept, merged = self.merged(pair)
                self._parents[merged] = kept
        return first

    def _fix(self, *layouts: Layout) -> Layout:
        groups = tuple(group for layout in layouts for group in layout)
        self.fixed += groups
        return groups

    def _widths(self, layout: Layout) -> list[int]:
        return [self.widths[group] for group in layout]
