"""Trains the peer YOLO26n-sem on CamVid: `python -m benchmarks.yolo_train DATA -o FOLDER`.

It starts from scratch, with Ultralytics' own trainer, loss and augmentation. FOLDER gets yolo.pt,
and yolo.json with how long it trained. Ultralytics is AGPL, so it is no dependency of this project:
install it beside the project with `pip install ultralytics`.
"""

import argparse
import json
import os
import shutil
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from pidnet_deploy import load_model
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.training.distributed import has_bf16
from pidnet_deploy.training.muon import orthogonalise

ARCHITECTURE = "yolo26n-sem.yaml"
CAMVID_VOID = 11
SETTINGS = {
    "imgsz": 480,  # CamVid's own width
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
    parser.add_argument("--minutes", type=float, default=120)
    parser.add_argument("--device", default="cpu", help="cpu, or a GPU's number")
    parser.add_argument("--batch", type=int, default=8)
    arguments = parser.parse_args()
    folder, device, batch = arguments.output.resolve(), arguments.device, arguments.batch
    model = ultralytics().YOLO(ARCHITECTURE)
    # The trainer does this only on a GPU. On a CPU too it gives the same result in less time.
    model.add_callback("on_train_start", lambda t: t.model.to(memory_format=torch.channels_last))
    if device == "cpu" and not has_bf16(device):
        # Its optimiser's BF16 products would be emulated, and take more than half of each step.
        muon = import_module("ultralytics.optim.muon")
        muon.zeropower_via_newtonschulz5 = lambda stack: torch.stack(
            orthogonalise(list(stack), torch.float32, padded=False)
        )
    model.train(
        data=write_dataset(arguments.data / "camvid", folder / "data"),
        time=arguments.minutes / 60,
        device=device,
        batch=batch,
        nbs=batch,  # an update for each batch; the default, one for 64 images, suits large sets
        project=folder,
        **SETTINGS,
    )
    write_bytes(folder / "yolo.pt", model.trainer.last.read_bytes())
    machine = this_machine("cpu" if device == "cpu" else "cuda")
    record = {
        "version": ultralytics().__version__,
        "minutes": arguments.minutes,
        "hardware": machine.gpu or machine.hardware(),
        "batch": batch,
        "epochs": model.trainer.epoch + 1,
    }
    write_bytes(folder / "yolo.json", json.dumps(record).encode())


if __name__ == "__main__":
    main()
