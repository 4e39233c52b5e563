"""A Triton Inference Server model's config: writing it, and reading what it asks of a plan."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.text_encoding import CEscape, CUnescape

from pidnet_deploy.artifacts.card import Card, Output, Size
from pidnet_deploy.artifacts.onnx_file import IMAGE, interface
from pidnet_deploy.core.files import read_text

DEFAULT_CONFIG, TENSORRT_CONFIG = "config.pbtxt", "configs/tensorrt.pbtxt"  # in a model's folder
PLAN = "model.plan"  # in the folder of one of its versions
_QUEUE_MICROSECONDS = 1000


class PlanRequirements(NamedTuple):
    """What the server checks when it loads a plan."""

    config: Path
    output: Output
    batch: int  # the largest
    size: Size | None  # None where it is dynamic
    classes: tuple[str, ...] | None  # None where the config does not list them


def config_text(name: str, backend: str, card: Card, max_batch: int) -> str:
    """Return the config of a model that the server batches up to `max_batch` images."""
    lines = [f'name: "{name}"', f'backend: "{backend}"', f"max_batch_size: {max_batch}"]
    for value in interface(card):
        tensor = value.type.tensor_type
        dims = [dim.dim_value or -1 for dim in tensor.shape.dim[1:]]
        kind = "UINT8" if tensor.elem_type == onnx.TensorProto.UINT8 else "FP32"
        labels = ' label_filename: "labels.txt"' if value.name == card.output else ""
        lines.append(
            f'{"input" if value.name == IMAGE else "output"} {{ name: "{value.name}"'
            f" data_type: TYPE_{kind} dims: {dims}{labels} }}"
        )
    lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {_QUEUE_MICROSECONDS} }}")
    parameters = {"classes": json.dumps(card.classes), "palette": json.dumps(card.palette)}
    for key, text in parameters.items():
        value = CEscape(text.encode(), False)
        lines.append(f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}')
    return "\n".join(lines) + "\n"


def plan_requirements(plan: Path) -> PlanRequirements | None:
    """Read the config under which the server would load a plan at this path, if there is one."""
    version = Path(os.path.abspath(plan)).parent
    if plan.name != PLAN or not version.name.isdecimal():
        return None
    files = [version.parent / name for name in (TENSORRT_CONFIG, DEFAULT_CONFIG)]
    if (config := next(filter(Path.is_file, files), None)) is None:
        return None
    text = re.sub(r'("(?:\\.|[^"\\\n])*")|#.*', r"\1", read_text(config))  # without its comments
    names = re.findall(r'\bname\s*:\s*"(\w+)"', text)
    batch = re.search(r"\bmax_batch_size\s*:\s*(\d+)", text)
    dims = re.search(r"\binput\b[^}]*\bdims\s*:\s*\[\s*(\d+)\s*,\s*(\d+)\s*,\s*3\s*\]", text)
    size = (int(dims[1]), int(dims[2])) if dims else None
    outputs: tuple[Output, ...] = ("mask", "probabilities", "logits")
    for output in outputs:
        if output in names:
            return PlanRequirements(
                config, output, int(batch[1]) if batch else 0, size, _classes(text)
            )
    return None  # it lists no outputs, so the server takes them from the plan


def _classes(text: str) -> tuple[str, ...] | None:
    if found := re.search(r'"classes"\s*value\s*{\s*string_value\s*:\s*"((?:\\.|[^"\\])*)"', text):
        with suppress(ValueError, TypeError):
            return tuple(json.loads(CUnescape(found[1])))
    return None
