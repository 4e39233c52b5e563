"""with_pycuda.py MODEL IMAGE MASK.png: a PyCUDA program whose image and mask stay on the GPU."""

import sys

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401  (the context that TensorRT uses too)
from PIL import Image
from pycuda import gpuarray

from pidnet_deploy import Segmenter

model, source, target = sys.argv[1:]
frame = gpuarray.to_gpu(np.array(Image.open(source).convert("RGB")))

with Segmenter(model, device="cuda") as segmenter:
    result = segmenter.predict(frame)  # keep this for as long as you use its memory
    interface = result.mask.__cuda_array_interface__
    mask = gpuarray.GPUArray(interface["shape"], np.uint8, gpudata=interface["data"][0])
    Image.fromarray(mask.get()).save(target)
