"""Limits, damaged files, and runs that are cut short or share a cache."""

import io
import struct
import subprocess
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pidnet_deploy import PidnetError, Segmenter, build_engine, load_model, save_model
from pidnet_deploy.artifacts.card import parse_card
from pidnet_deploy.artifacts.classes import read_classes
from pidnet_deploy.artifacts.plan import card_path
from pidnet_deploy.imaging.images import to_pixels
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.training.recipe import resolve_recipe
from tests.support import PACKAGED_FILE, python, refused, save

# The limit on processor time leaves a refusal one to two seconds, however busy the machine is.
CAPPED = """
import importlib, resource
main = importlib.import_module(f"pidnet_deploy.cli.{sys.argv[1]}").main
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
spent = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
resource.setrlimit(resource.RLIMIT_CPU, (int(spent) + 2, int(spent) + 2))
sys.exit(main(sys.argv[2:]))
"""


def png_that_claims(height, width):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    data = file.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    "line",
    [
        "export --size 16385x64",
        "export --size 9000x9000",
        "export --batch-size 257",
        "export --size 4320x7680 --batch-size 3",
        "export --weights huge.pt",
        "export --classes many.txt",
        "deploy --size 20000x20000",
        "deploy --weights huge.pt",
        "deploy --data bomb.png",
        "bench --engine huge.pt",
        "build_engine huge.pt",
        "predict --engine camvid bomb.png",
        "predict --engine camvid wide.png",
        "train --data d --classes many.txt",
    ],
)
def test_input_past_a_limit_is_refused_at_once_in_little_memory(line):
    with open("huge.pt", "wb") as file:
        file.truncate(2**33)
    Path("many.txt").write_text("\n".join(f"class {n}" for n in range(257)))
    Path("bomb.png").write_bytes(png_that_claims(60_000, 60_000))
    Path("wide.png").write_bytes(png_that_claims(10_000, 10_000))
    done = python(CAPPED, *line.split())
    assert done.returncode == 2, done.stderr
    assert done.stderr.count("\n") == 1, done.stderr
    assert "limit" in done.stderr or "256" in done.stderr


def test_the_last_of_256_classes_keeps_its_id_and_one_more_is_refused():
    import torch

    model = load_model("random")
    state = model.state_dict()
    for count in (256, 257):
        state["head.scores.conv.weight"] = torch.zeros(count, 128, 1, 1)
        state["head.scores.conv.bias"] = torch.arange(float(count))
        torch.save(state, f"{count}.pt")
    with Segmenter("256.pt") as segmenter:
        result = segmenter.predict(street_scene((20, 30)))
    assert (result.mask == 255).all()
    assert (result.overlay(1) == result.card.palette[255]).all()
    with pytest.raises(PidnetError, match="257 classes"):
        Segmenter("257.pt")


def test_an_8k_frame(packaged_onnx):
    small = street_scene((540, 960))
    with Segmenter(packaged_onnx) as segmenter:
        masks = [segmenter.predict(x).mask for x in (small, small.repeat(8, 0).repeat(8, 1))]
    assert masks[1].shape == (4320, 7680)
    assert (masks[1][4::8, 4::8] == masks[0]).mean() > 0.95


