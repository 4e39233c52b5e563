"""A foreign file as a graph of our own form, from uint8 images to the logits."""

import math
from contextlib import suppress

import numpy as np
import onnx
from msgspec.structs import replace
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.artifacts.onnx_file import IR_VERSION, OPSET, declare, prune
from pidnet_deploy.conversion.builder import Builder, centred_planes
from pidnet_deploy.conversion.foreign.operators import rewrite_operators
from pidnet_deploy.conversion.foreign.original import Original
from pidnet_deploy.conversion.graph import UseDef, attributes, fixed_shapes, prepend, sort
from pidnet_deploy.core.errors import PidnetError, require, summary
from pidnet_deploy.core.version import VERSION


def foreign_graph(original: Original, card: Card) -> tuple[onnx.ModelProto, Card]:
    """Return the FP32 graph, and its card with the network's counts."""
    assert card.size is not None
    model = _simplified(original.up_to_logits(card.size), original)
    _constants_to_initializers(model.graph)
    card = replace(card, config=card.config | _counts(model))
    _name_nodes(model.graph)
    rewrite_operators(model, any_batch=card.batch != (original.batch or 1))
    _read_pixels(model.graph, original, card)
    model.producer_name, model.producer_version = "pidnet-deploy", VERSION
    declare(model, replace(card, output="logits", precision="fp32"))
    return model, card


def _simplified(model: onnx.ModelProto, original: Original) -> onnx.ModelProto:
    """Fold all arithmetic on shapes, and move to our opset. A newer one stays if it is needed."""
    simplify = require("onnxsim", "export").simplify
    version = next(entry.version for entry in model.opset_import if not entry.domain)
    try:
        model, _ = simplify(model)
        if version != OPSET:
            with suppress(*[RuntimeError] * (version > OPSET)):
                model, _ = simplify(onnx.version_converter.convert_version(model, OPSET))
    except Exception as error:  # their errors share no base class
        raise PidnetError(f"cannot convert {original.path}: {summary(error)}") from error
    if nested := {n.op_type for n in model.graph.node if any(a.HasField("g") for a in n.attribute)}:
        raise PidnetError(f"{original.path} has control flow ({min(nested)}), which is unsupported")
    used = {"", *(node.domain for node in model.graph.node)}
    opsets = sorted((e.domain, e.version) for e in model.opset_import if e.domain in used)
    del model.opset_import[:], model.metadata_props[:], model.graph.metadata_props[:]
    model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in opsets)
    model.ir_version, model.graph.doc_string = IR_VERSION, ""
    return model


def _constants_to_initializers(graph: onnx.GraphProto) -> None:
    for index, node in reversed([*enumerate(graph.node)]):
        if node.op_type == "Constant" and "value" in attributes(node):
            graph.initializer.append(attributes(node)["value"])
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def _name_nodes(graph: onnx.GraphProto) -> None:
    """Give each node a name of its own, and drop its stack trace, which holds local paths."""
    names = Builder(graph)
    for node in graph.node:
        node.name, node.doc_string = names.unique(node.name or node.op_type), ""
        del node.metadata_props[:]


def _counts(model: onnx.ModelProto) -> dict[str, int]:
    """Count the float constants, and the multiply-adds of one image's convs and matrix products."""
    shapes, total = fixed_shapes(model), 0
    for node in model.graph.node:
        first, second, *_ = (shapes.get(name, (0,)) for name in (*node.input, "", ""))
        result = shapes.get(node.output[0], (0,))
        if node.op_type in ("Conv", "ConvTranspose"):
            places = result if node.op_type == "Conv" else first
            total += math.prod(second) * math.prod(places) // max(math.prod(places[1:2]), 1)
        elif node.op_type in ("MatMul", "Gemm"):
            total += math.prod(result) * first[-1]
    floats = [t for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
    batch = shapes[model.graph.input[0].name][0]
    return {"parameters": sum(math.prod(t.dims) for t in floats), "multiply_adds": total // batch}


def _read_pixels(graph: onnx.GraphProto, original: Original, card: Card) -> None:
    """Subtract the mean from the image, and fold the std and the channels' order into convs."""
    use_def, order = UseDef(graph), original.normalisation.channels
    mean, std = (255 * np.array(values)[order] for values in (card.mean, card.std))
    x = original.input
    while step := _per_channel_step(use_def, x):  # normalisation that the file does itself
        x, scale, offset = step
        std = std / scale
        mean = mean - offset * std
    mixing = np.eye(3)[order] / std[:, None]  # from RGB to the network's channels
    with prepend(graph) as builder:
        pixels = centred_planes(builder, mean[order], card.size)
        readers = [node for node in graph.node if x in node.input]
        if all(_is_plain_conv(node, use_def) for node in readers):
            for conv in readers:
                weights = np.einsum("oihw,ij->ojhw", use_def.constant(conv.input[1]), mixing)
                conv.input[:2] = pixels, builder.constant(f"{conv.name}.weight", weights)
        else:
            weights_name = builder.constant("input.mixing", mixing[..., None, None])
            mixed = builder.op("Conv", "input.scaled", pixels, weights_name, kernel_shape=[1, 1])
            for node in readers:
                node.input[:] = [mixed if name == x else name for name in node.input]
    sort(graph)
    prune(graph)


def _is_plain_conv(node: onnx.NodeProto, use_def: UseDef) -> bool:
    plain = node.op_type == "Conv" and attributes(node).get("group", 1) == 1
    return plain and node.input[1] in use_def.constants


def _per_channel_step(
    use_def: UseDef, x: str
) -> tuple[str, NDArray[np.float64], NDArray[np.float64]] | None:
    """If the only reader of `x` gives `x * scale + offset`, return its result and those two."""
    if len(use_def.users[x]) != 1:
        return None
    [node] = use_def.users[x]
    if node.op_type not in ("Add", "Sub", "Mul") or node.input[1] not in use_def.constants:
        return None
    values = use_def.constant(node.input[1]).astype(np.float64)
    if values.size != 1 and values.shape not in ((3, 1, 1), (1, 3, 1, 1)):
        return None
    values = values.ravel()
    if node.op_type == "Mul":
        return (node.output[0], values, np.zeros(1)) if values.all() else None
    return node.output[0], np.ones(1), values if node.op_type == "Add" else -values
