"""A second architecture, which shares no name, head, stride or corner alignment with PIDNet."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from pidnet_deploy import PidnetError, Segmenter, export_onnx, load_model, save_model, train
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models import registry
from pidnet_deploy.models.architecture import Architecture, HeadSpec
from pidnet_deploy.models.config import Config, Width
from pidnet_deploy.models.layers import ConvBn, upsample
from pidnet_deploy.models.network import Network, Outputs
from pidnet_deploy.training.recipe import Recipe
from tests.networks import export_int8, untrained
from tests.support import python, save, torch_logits

SIZE = (50, 70)


class TinyConfig(Config, frozen=True):
    width: Width


class Tiny(Network):
    def __init__(self, config, classes):
        super().__init__()
        self.half_size = ConvBn(3, config.width, 3, 2, relu=True)
        self.quarter = ConvBn(config.width, config.width, 3, 2, relu=True)
        self.eighth = ConvBn(config.width, config.width, 3, 2)
        self.out = nn.Conv2d(config.width, classes, 1)

    def forward(self, x):
        return self.forward_training(x).main

    def forward_training(self, x):
        x = self.quarter(self.half_size(x))
        features = (upsample(self.eighth(x), x) + x).relu_()
        return Outputs(self.out(features), features)


class TinyArchitecture(Architecture):
    name, label = "tiny", "Tiny"
    config_type, presets = TinyConfig, {"t8": TinyConfig(8)}
    output_stride, align_corners = 4, False
    mean, std = (0.3, 0.4, 0.5), (0.2, 0.3, 0.25)
    heads = (HeadSpec("main", "out", "out"),)

    def build(self, config, classes, auxiliary):
        return Tiny(config, classes)

    def translate_keys(self, keys):
        return {key: key for key in keys} if "eighth.conv.weight" in keys else None

    def read_config(self, state, foreign):
        return TinyConfig(len(state["eighth.conv.weight"]))


@pytest.fixture
def tiny():
    registry.ARCHITECTURES.append(architecture := TinyArchitecture())
    yield architecture
    registry.ARCHITECTURES.remove(architecture)


def test_it_saves_and_loads(tiny):
    assert load_model("random", "Tiny-T8").card.describe().startswith("Tiny-T8, 19 classes")
    model = untrained(tiny.identify(TinyConfig(5)), 0)
    save_model(model, "w.safetensors")
    torch.save(model.state_dict(), "bare.pt")
    for loaded in map(load_model, ("w.safetensors", "bare.pt")):
        card = loaded.card
        assert (card.architecture, card.title, card.config) == ("tiny", "Tiny-custom", {"width": 5})
        assert (card.output_stride, card.align_corners, card.mean) == (4, False, tiny.mean)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    torch.save({"other": torch.ones(1)}, "other.pt")
    with pytest.raises(PidnetError, match=r"not a PIDNet or .* or Tiny checkpoint"):
        load_model("other.pt")


def test_it_trains_exports_and_runs(tiny):
    for n in range(5):
        save(image := street_scene(SIZE, n), f"d/images/{n}.png")
        save((image[..., 2] > 150).astype(np.uint8), f"d/masks/{n}.png")
    recipe = Recipe(epochs=30, batch_size=4, learning_rate=0.03, colour_jitter=0, scales=(1, 1))
    done = train("d", variant="t8", recipe=recipe, device="cpu")
    assert (done.folder, done.score > 75) == (Path("runs/tiny_t8"), True)

    image = street_scene(SIZE, 9)
    logits = torch_logits(load_model(done), [image])
    assert logits.shape == (1, 2, 13, 18)
    aligned, expected = (
        functional.interpolate(torch.tensor(logits), SIZE, mode="bilinear", align_corners=corners)
        .argmax(1)[0]
        .numpy()
        for corners in (True, False)
    )
    assert (aligned == expected).mean() < 0.995

    exported = export_onnx(done)
    assert exported.path.name == "tiny_t8.onnx"
    for file in (done, exported):
        with Segmenter(file, backend="onnxruntime", device="cpu") as segmenter:
            np.testing.assert_allclose(segmenter.logits(image), logits[0], atol=1e-4)
            assert (segmenter.predict(image).mask == expected).mean() > 0.999
    int8 = export_onnx(done, "int8.onnx", precision="int8", calib="d")
    weights = [t for t in onnx.load(int8.path).graph.initializer if len(t.dims) == 4]
    assert [tensor.data_type for tensor in weights] == [onnx.TensorProto.INT8] * 4
    with Segmenter(int8, backend="onnxruntime", device="cpu") as segmenter:
        assert (segmenter.predict(image).mask == expected).mean() > 0.98

    with pytest.raises(PidnetError, match="no `network` options"):
        train("d", "other", variant="t8", recipe=Recipe(network={"fusion": "add"}))


def test_two_convs_may_read_the_image(tiny):
    class TwoStems(nn.Module):
        def __init__(self, first):
            super().__init__()
            self.first, self.second = first, nn.Conv2d(3, 8, 3, 2, 1, bias=False)

        def forward(self, x):
            return self.first(x) + self.second(x)

    model, image = untrained(tiny.identify(TinyConfig(8)), 0), street_scene(SIZE)
    model.half_size = TwoStems(model.half_size)
    model.half_size.second.weight.data.copy_(model.half_size.first.conv.weight.flip(0))
    expected = torch_logits(model, [image])[0]
    found = Segmenter(export_int8(model, size=SIZE), backend="onnxruntime").logits(image)
    error = (found - expected)[:, 4:-4, 4:-4]  # INT8 pads with grey, not with the mean colour
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(expected[:, 4:-4, 4:-4])


@pytest.mark.parametrize("name", ["l", "L", "PIDNet-L", "pidnet_l", "pidnetl"])
def test_a_variants_spellings(name):
    assert registry.find_variant(name).title == "PIDNet-L"


def test_finding_variants_and_weights_needs_no_torch():
    code = "from pidnet_deploy.models.named import locate; print(locate('camvid', 'S').variant)"
    assert python(code, without=["torch"]).stdout == "s\n"
