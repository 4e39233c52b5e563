"""Runs that start from other weights."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pidnet_deploy import (
    PidnetError,
    Segmenter,
    export_onnx,
    load_model,
    save_model,
    train,
)
from pidnet_deploy.artifacts.classes import CAMVID
from pidnet_deploy.data.dataset import Sample
from pidnet_deploy.data.reader import open_dataset
from pidnet_deploy.evaluation.comparison import compare
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.runners import Runner
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.named import locate
from pidnet_deploy.models.network import normalise
from pidnet_deploy.models.registry import find_variant
from pidnet_deploy.training.initial_weights import InitialWeights, matching_rows
from pidnet_deploy.training.recipe import Recipe
from pidnet_deploy.training.teacher import Teacher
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


@pytest.mark.parametrize(
    ("now", "rows"),
    [
        ("abcd", [0, 1, 2, 3]),
        ("xdcba", [None, 3, 2, 1, 0]),
        ("axcd", [0, 1, 2, 3]),
        ("axcdy", [0, 1, 2, 3, None]),
        ("xb", [None, 1]),
        ("wxyz", None),
        ("01234", [0, 1, 2, 3, None]),
        ("012", None),
    ],
)
def test_classes_keep_their_rows_by_name(now, rows):
    assert matching_rows([*"abcd"], [*now]) == rows


def test_an_added_class_changes_no_mask_at_the_start():
    before, classes = load_model("camvid"), ["animal", *reversed(CAMVID)]
    model = find_variant("s").build(len(classes)).eval()
    InitialWeights(locate("camvid")).copy_into(model, classes)
    x = normalise(torch.tensor(street_scene((96, 128)))[None])
    with torch.no_grad():
        assert torch.equal(model(x).argmax(1), len(CAMVID) - before(x).argmax(1))


def test_images_of_many_sizes_score_as_their_exported_model_does():
    for n, side in enumerate([16, 60, 64, 70, 120, 40, 100]):
        pixels, ids = (Image.fromarray(x).resize((side, side), 0) for x in sample(n))
        split = "train" if n < 5 else "val"
        save(pixels, f"d/images/{split}/{n}.png"), save(ids, f"d/masks/{split}/{n}.png")
    done = train("d", epochs=3, batch_size=2)
    exported = export_onnx(done)
    assert exported.card.size == (64, 64)
    engine = Runner(Segmenter(exported), exported)
    scores = compare(EvalSet(open_dataset("d"), exported.card, (64, 64)), engine, engine)
    assert scores.result().miou == pytest.approx(done.score, abs=0.05)


@pytest.mark.parametrize("file", ["masks/val/5", "images/val/6", "masks/train/0"])
def test_a_run_does_not_resume_on_files_that_changed_in_place(file):
    train(data_set(), epochs=1, batch_size=2)
    save(np.roll(Image.open(f"d/{file}.png"), 5, (0, 1)), f"d/{file}.png")
    with pytest.raises(PidnetError, match=r"have changed since"):
        train("d", epochs=2, batch_size=2, resume=True)


def test_a_teacher_that_is_replaced_in_place_gives_new_features():
    transformers = pytest.importorskip("transformers")
    small = transformers.Dinov2Config(hidden_size=72, num_hidden_layers=1, num_attention_heads=2)
    images, features = [Sample(save(sample(0)[0], "a.png"), None)], []
    for _ in range(2):
        transformers.Dinov2Model(small).save_pretrained("teacher")
        features.append(Teacher("teacher", images, "data", "cpu", False)[0])
    assert not np.allclose(*features, atol=0.01)


def test_labels_of_one_class_are_refused():
    with pytest.raises(PidnetError, match="predicts nothing else would score 100"):
        train(data_set(write=lambda ids: 0 * ids), epochs=1, batch_size=2)
