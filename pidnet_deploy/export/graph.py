"""Reading, checking and cutting ONNX graphs. Nothing here needs torch."""

import copy
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from msgspec.structs import replace
from numpy.typing import NDArray

from pidnet_deploy.card import METADATA_KEY, Card, logits_size, stored_card
from pidnet_deploy.classes import as_binary
from pidnet_deploy.errors import PidnetError, summary
from pidnet_deploy.export.binary import add_background_logit

IMAGE, LOGITS = "image", "logits"
PLANES = "planes"  # the input of DeepStream's form
IR_VERSION = 10  # the newest that TensorRT 10.3 and every current runtime read
OPSET = 18  # older CUDA providers of ONNX Runtime leave opset 19's Resize to the CPU


def parse_model(data: bytes, path: Path) -> tuple[onnx.ModelProto, Card]:
    """Return a sound ONNX model of ours, and its card."""
    try:
        model = onnx.load_model_from_string(data)
        if any(tensor.external_data for tensor in model.graph.initializer):
            raise PidnetError(f"{path} keeps its weights in another file; save it as one file")
        onnx.checker.check_model(data)
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise PidnetError(
            f"{path} is not an ONNX file, or is cut off or damaged ({summary(error)})"
        ) from error
    card = stored_card({entry.key: entry.value for entry in model.metadata_props}, path)
    if card is None:
        raise PidnetError(
            f"{path} has no card, so its classes and its input are unknown;"
            " export it from its checkpoint with pidnet-export"
        )
    found = {value.name: _form(value) for value in (*model.graph.input, *model.graph.output)}
    if PLANES in found:
        raise PidnetError(f"{path} is in DeepStream's form; export without --deepstream for this")
    if any(found.get(value.name) != _form(value) for value in interface(card)):
        raise PidnetError(f"the card of {path} does not describe its graph; export it again")
    if len(card.classes) == 1:
        cut_at_logits(model)
        add_background_logit(model.graph)
        declare(model, replace(card := as_binary(card), output="logits"))
    return model, card


def _form(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    tensor = value.type.tensor_type
    return tensor.elem_type, *(dim.dim_value for dim in tensor.shape.dim)


def interface(card: Card) -> list[onnx.ValueInfoProto]:
    """Return the input, and then the outputs, of the graph that a card describes."""
    batch, classes = card.batch or "batch", len(card.classes)
    size = card.size or ("height", "width")
    small = logits_size(card.size) if card.size else ("logits_height", "logits_width")
    forms: dict[str, tuple[int, list[int | str]]] = {
        IMAGE: (onnx.TensorProto.UINT8, [batch, *size, 3]),
        LOGITS: (onnx.TensorProto.FLOAT, [batch, classes, *small]),
        "mask": (onnx.TensorProto.UINT8, [batch, *size]),
        "probabilities": (onnx.TensorProto.FLOAT, [batch, classes, *size]),
    }
    names = dict.fromkeys([IMAGE, card.output, LOGITS])
    return [onnx.helper.make_tensor_value_info(name, *forms[name]) for name in names]


def declare(model: onnx.ModelProto, card: Card) -> None:
    """Give a model its card, and the input and outputs that the card describes."""
    image, *outputs = interface(card)
    for field, values in ((model.graph.input, [image]), (model.graph.output, outputs)):
        del field[:]
        field.extend(values)
    model.doc_string = card.notice() or ""
    others = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, others | {METADATA_KEY: card.to_json()})


def relabel_opset(model: onnx.ModelProto, version: int) -> None:
    """Switch between opset 18 and opset 19, which releases up to 0.2.0 wrote.

    Opset 19 only added types and attributes to our operators. A graph that uses one keeps it.
    """
    for entry in model.opset_import:
        if not entry.domain and {entry.version, version} == {18, 19}:
            before, entry.version = entry.version, version
            try:
                onnx.checker.check_model(model, full_check=True)
            except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
                entry.version = before


def cut_at_logits(model: onnx.ModelProto) -> None:
    """Remove the other outputs, and all that only they need."""
    _keep(model.graph.output, {LOGITS})
    prune(model.graph)


def prune(graph: onnx.GraphProto) -> None:
    """Remove all that no output needs, and the shape notes that a rewrite may have outdated."""
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(graph.node[index].input)
    _keep(graph.initializer, needed)
    del graph.value_info[:]


def _keep(field: Any, names: set[str]) -> None:
    for index in reversed(range(len(field))):
        if field[index].name not in names:
            del field[index]


def sort(graph: onnx.GraphProto) -> None:
    """Put every node after those that it reads."""
    maker = {name: index for index, node in enumerate(graph.node) for name in node.output}
    reads = {n: [maker[x] for x in node.input if x in maker] for n, node in enumerate(graph.node)}
    nodes = [copy.deepcopy(graph.node[n]) for n in TopologicalSorter(reads).static_order()]
    del graph.node[:]
    graph.node.extend(nodes)


class Links:
    """Who makes and who uses each value, at the time of asking."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.maker = {name: node for node in graph.node for name in node.output}
        self.users: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input if node.op_type != "Shape" else ():
                self.users[name].append(node)

    def constant(self, name: str) -> NDArray[Any]:
        """Return an initializer's values."""
        return onnx.numpy_helper.to_array(self.constants[name])


def rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Rename a tensor that a node computes."""
    for node in graph.node:
        for names in (node.input, node.output):
            if old in names:
                names[:] = [new if name == old else name for name in names]
