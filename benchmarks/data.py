"""Reading large data sets: `python -m benchmarks.data DATA`, where DATA holds camvid/.

The polygons are the outlines of CamVid's labelled regions, and the photos are links to its frames.
"""

import argparse
import json
import tempfile
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from benchmarks import publish
from benchmarks.idle import measure
from benchmarks.interfaces import command, python
from pidnet_deploy.artifacts.classes import CAMVID
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.models.registry import find_variant
from pidnet_deploy.training.batches import Batches
from pidnet_deploy.training.distributed import Distributed
from pidnet_deploy.training.recipe import Recipe
from pidnet_deploy.training.tasks import Segmentation

IMAGES = 50_000
_LEAST_AREA = 150  # pixels
_OPEN = "import sys; from pidnet_deploy.data.reader import open_dataset; open_dataset(sys.argv[1])"
_PEER = "import sys; from pycocotools.coco import COCO; COCO(sys.argv[1])"


def outlines(mask: Path) -> list[tuple[int, list[float]]]:
    """Return each region's class and polygon."""
    ids, found = cv2.imread(str(mask), cv2.IMREAD_GRAYSCALE), []
    for index in range(len(CAMVID)):
        contours, _ = cv2.findContours(
            np.uint8(ids == index), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
        )
        for contour in (each for each in contours if cv2.contourArea(each) >= _LEAST_AREA):
            found.append((index, (cv2.approxPolyDP(contour, 1.6, True).ravel() + 0.25).tolist()))
    return found


def write_coco(camvid: Path, folder: Path, images: int) -> Path:
    photos = sorted((camvid / "train").resolve().iterdir())
    shapes = [outlines(camvid / "trainannot" / f"{photo.stem}.png") for photo in photos]
    (folder / "images").mkdir(parents=True)
    content: dict[str, list[Any]] = {"images": [], "annotations": []}
    content["categories"] = [{"id": n, "name": name} for n, name in enumerate(CAMVID)]
    for n in range(images):
        (folder / "images" / f"{n}.jpg").symlink_to(photos[n % len(photos)])
        content["images"].append({"id": n, "file_name": f"{n}.jpg", "height": 360, "width": 480})
        for category, polygon in shapes[n % len(photos)]:
            content["annotations"].append(
                {"id": len(content["annotations"]), "image_id": n, "category_id": category}
                | {"segmentation": [polygon], "iscrowd": 0}
            )
    write_bytes(file := folder / "annotations.json", msgspec.json.encode(content))
    return file


def batch_maker(data: Path) -> Any:
    """Return what a loader does for one training step."""
    recipe, steps = Recipe(), count()
    task = Segmentation(recipe, find_variant("s"), data, DataOptions(), "cpu", False)
    return partial(lambda batches: batches[next(steps)], Batches(task, recipe, Distributed("cpu")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    camvid = parser.parse_args().data / "camvid"
    with tempfile.TemporaryDirectory() as work:
        small, plain, large = (Path(work, name) for name in ("small", "plain", "large"))
        write_coco(camvid, small, 367)
        command("data", small, "-o", plain)
        steps = measure({"polygons": batch_maker(small), "masks": batch_maker(plain)}, 5)
        file = write_coco(camvid, large, IMAGES)
        runs = {
            "Opening it, as every command does": python(_OPEN, large),
            "The same with pycocotools' `COCO`": python(_PEER, file),
            "`pidnet-data`, which also decodes every photo and polygon": command("data", large),
        }
        head = [
            f"{IMAGES:,} images and a COCO file of {file.stat().st_size / 1e6:.0f} MB",
            "Seconds",
            "Peak MiB",
        ]
    tables = {
        "large-data": [head, *([k, f"{v.seconds:.1f}", f"{v.mib:.0f}"] for k, v in runs.items())],
        "loading": [
            ["Making a batch of 8 on one core, from", "Median, ms"],
            *([name, f"{latency.p50:.1f}"] for name, latency in steps.items()),
        ],
    }
    write_bytes(publish.DATA, json.dumps(tables, indent=1).encode())
    publish.main()


if __name__ == "__main__":
    main()
