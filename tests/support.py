import importlib
import runpy
import shutil
import subprocess
import sys
import warnings
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch.nn import functional

from pidnet_deploy import Segmenter
from pidnet_deploy.codegen.target import Target, host
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.named import PACKAGED_FILES
from pidnet_deploy.models.network import normalise

ROOT = Path(__file__).parent.parent
CPU_BACKENDS = (["native"] if host().supported else []) + ["openvino", "onnxruntime"]
PACKAGED_FILE = PACKAGED_FILES["camvid"][0]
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


def street_labels(size):
    """CamVid's ids for the sky and the road of a drawn scene. The rest is void."""
    labels = np.full(size, 255, np.uint8)
    height, width = size
    labels[: height // 8, 2 * width // 5 : 3 * width // 5] = 0
    labels[-height // 8 :, width // 2 : 3 * width // 4] = 3
    return labels


def damage(source, target, change, name="head.hidden.conv.weight"):
    """Copy an ONNX file with one weight changed."""
    model = onnx.load(source)
    [tensor] = [tensor for tensor in model.graph.initializer if tensor.name == name]
    values = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(values).astype(values.dtype), name))
    onnx.save(model, target)
    return target


def example_mask(name, model):
    """Run one of the embedding examples. Return its mask, and that of `Segmenter`."""
    image = save(street_scene((360, 480)), "street.png")
    with mock.patch.object(sys, "argv", [name, str(model), str(image), "mask.png"]):
        runpy.run_path(ROOT / "engines" / "examples" / name)
    with Segmenter(model) as segmenter:
        return np.asarray(Image.open("mask.png")), segmenter.predict(image).mask


def assert_sound_page(path, verdict, *texts, pictures=3):
    """Open a report in Chromium, at a desktop's width and at a phone's."""
    from playwright.sync_api import sync_playwright

    assert verdict in Path(path).read_text()
    if not (chromium := shutil.which("chromium")):
        warnings.warn("there is no chromium, so the page was not opened", stacklevel=2)
        return
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, events = browser.new_page(offline=True), []
        for event in ("request", "console", "pageerror", "dialog"):
            page.on(event, events.append)
        page.goto(address := Path(path).resolve().as_uri())
        shown = page.inner_text("body")
        assert shown.startswith(verdict)
        assert [text for text in texts if text not in shown] == []
        assert page.evaluate("document.images.length") >= pictures
        assert page.evaluate("[...document.images].every(i => i.naturalWidth)")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("svg circle").first.is_visible()
        assert [getattr(event, "url", event) for event in events] == [address]
        browser.close()


def record(path, count, size=(48, 64), codec="libx264", times=None, rotation=0, **options):
    import av

    with av.open(path, "w", **options) as container:
        stream = container.add_stream(codec, 25)
        stream.codec_context.height, stream.codec_context.width = size
        stream.codec_context.pix_fmt = "yuv444p" if size[0] % 2 else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        scene = street_scene(size)
        for n in range(count):
            frame = av.VideoFrame.from_ndarray(np.roll(scene, n, 1), "rgb24")
            frame.pts, frame.time_base = times[n] if times else n, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
