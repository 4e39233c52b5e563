"""Constant folding: casts and Q/DQ nodes on weights are computed now."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from pidnet_deploy.compiler import ops
from pidnet_deploy.compiler.ir import Graph, Node, UnsupportedNodeError, make_node


def fold_constants(graph: Graph) -> Graph:
    """Leave constants only as a conv's parameters, and as an operand of arithmetic on a map."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if isinstance(node.op, ops.Input | ops.Constant):
            return None
        known = [isinstance(source.op, ops.Constant) for source in inputs]
        if all(known):
            values = evaluate(make_node(node.name, node.op, *inputs), node)
            return constant(node.name, values, values.dtype)
        if isinstance(node.op, ops.Conv):
            for parameter in inputs[1:]:
                evaluate(parameter, node)
        elif any(known) and not isinstance(node.op, ops.Elementwise):
            raise UnsupportedNodeError(node.name, "a constant in place of a map is not supported")
        return None

    return graph.rewrite(rule)


def constant(name: str, values: ArrayLike, dtype: DTypeLike = np.float32) -> Node:
    """Return a node with these values."""
    return make_node(name, ops.Constant(np.asarray(values, dtype)))


def evaluate(node: Node, user: Node) -> NDArray[Any]:
    """Return the values of a node that `user` needs to be constant."""
    match node.op:
        case ops.Constant(values):
            return values
        case ops.ToFloat():
            return evaluate(node.inputs[0], user).astype(np.float32)
        case ops.QuantizeLinear(axis) | ops.DequantizeLinear(axis):
            x, *parameters = (evaluate(source, user) for source in node.inputs)
            scale, zero = (_along_axis(each, axis, x, node) for each in parameters)
            if isinstance(node.op, ops.DequantizeLinear):
                return (x.astype(np.float32) - zero.astype(np.float32)) * scale
            limits = np.iinfo(zero.dtype)
            return (np.rint(x / scale) + zero).clip(limits.min, limits.max).astype(zero.dtype)
    raise UnsupportedNodeError(user.name, f"it needs a constant, and {node.name!r} is computed")


def _along_axis(parameter: NDArray[Any], axis: int, x: NDArray[Any], node: Node) -> NDArray[Any]:
    """Shape a scale or a zero point so that it broadcasts along one axis of `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if not (-x.ndim <= axis < x.ndim and parameter.shape == (x.shape[axis],)):
        raise UnsupportedNodeError(node.name, "its scales do not fit its input")
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def per_channel(values: NDArray[Any], axis: int, user: Node) -> NDArray[np.float32]:
    """Return one number for each channel, or for all, of a constant that `user` broadcasts."""
    rows = np.moveaxis(values.reshape((1,) * (4 - values.ndim) + values.shape), axis, -1)
    rows = rows.reshape(-1, rows.shape[-1])
    if not np.array_equal(rows, np.broadcast_to(rows[0], rows.shape), equal_nan=True):
        raise UnsupportedNodeError(
            user.name, "a constant that varies over the map is not supported"
        )
    return rows[0].astype(np.float32)
