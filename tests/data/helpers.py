import json
from pathlib import Path

import numpy as np
from PIL import Image

from pidnet_deploy.data.labels import LabelReader
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.data.reader import open_dataset
from tests.support import save


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))


def photo(path, size=(8, 8), seed=0, orientation=None):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
    if orientation is None:
        return save(pixels, path)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(pixels).save(path, exif=exif)
    return Path(path)


def read(root="d", split=None, model=None, **options):
    """Return the class names, and each image's labels."""
    dataset = open_dataset(root, split, options=DataOptions(**options))
    reader = LabelReader(dataset, model)
    return reader.names, [reader.read(sample) for sample in dataset.samples]


def box(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def coco(path, objects, categories=("a", "b"), files=("0.png",), size=(8, 8)):
    """`objects` holds each one's image, its category's index and its segmentation."""
    images = [
        {"id": n, "file_name": name, "height": size[0], "width": size[1]}
        for n, name in enumerate(files)
    ]
    annotations = [{"image_id": i, "category_id": c + 1, "segmentation": s} for i, c, s in objects]
    listed = [{"id": n + 1, "name": name} for n, name in enumerate(categories)]
    write(path, {"images": images, "categories": listed, "annotations": annotations})
