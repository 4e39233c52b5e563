"""bare_tensorrt.py MODEL.plan IMAGE MASK.png: a fixed-size plan, with no code of ours.

Build the plan with `pidnet-build-engine --output mask`.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from PIL import Image

trt = import_module("tensorrt" if find_spec("tensorrt") else "tensorrt_rtx")


def checked(answer: tuple[Any, ...]) -> Any:
    if answer[0] != driver.CUresult.CUDA_SUCCESS:
        sys.exit(f"CUDA failed with {answer[0].name}")
    return answer[-1]


model, source, target = sys.argv[1:]
checked(driver.cuInit(0))  # first, because TensorRT can crash where there is no GPU
checked(driver.cuCtxPushCurrent(checked(driver.cuDevicePrimaryCtxRetain(0))))
runtime = trt.Runtime(logger := trt.Logger())
engine = runtime.deserialize_cuda_engine(Path(model).read_bytes()) or sys.exit("rebuild the plan")
if "mask" not in map(engine.get_tensor_name, range(engine.num_io_tensors)):
    sys.exit(f"{model} has no mask; build it with pidnet-build-engine --output mask")
context, stream = engine.create_execution_context(), checked(driver.cuStreamCreate(0))

kinds = {"image": np.uint8, "mask": np.uint8, "logits": np.float32}
host = {name: np.empty(tuple(engine.get_tensor_shape(name)), kind) for name, kind in kinds.items()}
device = {name: checked(driver.cuMemAlloc(array.nbytes)) for name, array in host.items()}
for name, address in device.items():
    context.set_tensor_address(name, int(address))

image, pixels, masks = Image.open(source).convert("RGB"), host["image"], host["mask"]
pixels[:] = image.resize(pixels.shape[2:0:-1], Image.Resampling.BILINEAR)
checked(driver.cuMemcpyHtoDAsync(device["image"], pixels.ctypes.data, pixels.nbytes, stream))
if not context.execute_async_v3(int(stream)):
    sys.exit("TensorRT failed")
checked(driver.cuMemcpyDtoHAsync(masks.ctypes.data, device["mask"], masks.nbytes, stream))
checked(driver.cuStreamSynchronize(stream))
Image.fromarray(masks[0]).resize(image.size, Image.Resampling.NEAREST).save(target)
