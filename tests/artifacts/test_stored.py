"""Files written by released versions. Every later release must open them: never regenerate one.

Their weights are constants, so that they pack small, and make the second class win everywhere.
"""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest

from pidnet_deploy import Segmenter
from pidnet_deploy.artifacts.card import parse_card
from pidnet_deploy.evaluation.saved_baseline import SavedBaseline

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("file", sorted(STORED.glob("*.xz")), ids=lambda file: file.stem)
def test_stored_models_run(file):
    with lzma.open(file) as packed, open(file.stem, "wb") as whole:
        shutil.copyfileobj(packed, whole)
    with Segmenter(file.stem, device="cpu") as segmenter:
        assert (segmenter.classes, segmenter.card.palette[1]) == (("floor", "pallet"), (4, 5, 6))
        assert (segmenter.predict(np.zeros((20, 30, 3), np.uint8)).mask == 1).all()


def test_a_stored_card_of_version_2_is_read_as_it_was_written():
    text = (STORED / "v2.plan.json").read_text()
    card = parse_card(text, "v2.plan")
    assert (card.title, card.config["stem"], card.output_stride) == ("PIDNet-custom", [24, 24], 8)
    assert json.loads(card.to_json()).items() >= json.loads(text).items()


def test_a_stored_plan_card_and_baseline_open():
    card = parse_card((STORED / "v1.plan.json").read_text(), "v1.plan")
    assert (card.precision, card.size, card.plan.maximum) == ("fp16", (64, 64), (1, 64, 64))
    baseline = SavedBaseline(STORED / "v1.baseline.zip", card, card.size)
    key = baseline._archive.namelist()[0].removesuffix(".png")
    assert (baseline.mask(key, "a scene", (64, 64)) == 1).all()
    assert baseline.figures.backend == "torch"
    baseline.close()
