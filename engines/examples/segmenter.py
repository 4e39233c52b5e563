"""segmenter.py MODEL IMAGE MASK.png: our own runtime, for a plan, an ONNX file or a checkpoint."""

import sys

from PIL import Image

from pidnet_deploy import Segmenter

model, source, target = sys.argv[1:]
with Segmenter(model) as segmenter:
    Image.fromarray(segmenter.predict(source).mask).save(target)
