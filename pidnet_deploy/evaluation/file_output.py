"""An ONNX file's own mask. `Segmenter` stops at the logits, but other programs read it."""

from importlib.util import find_spec

import numpy as np
from PIL import Image

from pidnet_deploy.core.errors import CheckError
from pidnet_deploy.core.files import read_bytes
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.runtime.segmenter import Segmenter

_DYNAMIC_SIZE = (360, 480)


def check_file_output(engine: Segmenter, image: Pixels) -> list[str]:
    """Run the whole graph once on a stock runtime. Raise if it is wrong, or else return notes."""
    card = engine.card
    if engine.kind != "ONNX file" or card.output == "logits":
        return []
    if not any(map(find_spec, ("onnxruntime", "openvino"))):
        return [f"the file's own {card.output} output was not checked, which needs the cpu extra"]
    from pidnet_deploy.artifacts.onnx_file import LOGITS
    from pidnet_deploy.evaluation.output_check import follows_from_logits
    from pidnet_deploy.evaluation.session import open_session

    height, width = card.size or _DYNAMIC_SIZE
    pixels = np.asarray(Image.fromarray(image).resize((width, height)))
    outputs = open_session(read_bytes(engine.path))(np.stack([pixels] * (card.batch or 1)))
    if outputs[LOGITS].shape[1] == 1:
        return [
            f"the file's own {card.output} output has no background, and is right only through"
            " Segmenter; export it again for other programs"
        ]
    if not follows_from_logits(outputs[card.output][0], outputs[LOGITS][0], card.align_corners):
        raise CheckError(
            f"the {card.output} output of {engine.path} does not follow from its logits;"
            " export it again"
        )
    return []
