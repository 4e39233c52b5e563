"""The fused network's forward pass, traced with torch.fx and written as ONNX nodes.

Our networks use a dozen operators. Writing them directly takes a fraction of a second where
torch.onnx.export takes several, holds for every input size, and names each node after its layer.
"""

import operator
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from pidnet_deploy.conversion.builder import Builder

_ELEMENTWISE: dict[object, str] = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    "relu": "Relu",
    "relu_": "Relu",
    "sigmoid": "Sigmoid",
}


def translate(network: nn.Module, builder: Builder, x: str) -> str:
    """Append the network's nodes to a graph, and return the name of its output."""
    graph = fx.Tracer().trace(network)
    values: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        args, options = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = x
        elif node.op == "get_attr":
            values[node] = builder.constant(node.target, network.get_parameter(node.target).numpy())
        elif node.op == "call_module":
            values[node] = _layer(builder, node.target, network.get_submodule(node.target), *args)
        elif node.op == "output":
            values[node] = args[0]
        else:
            values[node] = _call(builder, node, args, options)
    return str(values[node])


def _layer(builder: Builder, name: str, layer: nn.Module, x: str) -> str:
    match layer:
        case nn.Identity():
            return x
        case nn.Conv2d(dilation=(1, 1)):
            parameters = [
                builder.constant(f"{name}.{kind}", tensor.numpy())
                for kind, tensor in layer.named_parameters()
            ]
            return builder.op(
                "Conv",
                name.removesuffix(".conv"),
                x,
                *parameters,
                kernel_shape=layer.kernel_size,
                strides=layer.stride,
                pads=layer.padding * 2,
                group=layer.groups,
            )
        case nn.AvgPool2d() | nn.MaxPool2d(dilation=1, ceil_mode=False):
            is_mean = isinstance(layer, nn.AvgPool2d)
            return builder.op(
                "AveragePool" if is_mean else "MaxPool",
                name,
                x,
                kernel_shape=[layer.kernel_size] * 2,
                strides=[layer.stride] * 2,
                pads=[layer.padding] * 4,
                count_include_pad=int(getattr(layer, "count_include_pad", 0)) if is_mean else None,
            )
        case nn.AdaptiveAvgPool2d(output_size=1):
            return builder.op("GlobalAveragePool", name, x)
    raise NotImplementedError(f"no ONNX form for {layer}")


def _call(builder: Builder, node: fx.Node, args: Any, options: Any) -> Any:
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    scope = modules[-1] if modules else "network"
    target = node.target
    if target in _ELEMENTWISE:
        kind = _ELEMENTWISE[target]
        inputs = [a if isinstance(a, str) else builder.constant(f"{scope}.number", a) for a in args]
        return builder.op(kind, f"{scope}.{kind.lower()}", *inputs)
    if target is getattr and args[1] == "shape":
        return args[0]  # sliced next
    if target is operator.getitem and isinstance(args[1], slice):
        return builder.op("Shape", f"{scope}.size", args[0], start=args[1].start)
    if target is operator.getitem:
        return args[0][args[1]]
    if target is functional.interpolate:
        sizes = builder.with_size(f"{scope}.up", args[0], options["size"])
        if options["mode"] == "nearest":
            rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return builder.op(
                "Resize", f"{scope}.up", args[0], "", "", sizes, mode="nearest", **rule
            )
        return builder.resize(f"{scope}.up", args[0], sizes, align_corners=options["align_corners"])
    if target is torch.cat:
        return builder.op("Concat", f"{scope}.concat", *args[0], axis=args[1])
    if target == "split":
        return builder.split(f"{scope}.split", args[0], list(args[1]))
    if target == "sum":
        axes = builder.integers(f"{scope}.axes", args[1])
        return builder.op("ReduceSum", f"{scope}.sum", args[0], axes, keepdims=1)
    raise NotImplementedError(f"no ONNX form for {node.format_node()}")