@pytest.mark.parametrize("fault", ["empty", "cut", "noise"])
@pytest.mark.parametrize("kind", ["checkpoint", "onnx", "plan", "card", "image"])
def test_a_damaged_file_gets_one_error(kind, fault, small_plan, small_onnx, capsys):
    files = {
        "checkpoint": ("a.safetensors", PACKAGED_FILE),
        "onnx": ("a.onnx", small_onnx),
        "plan": ("a.plan", small_plan),
        "card": ("a.plan.json", card_path(small_plan)),
        "image": ("a.jpg", save(street_scene((64, 64)), "whole.jpg")),
    }
    for name, source in (files["plan"], files["card"], files[kind]):
        Path(name).write_bytes(data := source.read_bytes())
    noise = np.random.default_rng(0).bytes(4000)
    Path(name).write_bytes({"empty": b"", "cut": data[: len(data) // 2], "noise": noise}[fault])
    model = {"card": "a.plan", "image": small_onnx}.get(kind, name)
    image = name if kind == "image" else "whole.jpg"
    assert name.removesuffix(".json") in refused(capsys, "predict", "--engine", model, image)


def mutated(original, data, within=None):
    changed, places = bytearray(original), st.integers(0, (within or len(original)) - 1)
    for place, value in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=4)):
        changed[place] = value
    return bytes(changed[: data.draw(st.none() | places)])


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
@settings(max_examples=300)
@given(st.sampled_from(["JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP"]), st.data())
def test_a_mutated_image_is_read_or_gets_our_error(kind, data):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (9, 7), "teal").save(file := io.BytesIO(), kind, exif=exif)
    Path("image").write_bytes(mutated(file.getvalue(), data, min(file.tell(), 200)))
    with suppress(PidnetError):
        pixels = to_pixels("image")
        assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)


@settings(max_examples=300)
@given(st.data())
def test_a_mutated_card_is_read_or_gets_our_error(data):
    stored = Path(__file__).parents[1] / "stored" / "v1.plan.json"
    with suppress(PidnetError):
        card = parse_card(mutated(stored.read_bytes(), data).decode(errors="replace"), "a")
        assert parse_card(card.to_json(), "a") == card.without_folders()


@settings(max_examples=25)
@given(data=st.data())
def test_a_mutated_graph_runs_or_gets_our_error(small_onnx, data):
    Path("a.onnx").write_bytes(mutated(small_onnx.read_bytes(), data, 20_000))
    with suppress(PidnetError), Segmenter("a.onnx", device="cpu") as segmenter:
        assert segmenter.predict(np.zeros((5, 6), np.uint8)).mask.shape == (5, 6)


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), st.integers(0, 2))
def test_text_files_may_be_saved_in_any_way(end, mark, blanks):
    def write(*lines):
        gap = end * blanks
        Path("file").write_bytes(("\ufeff" * mark + gap + (end + gap).join(lines) + gap).encode())
        return "file"

    assert read_classes(write("é,1,2,3", "b,4,5,6")) == {"é": (1, 2, 3), "b": (4, 5, 6)}
    recipe = resolve_recipe(write("epochs = 3", "[losses]", "ohem = false"))
    assert (recipe.epochs, recipe.losses.ohem) == (3, False)


@pytest.mark.parametrize("replaced", [0, 1])
def test_a_kill_never_leaves_a_plan_that_passes_for_another(small_onnx, replaced):
    before = build_engine(small_onnx, "a.plan").path.read_bytes()
    code = f"""
import os, pathlib, pidnet_deploy
replace, done = pathlib.Path.replace, []
def dying(self, target):
    if len(done) == {replaced}:
        os.kill(os.getpid(), 9)
    done.append(replace(self, target))
pathlib.Path.replace = dying
pidnet_deploy.build_engine(sys.argv[1], "a.plan", precision="fp16")
"""
    assert python(code, small_onnx).returncode == -9
    assert (Path("a.plan").read_bytes() == before) == (not replaced)
    if replaced:
        with pytest.raises(PidnetError, match="does not match"):
            Segmenter("a.plan")


def test_two_runs_fill_one_cache_at_once(monkeypatch):
    monkeypatch.setenv("PIDNET_CACHE", "shared")
    save_model(load_model("camvid"), "a.safetensors")
    image = save(street_scene((64, 96)), "a.png")
    line = [Path(sys.executable).with_name("pidnet-predict"), "--engine", "a.safetensors", image]
    runs = [subprocess.Popen([*line, "-o", name]) for name in "xy"]
    assert [run.wait() for run in runs] == [0, 0]
    assert not [*Path("shared").rglob("*.partial")]
    done = python(
        "from pidnet_deploy.cli.predict import main; sys.exit(main())", *line[1:], "-o", "z"
    )
    assert done.returncode == 0
    assert len({Path(name, "a.png").read_bytes() for name in "xyz"}) == 1
