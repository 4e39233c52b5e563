"""Channel padding: feature maps are widened to a multiple of the SIMD width, `lanes`.

Kernels then need no masks. A map's *layout* gives the position of each of its channels among the
padded ones. Gaps make each slice and each part of a concatenation start on a vector: with 4 lanes,
5 channels that are later split at 3 have the layout [0, 1, 2, 4, 5]. The padding holds arbitrary
finite values, which convs and channel sums multiply by zero.

The image and channel sums stay unpadded. Convs read the image as it is, and arithmetic broadcasts a
sum over the lanes. Their other readers get a padded copy.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import Graph, Node, Op, make_node
from pidnet_deploy.compiler.passes.constants import constant, evaluate
from pidnet_deploy.compiler.passes.qdq import quantize

Layout = NDArray[np.intp]


def pad_channels(graph: Graph, lanes: int) -> Graph:
    """Return a graph whose output starts with the real channels, in order."""
    padder = _Padder(lanes, _slice_starts(graph))
    padded = graph.rewrite(padder.rule)
    in_order = np.arange(graph.output.type.channels)
    return Graph.of(*padded.nodes, padder.rearranged(padder.as_padded(padded.output), in_order))


def is_channel_sum(node: Node) -> bool:
    """Say whether a node of a padded graph is a channel sum, or arithmetic on such sums alone."""
    return node.type.channels == 1


def _slice_starts(graph: Graph) -> dict[Node, set[int]]:
    """Find, working backwards, each map's channels at which a later slice starts."""
    starts: dict[Node, set[int]] = defaultdict(set)
    for node in reversed(graph.nodes):
        offset = 0
        for x in (x for x in node.inputs if not isinstance(x.op, ops.Constant)):
            if isinstance(node.op, ops.Slice):
                starts[x] |= {node.op.start + channel for channel in {0, *starts[node]}}
            elif isinstance(node.op, ops.DepthToSpace):
                starts[x] |= {*range(0, x.type.channels, node.type.channels)}
            elif not isinstance(node.op, ops.Conv | ops.ChannelSum):
                in_x = range(offset, offset + x.type.channels)
                starts[x] |= {channel - offset for channel in starts[node] if channel in in_x}
            if isinstance(node.op, ops.Concat):
                offset += x.type.channels
    return starts


