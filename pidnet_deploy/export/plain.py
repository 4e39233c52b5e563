"""The fused network alone, for other runtimes: normalised float NCHW in, and logits out.

Each file is run in its own runtime, beside PyTorch, before it is written.
"""

import io
import subprocess
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, METADATA_KEY, Card
from pidnet_deploy.artifacts.onnx_file import LOGITS, prune
from pidnet_deploy.artifacts.other_formats import TORCHSCRIPT_CARD
from pidnet_deploy.artifacts.plan import card_path, check_card_path
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.convert import plain_graph
from pidnet_deploy.core.errors import PidnetError, require
from pidnet_deploy.core.files import output_path, write_bytes
from pidnet_deploy.evaluation.onnx_check import open_session
from pidnet_deploy.export.check import check_against, torch_logits
from pidnet_deploy.models.fusion import fuse
from pidnet_deploy.models.network import Network, normalise

Floats = NDArray[np.float32]
Converted = tuple[dict[Path, bytes], Callable[[Floats], Floats]]  # the files, and how to run them


def write_plain(model: Network, card: Card, format: str, path: Path) -> float:
    """Convert, check and write a model. Return the relative error of its logits."""
    files, run = _CONVERTERS[format](model, card, path)

    def run_on_images(images: NDArray[np.uint8]) -> dict[str, Floats]:
        return {LOGITS: run(normalise(torch.from_numpy(images), card).numpy())}

    error = check_against(partial(torch_logits, model), run_on_images, card)
    for file, data in files.items():
        write_bytes(file, data)
    return error


def _onnx(model: Network, card: Card, path: Path) -> Converted:
    graph, _ = require("onnxsim", "export").simplify(plain_graph(model, card))
    del graph.metadata_props[:]  # with the simplifier's own statistics
    _sums_to_convs(graph)
    graph.metadata_props.add(key=METADATA_KEY, value=card.to_json())
    session = open_session(data := graph.SerializeToString())
    return {path: data}, lambda x: session(x)[LOGITS]


def _sums_to_convs(model: onnx.ModelProto) -> None:
    """Write each sum over channels as a conv. Any NPU has those, and pnnx loses a sum's axis."""
    builder, shapes = (
        Builder(model.graph),
        onnx.shape_inference.infer_shapes(model).graph.value_info,
    )
    dims = {value.name: value.type.tensor_type.shape.dim for value in shapes}
    for node in model.graph.node:
        if node.op_type == "ReduceSum":
            ones = np.ones((1, dims[node.input[0]][1].dim_value, 1, 1))
            inputs = node.input[0], builder.constant(f"{node.name}.ones", ones)
            conv = onnx.helper.make_node(
                "Conv", inputs, node.output, node.name, kernel_shape=[1, 1]
            )
            node.CopyFrom(conv)
    prune(model.graph)


def _torchscript(model: Network, card: Card, path: Path) -> Converted:
    try:  # from 2.16, torch.jit no longer lists these, though LibTorch still loads their files
        from torch.jit._serialization import load, save
        from torch.jit._trace import trace
    except ImportError as error:
        raise PidnetError(
            f"torch {torch.__version__} has no TorchScript; use an earlier one"
        ) from error
    with warnings.catch_warnings():  # that they are deprecated
        warnings.simplefilter("ignore")
        traced = trace(fuse(model), torch.zeros(1, 3, 128, 128), check_trace=False)
        save(traced, file := io.BytesIO(), {TORCHSCRIPT_CARD: card.to_json()})
        loaded = load(io.BytesIO(file.getvalue()))
    return {path: file.getvalue()}, lambda x: loaded(torch.from_numpy(x)).numpy()


def _ncnn(model: Network, card: Card, path: Path) -> Converted:
    ncnn, pnnx = require("ncnn", "ncnn"), require("pnnx", "ncnn")
    weights = output_path(path.with_suffix(".bin"), None)
    if weights.exists() and not path.exists():
        raise PidnetError(f"writing would overwrite {weights}; choose another name")
    check_card_path(path)
    height, width = card.size or DEFAULT_SIZE
    with TemporaryDirectory() as name:
        folder, net = Path(name), ncnn.Net()
        [data] = _onnx(model, card, path)[0].values()
        (folder / "net.onnx").write_bytes(data)
        line = [pnnx.EXEC_PATH, "net.onnx", f"inputshape=[1,3,{height},{width}]", "fp16=0"]
        done = subprocess.run(line, cwd=folder, capture_output=True, text=True, check=False)
        param, binary = folder / "net.ncnn.param", folder / "net.ncnn.bin"
        for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
            setattr(net.opt, f"use_{option}", False)
        if done.returncode or net.load_param(str(param)) or net.load_model(str(binary)):
            reason = done.stderr.strip().rpartition("\n")[2]
            raise PidnetError(f"pnnx cannot convert this network for ncnn: {reason}")
        files = {weights: binary.read_bytes(), path: param.read_bytes()}
    files[card_path(path)] = card.to_json().encode()

    def run(x: Floats) -> Floats:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x[0]).clone())
            return np.array(extractor.extract("out0")[1])[None]

    return files, run


_CONVERTERS = {"plain-onnx": _onnx, "torchscript": _torchscript, "ncnn": _ncnn}
