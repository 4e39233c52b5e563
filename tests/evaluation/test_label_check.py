import pytest

from pidnet_deploy import PidnetError
from pidnet_deploy.evaluation.confusion import Confusion
from pidnet_deploy.evaluation.label_check import check_labels


@pytest.mark.parametrize(
    ("counts", "fits"),
    [
        ([[9900, 50], [35, 15]], True),  # a small object, found poorly
        ([[1000, 1], [0, 0]], True),  # no object in these images
        ([[900, 100], [0, 0]], False),  # masks that were exported empty
        ([[9950, 0], [50, 0]], False),  # an mIoU of 50 for finding nothing
        ([[10, 9000], [990, 0]], False),  # the two classes exchanged
    ],
)
def test_chance_follows_the_share_of_each_class(counts, fits):
    scores = Confusion(2)
    scores.counts += counts
    try:
        check_labels(scores, ["background", "crack"], "PyTorch")
    except PidnetError:
        assert not fits
    else:
        assert fits
