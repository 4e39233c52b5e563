"""DDRNet and BiSeNet, with and without ADB and Bag."""

import runpy

import numpy as np
import pytest
import torch

from pidnet_deploy import (
    PidnetError,
    Segmenter,
    build_engine,
    export_onnx,
    load_model,
    save_model,
    train,
)
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.registry import find_variant
from pidnet_deploy.training.recipe import Recipe
from tests.networks import export_int8, pruned
from tests.support import needs_native, save, torch_logits

SMALLEST = ["ddrnet-23-slim", "ddrnet-23-slim-adb-bag", "bisenet-r18", "bisenet-r18-adb-bag"]
SIZE = (70, 101)


@pytest.mark.parametrize("name", ["ddrnet_23_slim", "ddrnet_23", "bisenet_r18"])
def test_a_repositorys_checkpoint_gives_its_logits(shared, name):
    seeded = runpy.run_path(shared / "reference" / "seeded.py")
    state = {key: torch.from_numpy(x) for key, x in seeded["state_dict"](name).items()}
    torch.save({f"model.{key}": value for key, value in state.items()}, "w.pt")
    model, x = load_model("w.pt"), torch.from_numpy(seeded["network_input"]())
    assert (model.card.variant, model.card.align_corners) == (name.replace("_", "-"), False)
    with torch.inference_mode():
        found = model(x[..., :192, :320] if "bisenet" in name else x)
    expected = np.load(shared / "reference" / "logits" / f"{name}.npz")
    np.testing.assert_allclose(found, expected["main"], rtol=0, atol=1e-4)

    lost = "ffm." if "bisenet" in name else "down4."
    torch.save({key: value for key, value in state.items() if not key.startswith(lost)}, "w.pt")
    with pytest.raises(PidnetError, match="incomplete"):
        load_model("w.pt")


@needs_native
@pytest.mark.parametrize("name", SMALLEST)
def test_it_prunes_exports_quantises_and_runs_on_our_kernels(name):
    save_model(model := pruned(name), "w.safetensors")
    image = street_scene(SIZE)
    expected = torch_logits(model, [image])[0]
    file = export_onnx("w.safetensors", size="dynamic")
    with Segmenter(file, backend="native") as segmenter:
        np.testing.assert_allclose(
            segmenter.logits(image), expected, atol=1e-4 * abs(expected).max()
        )
    if "adb" in name:
        return
    int8 = export_int8(model, "int8.onnx", size=SIZE)
    ours, theirs = (Segmenter(int8, backend=b).logits(image) for b in ("native", "onnxruntime"))
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)
    pytest.importorskip("tensorrt_rtx")
    assert build_engine(file, precision="fp16").card.architecture == name.partition("-")[0]


@pytest.mark.parametrize("name", SMALLEST)
def test_training_reaches_every_weight(name):
    model = find_variant(name).build(3)
    outputs = model.forward_training(torch.randn(2, 3, 65, 70))
    assert outputs.main.shape == (2, 3, 9, 9)
    assert (outputs.boundary is not None) == ("adb" in name)
    heads = outputs.main, *outputs.auxiliary, outputs.boundary
    sum(head.sum() for head in heads if head is not None).backward()
    assert [key for key, x in model.named_parameters() if x.grad is None] == []


@pytest.mark.parametrize("name", SMALLEST[1:3])
def test_it_trains(name):
    for n in range(5):
        save(image := street_scene((64, 64), n), f"d/images/{n}.png")
        save((image[..., 2] > 150).astype(np.uint8), f"d/masks/{n}.png")
    done = train("d", variant=name, recipe=Recipe(epochs=1, batch_size=2), device="cpu")
    assert load_model(done).card.variant == name
