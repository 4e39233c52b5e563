"""Whole networks on the `cuda` backend's kernels: on a GPU, or else in Triton's interpreter."""

from pathlib import Path

import numpy as np
import pytest
import torch

from pidnet_deploy import export_onnx, load_model
from pidnet_deploy.artifacts.onnx_file import cut_at_logits, parse_model
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.reference import mask
from pidnet_deploy.imaging.scene import street_scene
from tests.networks import pruned, random_model
from tests.support import damage, torch_logits, torch_mask

pytest.importorskip("triton")
from pidnet_deploy.compiler.cuda.network import Network
from pidnet_deploy.runtime.gpu.tuning import Tuner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def network(file, dtype):
    model, card = parse_model(Path(file).read_bytes(), file)
    cut_at_logits(model)
    return Network(model.graph, card, DEVICE, dtype)


def chooser(images, dtype, cudnn):
    def choose(step, launch):
        if cudnn and step.cudnn:
            return None
        tile = step.options(images.shape[:3], dtype)[-1]  # widened, as the interpreter is slow
        return tile._replace(channels=128) if DEVICE == "cpu" else tile

    return choose


@pytest.mark.parametrize(
    ("variant", "dtype", "cudnn"),
    [("s", torch.float16, False), ("l", torch.float16, True)],
)
def test_the_whole_network(variant, dtype, cudnn):
    images = np.stack([street_scene((35, 70), seed) for seed in range(2 if variant == "s" else 1)])
    whole = network(export_onnx("random", variant=variant, size="dynamic"), dtype)
    choose = chooser(images, dtype, cudnn)
    found = whole.run(torch.tensor(images, device=DEVICE), choose).cpu().numpy()
    expected = torch_logits(load_model("random", variant), images)
    assert (found.shape, found.dtype) == (expected.shape, np.float32)
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert error < (1e-4 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(("seed", "cudnn"), [(0, False), (5, True)])
def test_random_widths_and_depths(seed, cudnn):
    model, images = random_model(seed), street_scene((35, 70))[None]
    whole = network(export_onnx(model, size=(35, 70)), torch.float32)
    choose = chooser(images, torch.float32, cudnn)
    found = whole.run(torch.tensor(images, device=DEVICE), choose).cpu().numpy()
    expected = torch_logits(model, images)
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    assert (
        mask(found[0], Placement.fit((35, 70), None), True) == torch_mask(expected[0], (35, 70))
    ).mean() > 0.999


@pytest.mark.parametrize("name", ["ddrnet-23-slim-adb-bag", "bisenet-r18-adb-bag", "bisenet-r18"])
def test_other_architectures(name):
    model, images = pruned(name), street_scene((33, 40))[None]
    whole = network(export_onnx(model, size=(33, 40)), torch.float32)
    found = whole.run(torch.tensor(images, device=DEVICE), chooser(images, torch.float32, True))
    expected = torch_logits(model, images)
    np.testing.assert_allclose(found.cpu(), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    "change", [lambda w: w * (6e4 / np.abs(w).max()), lambda w: w * np.nan], ids=["overflow", "nan"]
)
def test_cudnn_does_not_hide_an_early_overflow(small_onnx, change):
    whole = network(damage(small_onnx, "bad.onnx", change, "stem.1.conv.weight"), torch.float16)
    images = street_scene((24, 24))[None]
    choose = chooser(images, torch.float16, cudnn=True)
    with np.errstate(all="ignore"):  # the interpreter computes with NumPy
        assert not whole.run(torch.tensor(images, device=DEVICE), choose).isfinite().all()


def test_the_branches_run_side_by_side_and_free_nothing_in_use(small_onnx):
    whole = network(small_onnx, torch.float16)
    assert len(whole.steps) < 90
    depth = []
    for index, needs in enumerate(whole.needs):
        same_stream = [n for n in range(index) if whole.streams[n] == whole.streams[index]]
        depth.append(1 + max((depth[n] for n in needs + same_stream), default=0))
    assert max(depth) <= 42  # the context branch, with the stem and the head
    for index, freed in enumerate(whole.freed_after):
        for later, step in enumerate(whole.steps):
            if any(tensor in freed for tensor in (step.output, *step.inputs)):
                assert later <= index
                assert whole.streams[later] == whole.streams[index]


def test_the_fastest_option_that_runs_is_chosen_and_remembered(small_onnx):
    whole, shape = network(small_onnx, torch.float16), (1, 1024, 2048)
    step = next(step for step in whole.steps if step.cudnn)
    cudnn, broken, quick, slow = step.options(shape, torch.float16)
    tried = []

    def launch(option):
        tried.append(option)
        if option == broken:
            raise RuntimeError("out of shared memory")

    def time(run):
        run()
        return {cudnn: 2, quick: 1, slow: 3}[tried[-1]]

    assert Tuner(whole, "a GPU", time).choose(shape, step, launch) == quick
    tried.clear()
    assert Tuner(whole, "a GPU", time).choose((1, 1080, 2048), step, launch) == quick
    assert not tried
    assert Tuner(whole, "another", lambda run: 1).choose(shape, step, launch) is None
    assert Tuner(whole, "another", time).choose(shape, step, None) is None
