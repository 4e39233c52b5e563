"""Trains the peer YOLO26n-sem on CamVid: `python -m benchmarks.yolo_train DATA -o FOLDER`.

It starts from scratch, with Ultralytics' own trainer, loss and augmentation. FOLDER gets yolo.pt,
and yolo.json with how long it trained. Ultralytics is AGPL, so it is no dependency of this project:
install it beside the project with `pip install ultralytics`.
"""

import argparse
import json
import os
import shutil
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from pidnet_deploy import load_model
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.core.workers import usable_cores

CAMVID_VOID = 11
SETTINGS = {
    "imgsz": 480,  # CamVid's own width
    "batch": 8,
    "nbs": 8,  # an update for each batch; the default, one for 64 images, is meant for large sets
    "optimizer": "MuSGD",  # YOLO26's own
    "val": False,  # all the time goes to training
    "cache": "ram",
    "plots": False,
    "pretrained": False,
}


def ultralytics() -> Any:
    """Import the peer, with its usage reports and downloads turned off."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    return import_module("ultralytics")


def write_dataset(camvid: Path, folder: Path) -> Path:
    """Copy train and val to Ultralytics' layout, and return the file that describes it."""
    for split in ("train", "val"):
        shutil.copytree(camvid / split, folder / "images" / split, copy_function=shutil.copyfile)
        (folder / "masks" / split).mkdir(parents=True)
        for file in (camvid / f"{split}annot").iterdir():
            ids = np.array(Image.open(file))
            ids[ids == CAMVID_VOID] = 255
            Image.fromarray(ids).save(folder / "masks" / split / file.name)
    description = {
        "path": str(folder.resolve()),
        "train": "images/train",
        "val": "images/val",
        "masks_dir": "masks",
        "names": list(load_model("camvid").card.classes),
    }
    write_bytes(folder / "data.yaml", json.dumps(description).encode())
    return folder / "data.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds camvid/")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--hours", type=float, default=2)
    parser.add_argument("--cores", type=int, default=usable_cores())
    arguments = parser.parse_args()
    folder, cores = arguments.output.resolve(), arguments.cores

    def count_processor_time(trainer: Any) -> None:
        """Make the trainer's clock count only the time that it ran, on a shared machine too."""
        torch.set_num_threads(cores)
        trainer.train_time_start = time.time() - time.process_time() / cores

    model = ultralytics().YOLO("yolo26n-sem.yaml")
    for event in ("on_train_batch_start", "on_train_epoch_end"):
        model.add_callback(event, count_processor_time)
    # The trainer does this only on a GPU. On a CPU too it gives the same result in less time.
    model.add_callback("on_train_start", lambda t: t.model.to(memory_format=torch.channels_last))
    data = write_dataset(arguments.data / "camvid", folder / "data")
    model.train(data=data, time=arguments.hours, device="cpu", project=folder, **SETTINGS)
    write_bytes(folder / "yolo.pt", model.trainer.last.read_bytes())
    record = {
        "version": ultralytics().__version__,
        "minutes": time.process_time() / cores / 60,
        "cores": cores,
        "epochs": model.trainer.epoch + 1,
    }
    write_bytes(folder / "yolo.json", json.dumps(record).encode())


if __name__ == "__main__":
    main()
