import json

import pytest

from pidnet_deploy import PidnetError
from pidnet_deploy.artifacts.card import parse_card
from pidnet_deploy.models.registry import find_variant, variant_of
from tests.support import ROOT

V1, V2 = (json.loads((ROOT / "tests" / "stored" / f"v{n}.plan.json").read_text()) for n in (1, 2))
ABLATION = {"lateral": "none", "fusion": "bag", "pyramid": "dappm", "widest_pool": False}


def parse(fields):
    return parse_card(json.dumps(fields), "a file")


@pytest.mark.parametrize("network", [{}, {"widest_pool": False}, ABLATION])
@pytest.mark.parametrize("name", ["s", "m", "l", "s-simple"])
def test_version_1_becomes_the_card_that_is_written_today(name, network):
    card, preset = parse(V1 | {"variant": name, "network": network}), find_variant(name)
    expected = preset._replace(config=preset.config.ablated(network))
    today = expected.card(dict(zip(card.classes, card.palette, strict=True)), card.weights)
    for field in "format_version architecture title config output_stride align_corners".split():
        assert getattr(card, field) == getattr(today, field)
    assert card.network == network
    assert (variant_of(card, "a file"), card.file_stem) == (expected, f"pidnet_{name}")
    assert parse_card(card.to_json(), "a file") == card.without_folders()


@pytest.mark.parametrize(
    "field", ["architecture", "variant", "title", "config", "output_stride", "align_corners"]
)
def test_version_2_states_its_network(field):
    with pytest.raises(PidnetError, match=f"damaged.*{field}"):
        parse({key: value for key, value in V2.items() if key != field})


@pytest.mark.parametrize(
    ("card", "field", "value"),
    [
        (V2, "output_stride", 0),
        (V2, "output_stride", 10**6),
        (V2, "align_corners", 1),
        (V2, "architecture", ""),
        (V2, "title", "../elsewhere"),
        (V2, "config", {}),
        (V1, "variant", "xl"),
        (V1, "network", {"fusion": "other"}),
    ],
)
def test_an_absurd_field_is_damage(card, field, value):
    with pytest.raises(PidnetError, match=f"damaged.*{field}"):
        parse(card | {field: value})


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(PidnetError, match=r"version 3.*upgrade"):
        parse(V2 | {"format_version": 3})
