import numpy as np
import pytest
import torch

from pidnet_deploy import train
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.network import Outputs
from pidnet_deploy.models.registry import find_variant
from pidnet_deploy.training.losses import losses
from pidnet_deploy.training.recipe import LossSettings, Recipe, resolve_recipe
from pidnet_deploy.training.tasks import Segmentation
from tests.support import save


@pytest.mark.parametrize(("table", "rows"), [(2, 7), (3, 3), (4, 5)])
def test_each_row_of_the_papers_tables_has_its_own_recipe(table, rows):
    recipes = [resolve_recipe(f"table{table}-row{n + 1}") for n in range(rows)]
    configs = [find_variant(each.variant).config.ablated(each.network) for each in recipes]
    assert len({(c, r.weights, r.losses) for c, r in zip(configs, recipes, strict=True)}) == rows
    assert recipes[-1] == resolve_recipe("cityscapes", variant="s" if table == 3 else "l")
    assert all(each.losses.edge_margin == 6 for each in recipes)


def test_s_wider_is_m():
    assert find_variant("s-wider") == find_variant("PIDNet-S-Wider") == find_variant("m")


def test_the_boundary_threshold_chooses_the_pixels():
    logits, labels = torch.zeros(1, 2, 2, 2), torch.zeros(1, 16, 16, dtype=torch.int16)
    outputs = Outputs(logits, logits, (), torch.ones(1, 1, 2, 2))  # a probability of 0.73
    for changes, expected in (({}, 0), ({"boundary_threshold": 0.7}, np.log(2))):
        terms = losses(outputs, labels, labels, LossSettings(**changes), None, True)
        assert float(terms[3]) == pytest.approx(expected)


def test_training_can_use_the_validation_images_too(monkeypatch, caplog):
    for n, split in enumerate(["train"] * 2 + ["val"] * 2):
        save(image := street_scene((64, 64), n), f"d/images/{split}/{n}.png")
        save((image[..., 2] > 150).astype(np.uint8), f"d/masks/{split}/{n}.png")
    seen, item = set(), Segmentation.item
    monkeypatch.setattr(Segmentation, "item", lambda *x: seen.add(x[1]) or item(*x))
    train("d", recipe=Recipe(epochs=1, batch_size=2, train_on_val=True), device="cpu")
    assert seen == {0, 1, 2, 3}
    assert "inflated" in caplog.text
