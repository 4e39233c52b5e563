"""bare_onnxruntime.py MODEL.onnx IMAGE MASK.png: a fixed-size file, with no code of ours."""

import sys

import numpy as np
import onnxruntime
from PIL import Image

model, source, target = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
_, height, width, _ = session.get_inputs()[0].shape
image = Image.open(source).convert("RGB")
pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
[masks] = session.run(["mask"], {"image": pixels[None]})
Image.fromarray(masks[0]).resize(image.size, Image.Resampling.NEAREST).save(target)
