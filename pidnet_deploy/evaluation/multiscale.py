"""The slower, more accurate way to predict that some papers score with."""

from collections.abc import Sequence

import numpy as np

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import check_size
from pidnet_deploy.imaging import reference
from pidnet_deploy.imaging.images import Mask, Pixels
from pidnet_deploy.runtime.segmenter import Segmenter


def multiscale_mask(
    segmenter: Segmenter, image: Pixels, scales: Sequence[float], flip: bool
) -> Mask:
    """Average the probabilities over sizes of the image, and over its mirror image."""
    if segmenter.size and list(scales) != [1]:
        raise PidnetError("--scales needs a checkpoint, or a file exported with --size dynamic")
    size = image.shape[0], image.shape[1]
    total = np.zeros((len(segmenter.classes), *size), np.float32)
    for scale in scales:
        scaled = max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
        check_size(*scaled, f"the image at scale {scale}")
        resized = reference.resize(image, scaled)
        for step in (1, -1) if flip else (1,):
            logits = segmenter.logits(resized[:, ::step])[..., ::step]
            scores = reference.bilinear(logits, size, align_corners=segmenter.card.align_corners)
            np.exp(scores - scores.max(0), out=scores)
            total += scores / scores.sum(0)
    return total.argmax(0).astype(np.uint8)
