"""Reading, checking and cutting ONNX graphs. Nothing here needs torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, EncodeError
from msgspec.structs import replace

from pidnet_deploy.artifacts.card import METADATA_KEY, Card, stored_card
from pidnet_deploy.artifacts.classes import as_binary
from pidnet_deploy.artifacts.one_output import add_background_logit
from pidnet_deploy.core.errors import PidnetError, summary
from pidnet_deploy.core.files import shell_path

IMAGE, LOGITS = "image", "logits"
PLANES = "planes"  # the input of DeepStream's form
NORMALISED = "input"  # that of the plain form
IR_VERSION = 10  # the newest that TensorRT 10.3 and every current runtime read
OPSET = 18  # older CUDA providers of ONNX Runtime leave opset 19's Resize to the CPU


def load(data: bytes, path: Path) -> onnx.ModelProto:
    """Validate any ONNX file."""
    try:
        model = onnx.load_model_from_string(data)
        if any(tensor.external_data for tensor in model.graph.initializer):
            raise PidnetError(f"{path} keeps its weights in another file; save it as one file")
        onnx.checker.check_model(data)
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise PidnetError(
            f"{path} is not an ONNX file, or is cut off or damaged ({summary(error)})"
        ) from error
    return model


def with_external_weights(data: bytes, path: Path) -> tuple[bytes, list[bytes]]:
    """Return a file with any weights that it keeps beside it, as PyTorch does, and those."""
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:  # which `load` reports
        return data, []
    if not (outside := [tensor for tensor in model.graph.initializer if tensor.external_data]):
        return data, []
    try:
        onnx.load_external_data_for_model(model, str(path.resolve().parent))
        return model.SerializeToString(), [tensor.raw_data for tensor in outside]
    except (OSError, onnx.checker.ValidationError, EncodeError, ValueError) as error:
        raise PidnetError(
            f"{path} keeps its weights in a file beside it, which cannot be read ({summary(error)})"
        ) from error


def parse_model(data: bytes, path: Path) -> tuple[onnx.ModelProto, Card]:
    """Validate an ONNX file of ours, and return its model and its card."""
    model = load(data, path)
    card = stored_card({entry.key: entry.value for entry in model.metadata_props}, path)
    if card is None:
        raise PidnetError(
            f"{path} has no card, so its classes and its input are unknown; import it first:"
            f" pidnet-export --weights {shell_path(path)} --mean R G B --std R G B"
        )
    found = {value.name: _signature(value) for value in (*model.graph.input, *model.graph.output)}
    if PLANES in found:
        raise PidnetError(f"{path} is in DeepStream's form; export without --deepstream for this")
    if NORMALISED in found:
        raise PidnetError(
            f"{path} is plain ONNX, for other tools; export without --format for this"
        )
    if any(found.get(value.name) != _signature(value) for value in interface(card)):
        raise PidnetError(f"the card of {path} does not describe its graph; export it again")
    if len(card.classes) == 1:
        cut_at_logits(model)
        add_background_logit(model.graph)
        declare(model, replace(card := as_binary(card), output="logits"))
    return model, card


def _signature(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    tensor = value.type.tensor_type
    return tensor.elem_type, *(dim.dim_value for dim in tensor.shape.dim)


def interface(card: Card) -> list[onnx.ValueInfoProto]:
    """Return the input, and then the outputs, of the graph that a card describes."""
    batch, classes = card.batch or "batch", len(card.classes)
    size = card.size or ("height", "width")
    logits = card.logits_size(card.size) if card.size else ("logits_height", "logits_width")
    types: dict[str, tuple[int, list[int | str]]] = {
        IMAGE: (onnx.TensorProto.UINT8, [batch, *size, 3]),
        LOGITS: (onnx.TensorProto.FLOAT, [batch, classes, *logits]),
        "mask": (onnx.TensorProto.UINT8, [batch, *size]),
        "probabilities": (onnx.TensorProto.FLOAT, [batch, classes, *size]),
    }
    names = dict.fromkeys([IMAGE, card.output, LOGITS])
    return [onnx.helper.make_tensor_value_info(name, *types[name]) for name in names]


def declare(model: onnx.ModelProto, card: Card) -> None:
    """Give a model its card, and the input and outputs that the card describes."""
    image, *outputs = interface(card)
    for field, values in ((model.graph.input, [image]), (model.graph.output, outputs)):
        del field[:]
        field.extend(values)
    model.doc_string = card.notice() or ""
    others = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, others | {METADATA_KEY: card.to_json()})


def cut_at_logits(model: onnx.ModelProto) -> None:
    """Remove every output but the logits, and the nodes that only those need."""
    _keep(model.graph.output, {LOGITS})
    prune(model.graph)


def prune(graph: onnx.GraphProto) -> None:
    """Remove unused nodes and initializers, and `value_info`, which a rewrite may outdate."""
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(_reads(graph.node[index]))
    _keep(graph.initializer, needed)
    del graph.value_info[:]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and all that its branches read."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _keep(field: Any, names: set[str]) -> None:
    for index in reversed(range(len(field))):
        if field[index].name not in names:
            del field[index]
