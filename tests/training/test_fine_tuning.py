"""Runs that start from other weights."""

from pathlib import Path

import pytest
import torch

from pidnet_deploy import (
    PidnetError,
    load_model,
    save_model,
    train,
)
from pidnet_deploy.training.recipe import Recipe
from tests.networks import random_model
from tests.support import save
from tests.training.test_training import data_set, sample, weights


def test_a_classifier_starts_a_segmentation_run(caplog):
    for n in range(8):
        save(sample(n)[0], f"net/{'train' if n < 6 else 'val'}/class {n % 2}/{n}.JPEG")
    recipe = Recipe(task="classification", crop=(64, 64), epochs=1, batch_size=2)
    classifier = train("net", "pre", recipe=recipe)
    with pytest.raises(PidnetError, match="only start a training run"):
        load_model(classifier)
    caplog.set_level("INFO", "pidnet_deploy")
    done = train(
        data_set(), weights=classifier, recipe=Recipe(epochs=1, batch_size=2, learning_rate=1e-9)
    )
    for key in (
        "context5.1.conv3.conv.weight",
        "fork.detail.conv1.conv.weight",
        "pag4.key.conv.weight",
    ):
        torch.testing.assert_close(weights(done.best)[key], weights(classifier.best)[key])
    assert "new: fork.boundary, pyramid, boundary_add3" in caplog.text


def test_the_authors_imagenet_weights_start_a_run(shared, caplog):
    caplog.set_level("INFO", "pidnet_deploy")
    train(data_set(), weights=shared / "reference" / "layouts" / "imagenet_only.pth.tar", epochs=1)
    assert "new: fork.boundary, pyramid, pag3.query" in caplog.text


@pytest.mark.parametrize("seed", [0, 4])
def test_fine_tuning_keeps_a_custom_networks_shape_and_tensors(seed):
    before = random_model(seed)
    save_model(before, "pruned.safetensors")
    Path("names").write_text("\n".join(before.card.classes))
    labels = len(before.card.classes)
    data_set(write=lambda ids: ids % labels)
    recipe = Recipe(epochs=1, batch_size=2, learning_rate=1e-9, optimizer="muon", classes="names")
    done = train("d", weights="pruned.safetensors", recipe=recipe)
    after = load_model(done)
    assert (done.folder, after.card.config) == (Path("runs/pidnet_custom"), before.card.config)
    torch.testing.assert_close(dict(after.named_parameters()), dict(before.named_parameters()))

    train("d", weights="pruned.safetensors", recipe=recipe, epochs=2, resume=True)
    with pytest.raises(PidnetError, match="holds PIDNet-custom, and cannot start PIDNet-S"):
        train("d", "other", weights="pruned.safetensors", variant="s")
    save_model(random_model(seed + 1), "pruned.safetensors")
    with pytest.raises(PidnetError, match="other widths or depths"):
        train("d", weights="pruned.safetensors", recipe=recipe, epochs=3, resume=True)


def test_other_classes_replace_only_the_last_layer_of_each_head(trained, caplog):
    caplog.set_level("INFO", "pidnet_deploy")
    recipe = Recipe(epochs=1, batch_size=2, learning_rate=1e-9)
    after, before = (
        load_model(train(data_set(), weights=trained, recipe=recipe)),
        load_model(trained),
    )
    assert "other classes" in caplog.text
    assert str(trained.parent) not in after.card.to_json()
    for name, parameter in before.named_parameters():
        if name.startswith(("head.scores.conv", "detail_head.scores.conv")):
            assert len(after.get_parameter(name)) == 3
        else:
            torch.testing.assert_close(after.get_parameter(name), parameter)
