import numpy as np

from pidnet_deploy.evaluation.onnx_check import matches_logits
from pidnet_deploy.imaging.reference import bilinear


def smooth(rng, size=(32, 32)):
    return bilinear(rng.normal(0, 5, (4, 6, 6)).astype(np.float32), size, align_corners=True)


def test_probabilities_are_checked_by_value():
    logits = smooth(np.random.default_rng(0), (4, 4))
    scores = np.exp(bilinear(logits, (32, 32), align_corners=True))
    assert matches_logits(scores / scores.sum(0), logits, True)
    assert not matches_logits(scores / scores.sum(0) / 2, logits, True)
