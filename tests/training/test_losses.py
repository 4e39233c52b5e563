import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from torch.nn import functional

from pidnet_deploy.artifacts.card import Weights
from pidnet_deploy.artifacts.classes import numbered
from pidnet_deploy.imaging.edges import edge_labels
from pidnet_deploy.models.network import Outputs
from pidnet_deploy.models.registry import find_variant
from pidnet_deploy.training.augment import Example, augment
from pidnet_deploy.training.losses import feature_distillation_loss, losses, nth_largest
from pidnet_deploy.training.muon import Muon, orthogonalise
from pidnet_deploy.training.recipe import LossSettings, Recipe, resolve_recipe
from pidnet_deploy.training.trainer import last_step, learning_rate

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
CARD = find_variant("s").card(numbered(2), Weights("none", ""))


def three_heads(detail, main, boundary):
    return Outputs(main, main, (detail,), boundary)


@pytest.fixture(scope="module")
def authors(shared):
    return np.load(shared / "reference" / "losses.npz")


@pytest.mark.parametrize("kept", [2000, 30000])
def test_the_losses_equal_the_authors(authors, kept):
    heads = three_heads(*(torch.tensor(authors[name]) for name in ("p_head", "main", "boundary")))
    labels, settings = torch.tensor(authors["labels"].view(np.int8)), LossSettings(kept=kept)
    terms = losses(heads, labels, torch.tensor(authors["edges"]), settings, None, True)
    found = [terms.total(settings), 0.4 * terms.auxiliary + terms.main, 20 * terms.boundary]
    expected = [
        authors[f"total_kept{kept}"],
        authors[f"semantic_kept{kept}"],
        authors["boundary_loss"],
    ]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


def test_the_edges_equal_the_authors(authors):
    np.testing.assert_array_equal([*map(edge_labels, authors["labels"])], authors["edges"])


