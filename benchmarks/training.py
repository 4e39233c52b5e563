"""A training step beside the authors' way: `python -m benchmarks.training DATA`.

DATA holds camvid/. Both sides load their own batches, in the training process.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import msgspec
import numpy as np
import torch
from torch.nn import functional

from benchmarks import peers, publish
from benchmarks.idle import measure
from benchmarks.interfaces import command
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.data.reader import open_dataset
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.models.registry import find_variant
from pidnet_deploy.training.batches import Batches
from pidnet_deploy.training.distributed import Distributed
from pidnet_deploy.training.recipe import resolve_recipe
from pidnet_deploy.training.tasks import Segmentation
from pidnet_deploy.training.trainer import Trainer

RECIPE = resolve_recipe("camvid-segnet")
VOID = 11


def ours(camvid: Path, mixed: bool) -> tuple[str, Callable[[], object]]:
    recipe, dist = msgspec.structs.replace(RECIPE, mixed_precision=mixed), Distributed("cpu")
    task = Segmentation(recipe, find_variant("s"), camvid, DataOptions(), "cpu", False)
    trainer, steps = Trainer(task.build(), task, recipe, dist), 10**5
    batches = enumerate(Batches(task, recipe, dist).between(0, steps))

    def step() -> None:
        number, batch = next(batches)
        trainer.step(batch, number, steps)

    return f"ours, {trainer.precision.upper()}", step


def authors_way(camvid: Path) -> Callable[[], object]:
    """FP32 and NCHW, with three full-size float heads and a full sort in OHEM."""
    model, rng = find_variant("s").build(VOID).train(), np.random.default_rng(0)
    optimiser = torch.optim.SGD(model.parameters(), 1e-3, 0.9, weight_decay=5e-4)
    samples, crop = itertools.cycle(open_dataset(camvid, "train").samples), RECIPE.crop

    def item() -> list[np.ndarray]:
        sample, scale = next(samples), rng.uniform(0.5, 2)
        image, ids = cv2.imread(str(sample.image)), cv2.imread(str(sample.annotation.path), 0)
        edges = cv2.dilate(cv2.Canny(ids, 0.1, 0.2), np.ones((4, 4), np.uint8))
        parts, corner = [], rng.random(2)
        for array, fill, how in ((image, 0, 1), (ids, VOID, 0), (edges, 0, 0)):
            array = cv2.resize(array, None, fx=scale, fy=scale, interpolation=how)
            short = np.maximum(np.subtract(crop, array.shape[:2]), 0)
            array = cv2.copyMakeBorder(
                array, 0, short[0], 0, short[1], cv2.BORDER_CONSTANT, value=fill
            )
            top, left = (corner * np.subtract(array.shape[:2], crop)).astype(int)
            parts.append(array[top : top + crop[0], left : left + crop[1]])
        x = (parts[0][..., ::-1].astype(np.float32) / 255 - peers.MEAN) / peers.STD
        return [x.transpose(2, 0, 1).copy(), parts[1].astype(np.int64), np.float32(parts[2] > 0)]

    def ohem(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        each = functional.cross_entropy(scores, labels, ignore_index=VOID, reduction="none")
        known = labels != VOID
        chance = scores.softmax(1).gather(1, (labels * known)[:, None])[:, 0]
        ordered, order = chance[known].sort()
        if not len(ordered):
            return scores.new_zeros(())
        limit = max(0.9, ordered[min(RECIPE.losses.kept, len(ordered) - 1)])
        return each[known][order][ordered < limit].mean()

    def step() -> None:
        items = [item() for _ in range(RECIPE.batch_size)]
        x, labels, edges = (torch.from_numpy(np.stack(part)) for part in zip(*items, strict=True))
        detail, main, boundary = (peers.upsample(head, crop) for head in model.forward_heads(x))
        balance = torch.where(edges > 0, 1 - edges.mean(), edges.mean())
        loss = (
            0.4
            * functional.cross_entropy(detail, labels, ignore_index=VOID, reduction="none").mean()
        )
        loss += 20 * functional.binary_cross_entropy_with_logits(boundary[:, 0], edges, balance)
        loss += ohem(main, labels) + ohem(main, labels.where(boundary[:, 0].sigmoid() > 0.8, VOID))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return step


def one_epoch(camvid: Path, copies: int) -> dict[str, float]:
    """Run the command, with its checks, on the training images repeated."""
    with tempfile.TemporaryDirectory() as work:
        for name in ("train", "trainannot", "val", "valannot"):
            Path(work, name).mkdir()
            for file, copy in itertools.product(
                (camvid / name).iterdir(), range(copies if "train" in name else 1)
            ):
                Path(work, name, f"{file.stem}_{copy}{file.suffix}").symlink_to(file.resolve())
        run = command(
            "train", "--data", work, "--epochs", 1, "--device", "cpu", "-o", f"{work}/run"
        )
        images = len([*Path(work, "train").iterdir()])
        return {"images": images, "seconds": run.seconds, "mib": run.mib}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    camvid = parser.parse_args().data / "camvid"
    steps = {
        "The authors' way, FP32": authors_way(camvid),
        **dict(ours(camvid, m) for m in (False, True)),
    }
    results = {"step_ms": measure(steps, 0), "machine": this_machine()}
    print(json.dumps(msgspec.to_builtins(results)), flush=True)
    results["epochs"] = [one_epoch(camvid, copies) for copies in (1, 10)]
    write_bytes(publish.TRAINING, msgspec.json.format(msgspec.json.encode(results), indent=1))
    publish.main()


if __name__ == "__main__":
    main()
