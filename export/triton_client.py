"""triton_client.py HOST:PORT IMAGE MASK.png [MODEL]: segment an image on a Triton server.

Needs `pip install "tritonclient[grpc]" pillow`.
"""

import json
import sys

import numpy as np
from PIL import Image, ImageOps
from tritonclient import grpc

address, source, target = sys.argv[1:4]
model = sys.argv[4] if sys.argv[4:] else "pidnet_s"
client = grpc.InferenceServerClient(address)
config = client.get_model_config(model).config
if "mask" not in [output.name for output in config.output]:
    sys.exit(f"{model} serves no mask; export it with pidnet-export --triton DIR --output mask")

image = ImageOps.exif_transpose(Image.open(source)).convert("RGB")
height, width, _ = config.input[0].dims  # -1 where the size is dynamic
sent = image if height < 0 else image.resize((width, height), Image.Resampling.BILINEAR)
pixels = grpc.InferInput("image", [1, sent.height, sent.width, 3], "UINT8")
pixels.set_data_from_numpy(np.asarray(sent)[None])
answer = client.infer(model, [pixels], outputs=[grpc.InferRequestedOutput("mask")])

mask = Image.fromarray(answer.as_numpy("mask")[0]).resize(image.size, Image.Resampling.NEAREST)
mask.putpalette(np.ravel(json.loads(config.parameters["palette"].string_value)).tolist())
mask.save(target)
classes = json.loads(config.parameters["classes"].string_value)
print(", ".join(classes[index] for index in np.unique(mask)))
