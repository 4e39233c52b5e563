import runpy

import numpy as np
import pytest
import torch
from torch import nn

from pidnet_deploy import load_model
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.fusion import ScaleShift, fuse
from pidnet_deploy.models.network import normalise
from pidnet_deploy.models.registry import find_variant


@pytest.fixture
def _one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)  # as the reference was computed: the order of sums shows at 1e-4
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_one_thread")
@pytest.mark.parametrize("layout", ["upstream", "mmseg"])
@pytest.mark.parametrize("variant", "sml")
def test_reproduces_the_reference_logits(shared, layout, variant):
    seeded = runpy.run_path(shared / "reference" / "seeded.py")
    state = seeded["state_dict"](f"{layout}_{variant}")
    torch.save({key: torch.from_numpy(value) for key, value in state.items()}, "w.pt")
    model = load_model("w.pt")
    assert model.card.variant == variant
    with torch.inference_mode():
        heads = model.forward_heads(torch.from_numpy(seeded["network_input"]()))
    expected = np.load(shared / "reference" / "logits" / f"{layout}_{variant}.npz")
    found = {"main": heads.main, "p_head": heads.detail, "boundary": heads.boundary}
    # mmsegmentation's are up to 3e-4 from the float64 result, so only the same kernels match them.
    other_kernels = torch.backends.cpu.get_cpu_capability() != "AVX512"
    loose = {"s": 2e-3, "m": 3e-4} if other_kernels and layout == "mmseg" else {}
    tolerance = loose.get(variant, 1e-4)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("variant", "count"), [("s", 7_625_715), ("m", 28_538_515), ("l", 36_939_571)]
)
def test_parameter_counts(variant, count):
    with torch.device("meta"):
        model = find_variant(variant).build(19, auxiliary=False)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize("size", [(1, 1), (7, 300), (129, 256), (65, 63)])
def test_any_size_and_class_count(size):
    heads = find_variant("s").build(3).eval().forward_heads(torch.zeros(2, 3, *size))
    small = tuple(-(-side // 8) for side in size)
    assert [head.shape for head in heads] == [(2, 3, *small), (2, 3, *small), (2, 1, *small)]


def with_real_statistics(variant):
    model = load_model("random", variant)
    generator = torch.Generator().manual_seed(1)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):  # negative scales too, which no ReLU commutes with
            norm.weight.data.uniform_(-1.2, 1.2, generator=generator)
            norm.bias.data.normal_(0, 0.3, generator=generator)
    return model


@pytest.mark.parametrize("variant", "sl")
def test_fusion_changes_no_logit_and_leaves_the_original(variant):
    model = with_real_statistics(variant)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    pixels = torch.tensor(street_scene((75, 130)))[None]
    fused = fuse(model)
    with torch.inference_mode():
        expected = model(normalise(pixels, model.card))
        torch.testing.assert_close(
            fused(normalise(pixels, model.card)), expected, atol=1e-4, rtol=0
        )
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize(("variant", "merged"), [("s", 4), ("l", 3)])
def test_only_the_pyramid_keeps_a_scale_and_shift(variant, merged):
    model = load_model("random", variant)
    modules = dict(fuse(model).named_modules())
    assert not any(isinstance(module, nn.BatchNorm2d) for module in modules.values())
    kept = [name for name, module in modules.items() if isinstance(module, ScaleShift)]
    assert {name.split(".")[0] for name in kept} == {"pyramid"}

    def convs(layers):
        return sum(isinstance(layer, nn.Conv2d) for layer in layers)

    assert convs(modules.values()) == convs(model.modules()) - merged


def test_fusion_drops_the_auxiliary_heads():
    fused = fuse(load_model("camvid"))
    assert not [key for key in fused.state_dict() if "_head" in key]
