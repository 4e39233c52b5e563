import json
from pathlib import Path

import numpy as np
import pytest
import torch

from pidnet_deploy import load_model
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.attention import attention_maps
from pidnet_deploy.models.network import normalise
from pidnet_deploy.models.registry import find_variant
from tests.networks import untrained
from tests.support import command, save

SCENE = street_scene((64, 96))


def test_the_maps_are_the_networks_own_gates():
    model, inputs = untrained(find_variant("s"), 0), []
    model.bag.register_forward_pre_hook(lambda _, x: inputs.append(x))
    with torch.no_grad():
        heads = model.forward_heads(normalise(torch.tensor(SCENE)[None]))
    maps = attention_maps(model, SCENE)
    assert [*maps] == ["pag3", "pag4", "bag", "boundary"]
    np.testing.assert_allclose(maps["bag"], inputs[0][2][0].sigmoid().mean(0), atol=1e-5)
    np.testing.assert_allclose(maps["boundary"], heads.boundary[0, 0].sigmoid(), atol=1e-5)
    assert [*attention_maps(load_model("random"), SCENE)] == ["pag3", "pag4", "bag"]


@pytest.mark.usefixtures("untimed")
def test_the_bench_shows_attention_and_times_the_network_alone(small_onnx, capsys):
    options = "--attention", save(SCENE[:40], "a<b>.png"), "--network-alone", "--json", "r.json"
    assert command("bench", "--engine", small_onnx, "--seconds", 0.1, *options) == 0
    page = Path("report.html").read_text()
    assert all(text in page for text in ("a&lt;b&gt;.png", 'alt="pag4"', 'alt="bag"'))
    fps = json.loads(Path("r.json").read_text())["network_fps"]
    assert f"{fps:.1f}" in capsys.readouterr().out.partition("FPS of the network alone")[2]
