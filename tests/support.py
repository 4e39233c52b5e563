import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch.nn import functional

from pidnet_deploy.kernels.cpu.target import Target, host
from pidnet_deploy.models.network import normalise

ROOT = Path(__file__).parent.parent
CPU_BACKENDS = ["native"] * host().supported + ["openvino", "onnxruntime"]
AVX2 = Target("haswell", "+avx,+avx2,+fma,+bmi2,+f16c")
needs_native = pytest.mark.skipif(not host().supported, reason="needs AVX2")


def command(name, *arguments):
    """Run a command in this process, and return its exit code."""
    main = importlib.import_module(f"pidnet_deploy.cli.{name}").main
    try:
        return main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code


def refused(capsys, name, *arguments):
    """Assert that a command exits 2 with one error and changes no file, and return the error."""
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    capsys.readouterr()
    assert command(name, *arguments) == 2
    out, err = capsys.readouterr()
    assert not out
    assert err.count(": error: ") == 1
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    return err


def python(code, *arguments, without=(), **options):
    """Run code in a new interpreter, in which the modules named by `without` are missing."""
    code = f"import sys\nsys.modules.update(dict.fromkeys({list(without)}))\n{code}"
    line = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, **options)


def torch_logits(model, images):
    with torch.inference_mode():
        return model(normalise(torch.tensor(np.asarray(images)), model.card)).numpy()


def torch_mask(logits, size):
    scores = torch.tensor(logits)[None]
    scores = functional.interpolate(scores, size, mode="bilinear", align_corners=True)
    return scores[0].argmax(0).numpy()


def save(array, path):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(path)
    return path


def damage(source, target, change, name="head.hidden.conv.weight"):
    """Copy an ONNX file with one weight changed."""
    model = onnx.load(source)
    [tensor] = [tensor for tensor in model.graph.initializer if tensor.name == name]
    values = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(values).astype(values.dtype), name))
    onnx.save(model, target)
    return target