@given(seeds, st.integers(1, 400), st.booleans(), st.booleans())
def test_values_and_gradients_equal_the_plain_definition(rng, kept, weighted, corners):
    heads = [
        torch.tensor(rng.normal(0, 5, (2, n, 3, 4))).float().requires_grad_() for n in (3, 3, 1)
    ]
    labels = torch.tensor(rng.integers(-1, 3, (2, 13, 17)))
    edges = torch.tensor(rng.random((2, 13, 17)) < 0.2)
    weights = torch.tensor([0.8, 1.0, 1.2]) if weighted else None
    settings = LossSettings(kept=kept)
    found = losses(three_heads(*heads), labels, edges, settings, weights, corners).total(settings)

    detail, main, boundary = (
        functional.interpolate(head, (13, 17), mode="bilinear", align_corners=corners)
        for head in heads
    )

    def ohem(among):
        each = functional.cross_entropy(main, labels, weights, ignore_index=-1, reduction="none")[
            among
        ]
        chance = main.softmax(1).gather(1, labels.clamp(min=0)[:, None])[:, 0][among]
        if not len(each):
            return 0
        hard = chance < max(0.9, chance.sort().values[min(kept, len(chance) - 1)])
        return each[hard].sum() / max(hard.sum(), 1)

    balance = torch.where(edges, 1 - edges.float().mean(), edges.float().mean())
    expected = (
        0.4
        * functional.cross_entropy(
            detail, labels, weights, ignore_index=-1, reduction="none"
        ).mean()
        + 20 * functional.binary_cross_entropy_with_logits(boundary[:, 0], edges.float(), balance)
        + ohem(labels >= 0)
        + ohem((labels >= 0) & (boundary[:, 0].sigmoid() > 0.8))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    gradients = (torch.autograd.grad(total, heads) for total in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["cityscapes", "camvid"])
def test_the_papers_recipes_keep_the_authors_pixels_on_any_number_of_gpus(name):
    settings = resolve_recipe(name).losses
    assert {gpus * settings.min_kept(12 // gpus) for gpus in (1, 2, 4)} == {2 * 131_072}


def test_ohem_keeps_pixels_in_proportion_to_the_images(authors):
    heads = three_heads(*(torch.tensor(authors[name]) for name in ("p_head", "main", "boundary")))
    labels, edges = torch.tensor(authors["labels"].view(np.int8)), torch.tensor(authors["edges"])
    settings = LossSettings(kept=90_000, kept_per_images=3 * len(labels))
    total = losses(heads, labels, edges, settings, None, True).total(settings)
    assert float(total) == pytest.approx(authors["total_kept30000"], abs=1e-5)


@pytest.mark.parametrize(("name", "level"), [(None, 114), ("cityscapes", 0)])
def test_a_crop_is_padded_as_its_recipe_says(name, level):
    example = Example(np.full((8, 8, 3), 200, np.uint8), np.zeros((8, 8), np.int16))
    crop = augment(example, (64, 64), CARD, resolve_recipe(name), np.random.default_rng(0))
    assert np.unique(crop.pixels[crop.labels < 0]).tolist() == [level]


def test_an_all_void_crop_and_no_predicted_boundary_give_zero():
    heads = three_heads(
        torch.zeros(2, 3, 2, 2), torch.zeros(2, 3, 2, 2), torch.full((2, 1, 2, 2), -9.0)
    )
    edges = torch.zeros(2, 9, 9)
    assert (
        losses(heads, torch.full((2, 9, 9), -1), edges, LossSettings(overlap=1), None, True)
        == (0,) * 5
    )
    terms = losses(heads, torch.zeros(2, 9, 9), edges, LossSettings(ohem=False), None, True)
    assert (terms.boundary_aware, float(terms.main)) == (0, pytest.approx(np.log(3)))


@given(seeds, st.integers(1, 40), st.integers(1, 40), st.sampled_from([0, 6]))
def test_edges_equal_opencvs(rng, height, width, margin):
    cv2 = pytest.importorskip("cv2")
    ids = rng.choice(np.array([0, 1, 2, 7, 255], np.uint8), (14, 14)).repeat(3, 0).repeat(3, 1)
    ids = np.where(rng.random(ids.shape) < 0.05, np.uint8(3), ids)[:height, :width].copy()
    expected = np.zeros_like(ids)
    inside = np.s_[margin : max(height - margin, 0), margin : max(width - margin, 0)]
    expected[inside] = cv2.Canny(ids, 0.1, 0.2)[inside]
    np.testing.assert_array_equal(
        edge_labels(ids, margin), cv2.dilate(expected, np.ones((4, 4))) > 0
    )


@given(seeds, st.integers(1, 90), st.integers(1, 90))
def test_a_crop_keeps_its_labels_on_its_pixels(rng, height, width):
    labels = (np.add.outer(np.arange(height) // 20, np.arange(width) // 20) % 2).astype(np.int16)
    image = np.repeat(255 * labels.astype(np.uint8)[..., None], 3, 2)
    example = Example(image, labels, labels[..., None].astype(np.float16))
    donor = Example(*(part[::-1] for part in example[:3])) if rng.random() < 0.5 else None
    recipe = Recipe(colour_jitter=0)
    pixels, ids, edges, features = augment(example, (48, 64), CARD, recipe, rng, donor, rare=[1])
    under = ids[np.ix_(*(np.linspace(0, n - 1, n // 8).round().astype(int) for n in (48, 64)))]
    assert np.array_equal(features[under >= 0, 0], under[under >= 0])
    assert pixels.shape[:2] == ids.shape == edges.shape == (48, 64)
    assert (pixels[ids < 0] == 114).all()
    assert donor or not edges[ids < 0].any()
    clear = (ids >= 0) & (edges == 0)
    assert ((pixels[..., 0] > 127) == ids)[clear].all()


@pytest.mark.parametrize(("stride", "corners", "first"), [(8, True, 0), (4, False, 2)])
def test_a_teachers_features_lie_under_the_logits(stride, corners, first):
    columns = np.tile(np.arange(64, dtype=np.float16), (32, 1))[..., None]
    example = Example(np.zeros((32, 64, 3), np.uint8), np.zeros((32, 64), np.int16), columns)
    card = replace(CARD, output_stride=stride, align_corners=corners)
    recipe = Recipe(scales=(1, 1), flip=False)
    features = augment(example, (32, 64), card, recipe, np.random.default_rng(0)).features
    assert features.shape == (32 // stride, 64 // stride, 1)
    assert features[0, :, 0].tolist() == [*range(first, 64, 9 if corners else 4)]


def test_the_papers_schedules():
    camvid, imagenet = resolve_recipe("camvid"), resolve_recipe("imagenet")
    assert learning_rate(camvid, 500, 1000) == pytest.approx(1e-3 * 0.5**0.9)
    assert last_step(camvid, 1000) == 538
    assert [learning_rate(imagenet, n, 90) for n in (29, 30, 60)] == pytest.approx(
        [0.1, 0.01, 0.001]
    )


def test_trained_weights_warm_up_slowly_in_a_short_run():
    rates = [learning_rate(Recipe(weights=weights), 0, 1) for weights in (None, "camvid")]
    assert rates[0] > 50 * rates[1]


def test_the_overlap_counts_a_small_class_like_a_large_one():
    labels = torch.zeros(2, 33, 33, dtype=torch.int16)
    labels[1, :, :] = -1
    labels[0, :3, :3] = 1
    right = 40.0 * functional.one_hot(labels.clamp(min=0).long(), 3).permute(0, 3, 1, 2)
    missing = torch.zeros_like(right).index_fill(1, torch.tensor(0), 40)
    found = [
        losses(
            three_heads(main, main, main),
            labels,
            labels,
            LossSettings(0, 0, 0, overlap=1),
            None,
            True,
        ).overlap
        for main in (right, missing)
    ]
    assert found == pytest.approx([0, 0.5], abs=0.01)


@given(seeds)
def test_distillation_is_the_residual_of_least_squares(rng):
    features = torch.tensor(rng.normal(size=(2, 5, 8, 8)), dtype=torch.float32, requires_grad=True)
    targets, known = (
        torch.tensor(rng.normal(size=(2, 8, 8, 3))),
        torch.tensor(rng.random((2, 8, 8)) < 0.8),
    )
    ours, theirs = (
        functional.pad(features.permute(0, 2, 3, 1)[known], (0, 1), value=1),
        targets[known].float(),
    )
    residual = ours @ torch.linalg.solve(ours.T @ ours, ours.T @ theirs) - theirs
    plain = residual.square().sum() / (theirs - theirs.mean(0)).square().sum()
    found = feature_distillation_loss(features, targets, known)
    torch.testing.assert_close(found, plain, atol=1e-4, rtol=0)
    slopes = [torch.autograd.grad(value, features)[0] for value in (found, plain)]
    torch.testing.assert_close(*slopes, atol=1e-4, rtol=0)
    assert feature_distillation_loss(features, targets, known & False) == 0


@pytest.mark.parametrize("shape", [(8, 6, 3, 3), (24, 6, 1, 1)])
def test_muon_on_a_conv_follows_torchs_on_its_matrix(shape):
    generator = torch.Generator().manual_seed(0)
    conv = torch.randn(shape, generator=generator).to(memory_format=torch.channels_last)
    matrix = conv.flatten(1).clone()
    ours = Muon([conv], 0.1, torch.bfloat16)
    ours.param_groups[0]["lr"] = 0.1
    theirs = torch.optim.Muon([matrix], 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        conv.grad = torch.randn(shape, generator=generator)
        matrix.grad = conv.grad.flatten(1).clone()
        ours.step(), theirs.step()
    torch.testing.assert_close(conv.flatten(1), matrix, atol=0.005, rtol=0)


def test_padding_and_batching_change_no_orthogonalised_matrix():
    generator = torch.Generator().manual_seed(0)
    shapes = (8, 54), (24, 6), (8, 54), (130, 140), (5, 1300)
    matrices = [10**n * torch.randn(shape, generator=generator) for n, shape in enumerate(shapes)]
    alone = [orthogonalise([matrix], torch.float32, padded=False)[0] for matrix in matrices]
    for padded in (False, True):
        together = orthogonalise(matrices, torch.float32, padded=padded)
        torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_both_ways_to_find_ohems_threshold_agree(on_gpu):
    values = torch.tensor([2.0, 9.0, 2.0, 5.0])
    assert [nth_largest(values, rank, on_gpu=on_gpu) for rank in (1, 2, 3, 4)] == [9, 5, 2, 2]