class _Padder:
    def __init__(self, lanes: int, slice_starts: dict[Node, set[int]]) -> None:
        self._lanes, self._slice_starts = lanes, slice_starts
        self._layouts: dict[Node, Layout] = {}  # of the new nodes

    def rule(self, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        match node.op:
            case ops.Constant():
                return None  # each reader pads its own copy
            case ops.Image():
                return self._node(node.name, node.op, np.arange(3))
            case ops.Conv():
                parameters = [evaluate(parameter, node) for parameter in inputs[1:]]
                if node.op.groups > 1:
                    return self._depthwise(node.name, node.op, inputs[0], parameters)
                return self._conv(node.name, node.op, inputs[0], parameters, self._new_layout(node))
            case ops.DepthToSpace(block):
                layout = np.arange(node.type.channels)
                blocks = self._padded_width(layout) * np.arange(block**2)[:, None] + layout
                x = self.rearranged(self.as_padded(inputs[0]), blocks.ravel())
                return self._node(node.name, node.op, layout, x)
            case ops.ChannelSum():
                return self._sum(node.name, inputs[0])
            case ops.Slice(start, stop):
                x = self.as_padded(inputs[0])
                layout = self._layouts[x][start:stop]
                if (first := int(layout[0])) % self._lanes:
                    return self._gather(x, slice(start, stop), self._new_layout(node))
                channels = ops.Slice(first, self._padded_width(layout))
                return self._node(node.name, channels, layout - first, x)
            case ops.Concat():
                parts = [self.as_padded(x) for x in inputs]
                offsets = accumulate((x.type.channels for x in parts), initial=0)
                layouts = [self._layouts[x] + n for x, n in zip(parts, offsets, strict=False)]
                return self._node(node.name, node.op, np.concatenate(layouts), *parts)
            case ops.Resize() | ops.Pool() | ops.RowMean():
                x = self.as_padded(inputs[0])
                return self._node(node.name, node.op, self._layouts[x], x)
        return self._pointwise(node, inputs)

    def as_padded(self, x: Node) -> Node:
        """Return a map that is padded, even if `x` is the image or a sum."""
        if isinstance(x.op, ops.Image):
            return self._gather(x, slice(None), self._layouts[x])
        if not is_channel_sum(x):
            return x
        zeros = constant(x.name, np.zeros((self._lanes, 1, 1)))  # adding them broadcasts the sum
        vector = self._node(x.name, ops.Elementwise("add"), self._layouts[x], x, zeros)
        return self._quantised_like(x, vector)

    def rearranged(self, x: Node, layout: Layout) -> Node:
        """Return a map in another layout."""
        return (
            x if np.array_equal(self._layouts[x], layout) else self._gather(x, slice(None), layout)
        )

    def _pointwise(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        channels = node.type.channels
        inputs = tuple(self.as_padded(x) if isinstance(x.op, ops.Image) else x for x in inputs)
        known = (self._layouts[x] for x in inputs if x in self._layouts)
        layout = next((each for each in known if len(each) == channels), self._new_layout(node))

        def operand(x: Node) -> Node:
            if isinstance(x.op, ops.Constant):
                values = x.op.values
                return x if values.size == 1 else constant(x.name, self._scatter(values, layout))
            if len(self._layouts[x]) < channels:  # to broadcast one channel, sum away its padding
                return self._sum(x.name, x)
            return self.rearranged(x, layout)

        return self._node(node.name, node.op, layout, *map(operand, inputs))

    def _sum(self, name: str, x: Node) -> Node:
        if is_channel_sum(x):
            return x
        x = self.as_padded(x)
        if (real := len(self._layouts[x])) < x.type.channels:
            mask = constant(name, self._scatter(np.ones((real, 1, 1)), self._layouts[x]))
            x = make_node(name, ops.Elementwise("mul"), x, mask)
        return self._node(name, ops.ChannelSum(), np.arange(1), x)

    def _conv(
        self, name: str, op: Op, x: Node, parameters: list[NDArray[Any]], layout: Layout
    ) -> Node:
        weights, *bias_and_scales = parameters
        if not isinstance(x.op, ops.Image):
            x = self.as_padded(x)
            weights = self._scatter(weights.swapaxes(0, 1), self._layouts[x]).swapaxes(0, 1)
        padded = (self._scatter(values, layout) for values in (weights, *bias_and_scales))
        return self._node(name, op, layout, x, *(constant(name, v, v.dtype) for v in padded))

    def _depthwise(self, name: str, op: ops.Conv, x: Node, parameters: list[NDArray[Any]]) -> Node:
        layout = self._layouts[x := self.as_padded(x)]
        padded = (constant(name, self._scatter(v, layout), v.dtype) for v in parameters)
        return self._node(name, replace(op, groups=x.type.channels), layout, x, *padded)

    def _gather(self, x: Node, channels: slice, layout: Layout) -> Node:
        """Move channels to a new layout, with a 1x1 conv whose weights are 0 and 1."""
        weights = np.eye(len(self._layouts[x]), dtype=np.float32)[channels, :, None, None]
        parameters = [weights, np.zeros(len(weights), np.float32)]
        if x.type.quant:
            parameters = [weights.astype(np.int8), parameters[1], np.ones(len(weights), np.float32)]
        return self._quantised_like(x, self._conv(x.name, ops.Conv(), x, parameters, layout))

    def _quantised_like(self, original: Node, x: Node) -> Node:
        result = quantize(x.name, x, original.type.quant)
        self._layouts[result] = self._layouts[x]
        return result

    def _node(self, name: str, op: Op, layout: Layout, *inputs: Node) -> Node:
        node = make_node(name, op, *inputs)
        self._layouts[node] = layout
        return node

    def _new_layout(self, node: Node) -> Layout:
        """Return the tightest layout in which each later slice starts on a vector."""
        layout = np.arange(node.type.channels)
        for start in sorted(self._slice_starts[node]):
            gap = -layout[start] % self._lanes  # up to the next vector
            layout[start:] += gap
        return layout

    def _padded_width(self, layout: Layout) -> int:
        return (int(layout[-1]) // self._lanes + 1) * self._lanes

    def _scatter(self, values: NDArray[Any], layout: Layout) -> NDArray[Any]:
        """Spread the first axis over a layout, with zeros in the padding."""
        if (width := self._padded_width(layout)) == len(values):
            return values
        padded = np.zeros((width, *values.shape[1:]), values.dtype)
        padded[layout] = values
        return padded
