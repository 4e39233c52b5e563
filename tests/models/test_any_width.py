"""PIDNets of any widths and depths, from a checkpoint to a mask."""

import json
import re

import msgspec
import numpy as np
import onnx
import pytest
import torch
from msgspec.structs import replace

from pidnet_deploy import PidnetError, Segmenter, build_engine, export_onnx, load_model, save_model
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.fusion import fuse
from pidnet_deploy.models.named import find_original
from pidnet_deploy.models.pidnet import PIDNetArchitecture
from pidnet_deploy.models.pidnet.config import PRESETS
from pidnet_deploy.models.pidnet.keys import translate_keys
from tests.networks import export_int8, random_config, random_model, untrained
from tests.support import torch_logits, torch_mask

SIZE = (75, 130)
IMAGE = street_scene(SIZE, 3)


@pytest.mark.parametrize("seed", range(10))
def test_a_checkpoint_loads_with_and_without_its_card_and_fuses(seed):
    model = random_model(seed)
    expected = torch_logits(model, [IMAGE])
    assert 0.01 < expected.std((2, 3)).mean() < 10
    save_model(model, "w.safetensors")
    torch.save(model.state_dict(), "bare.pt")
    assert load_model("w.safetensors").card.config == model.card.config
    for file in ("w.safetensors", "bare.pt"):
        loaded = load_model(file, "custom")
        assert loaded.card.describe().startswith("PIDNet-custom, ")
        np.testing.assert_array_equal(torch_logits(loaded, [IMAGE]), expected)
    np.testing.assert_allclose(torch_logits(fuse(model), [IMAGE]), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(1, 5))
def test_from_a_checkpoint_to_a_mask(seed):
    save_model(model := random_model(seed), "w.safetensors")
    expected = torch_logits(model, [IMAGE])[0]
    exported = export_onnx("w.safetensors", size=SIZE)
    assert exported.path.name == "pidnet_custom.onnx"
    assert find_original(exported.card, exported.path, None, False).file.name == "w.safetensors"
    for file in ("w.safetensors", exported):
        with Segmenter(file, backend="onnxruntime", device="cpu", variant="custom") as segmenter:
            np.testing.assert_allclose(segmenter.logits(IMAGE), expected, atol=1e-4)
            assert (segmenter.predict(IMAGE).mask == torch_mask(expected, SIZE)).mean() > 0.999


@pytest.mark.parametrize(("seed", "size"), [(0, SIZE), (1, "dynamic"), (4, SIZE)])
def test_int8(seed, size):
    model = random_model(seed)
    done = export_int8(model, size=size)
    graph = onnx.load(done.path).graph
    convs = [node for node in graph.node if node.op_type == "Conv"]
    quantised = [tensor for tensor in graph.initializer if tensor.name.endswith("weight_quantized")]
    assert len(quantised) == len(convs) - len(done.card.calibration.float_layers) > len(convs) / 2
    expected = torch_logits(model, [IMAGE])[0]
    found = Segmenter(done, backend="onnxruntime", device="cpu").logits(IMAGE)
    assert np.linalg.norm(found - expected) < 0.15 * np.linalg.norm(expected)


@pytest.mark.no_gpu
@pytest.mark.parametrize(("seed", "precision"), [(0, "fp16"), (1, "fp32")])
def test_a_plan(seed, precision):
    pytest.importorskip("tensorrt_rtx")
    model = random_model(seed)
    plan = build_engine(export_onnx(model, size=SIZE), precision=precision, sm=[89])
    assert plan.path.read_bytes().startswith(b"vtrt")
    assert (
        json.loads(plan.path.with_suffix(".plan.json").read_text())["config"] == model.card.config
    )


@pytest.mark.parametrize("layout", ["upstream", "mmseg"])
def test_other_projects_keys_with_any_widths(shared, layout):
    """Their S has every layer of this network, which differs from it only in its widths."""
    widths = {16: 3, 32: 5, 64: 20, 96: 7, 128: 37, 256: 12, 512: 24}
    text = msgspec.json.encode(PRESETS["s"]).decode()
    text = re.sub(r"(?<=[\[:,])\d+", lambda number: str(widths[int(number[0])]), text)
    config = msgspec.json.decode(text, type=type(PRESETS["s"]))
    model = untrained(PIDNetArchitecture().identify(config), 0)
    if layout == "mmseg":
        model.stem[0].conv.bias.data.zero_(), model.stem[1].conv.bias.data.zero_()
    lines = next((shared / "reference" / "keys").glob(f"{layout}_s.*")).read_text().splitlines()
    names, state = translate_keys([line.split()[0] for line in lines]), model.state_dict()
    torch.save({theirs: state[ours] for theirs, ours in names.items()}, "w.pt")
    loaded = load_model("w.pt")
    assert loaded.card.config == model.card.config
    np.testing.assert_array_equal(torch_logits(loaded, [IMAGE]), torch_logits(model, [IMAGE]))


def test_the_authors_deeper_stages_keep_their_order():
    keys = ["conv1.0.weight", "layer4.0.bn1.bias", "layer3_.0.bn1.bias", "layer3_.4.bn1.bias"]
    assert [*translate_keys(keys).values()][2:] == [
        "fork.detail.conv1.bn.bias",
        "detail3.3.conv1.bn.bias",
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"config": msgspec.to_builtins(random_config(1))}, "does not describe its tensors"),
        ({"config": msgspec.to_builtins(random_config(0)) | {"stem": [2**16] * 2}}, "not describe"),
        ({"config": msgspec.to_builtins(random_config(0)) | {"head_width": 0}}, "head_width"),
        ({"config": {"stem": [3, 3]}}, "damaged: in its config"),
        ({"variant": "s"}, "its config is not s's"),
        ({"output_stride": 4}, "output stride"),
        ({"architecture": "other"}, "architecture other.*upgrade"),
    ],
)
def test_a_card_that_disagrees_with_the_tensors_is_refused(change, cause):
    model = random_model(0)
    model.card = replace(model.card, **change)
    save_model(model, "w.safetensors")
    with pytest.raises(PidnetError, match=cause):
        load_model("w.safetensors")


def test_a_custom_network_is_not_a_preset():
    save_model(random_model(0), "w.safetensors")
    with pytest.raises(PidnetError, match="holds PIDNet-custom, not the variant s"):
        load_model("w.safetensors", "s")
    with pytest.raises(PidnetError, match="pass its checkpoint"):
        load_model("random", "custom")
