"""`camvid-fast` beside its peers: `python -m benchmarks.compressed DATA [YOLO]`.

DATA is laid out as for benchmarks.cpu, and YOLO is the folder that benchmarks.yolo_train wrote.
Without one, the peer is timed with untrained weights, and gets no score.
The results go to benchmarks/results/compressed.json, and from there to docs/benchmarks.md.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch.nn import functional

from benchmarks import peers, publish
from benchmarks.cpu import CAMVID_SIZE, calibration_folder, quantise_with_nncf, resized
from benchmarks.idle import measure
from benchmarks.yolo_train import ARCHITECTURE, ultralytics
from pidnet_deploy import export_onnx, load_model
from pidnet_deploy.artifacts.card import PACKAGED, PACKAGED_FAST, Size, format_size
from pidnet_deploy.artifacts.classes import CAMVID
from pidnet_deploy.core.errors import require
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.data.reader import open_dataset
from pidnet_deploy.evaluation.confusion import Confusion
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.machine import this_machine

YOLO = "YOLO26n-sem"
SIZES = (1024, 2048), CAMVID_SIZE
_YOLO_MULTIPLE, _YOLO_GREY = 32, 114  # its predictor pads a frame evenly, to this multiple


class Entry(NamedTuple):
    model: str
    runtime: str
    precision: str
    mask: peers.Segment
    network: Callable[[np.ndarray], object]  # from the same image to the small logits


class YoloPipeline(torch.nn.Module):
    """From uint8 NHWC images to masks and logits, as its own predictor and exporter do it."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        weights = folder / "yolo.pt" if folder else ARCHITECTURE
        model = ultralytics().YOLO(weights).model
        if not folder:  # with as many classes as ours
            model = type(model)(ARCHITECTURE, nc=len(CAMVID), verbose=False)
        self.model = model.float().eval().fuse(verbose=False)

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        height, width = image.shape[1:3]
        rows, columns = -height % _YOLO_MULTIPLE, -width % _YOLO_MULTIPLE
        top, left, x = rows // 2, columns // 2, image.permute(0, 3, 1, 2).float()
        if rows or columns:
            x = functional.pad(x, (left, columns - left, top, rows - top), value=_YOLO_GREY)
        logits = self.model(x / 255)
        mask = functional.interpolate(logits, scale_factor=8, mode="bilinear").argmax(1)
        return mask.to(torch.uint8)[:, top : top + height, left : left + width], logits


def on_openvino(
    name: str, pipeline: torch.nn.Module, size: Size, calib: Path, work: Path
) -> list[Entry]:
    """Return a pipeline on OpenVINO's defaults, and quantised by NNCF."""
    openvino, file = require("openvino", "dev"), work / f"{name}.onnx"
    image = torch.zeros(1, *size, 3, dtype=torch.uint8)
    torch.onnx.export(pipeline.eval(), (image,), file, external_data=False, verbose=False)
    graph = openvino.Core().read_model(file)
    entries = []
    for runtime, model in (
        ("OpenVINO", graph),
        ("OpenVINO with NNCF", quantise_with_nncf(graph.clone(), calib, size)),
    ):
        calls = []
        for index, result in enumerate(model.get_results()):  # the mask, and the logits
            part = work / f"{name} {runtime} {index}.xml"
            single = openvino.Model([result], model.get_parameters())
            openvino.save_model(single, part, compress_to_fp16=False)
            calls.append(peers.OpenVino(str(part)))
        default = {"f32": "fp32", "f16": "fp16"}.get(calls[0].precision, calls[0].precision)
        entries.append(Entry(name, runtime, default if model is graph else "int8", *calls))
    return entries


def ours(weights: str, size: Size, calib: Path, work: Path) -> list[Entry]:
    entries = []
    for precision, images in (("fp32", None), ("int8", calib)):
        file = work / f"{weights} {precision}.onnx"
        export_onnx(weights, file, size=size, precision=precision, calib=images)
        segment = peers.Ours(model=file, device="cpu")
        entries.append(Entry(weights, "ours", precision, segment, segment.segmenter.logits))
    return entries


def run_size(size: Size, data: Path, yolo: Path | None, work: Path) -> list[dict[str, Any]]:
    calib = calibration_folder(data, work)
    fast = peers.whole_pipeline(load_model(PACKAGED_FAST), with_logits=True)
    entries = [
        *on_openvino(YOLO, YoloPipeline(yolo), size, calib, work),
        *ours(PACKAGED, size, calib, work),
        *on_openvino(PACKAGED_FAST, fast, size, calib, work),
        *ours(PACKAGED_FAST, size, calib, work),
    ]
    frame = resized(data / "frames" / "street_1024x2048.jpg", size).copy()
    scores: dict[int, Confusion] = {}
    if size == CAMVID_SIZE:
        card = load_model(PACKAGED).card
        examples = [*EvalSet(open_dataset(data / "camvid"), card, size)]
        frame = examples[0].image.copy()
        for index, entry in enumerate(entries):
            if entry.model == YOLO and not yolo:
                continue
            scores[index] = confusion = Confusion(len(card.classes))
            for example in examples:
                confusion.add(example.labels, entry.mask(example.image.copy()))
    calls = {
        f"{index} {part}": partial(getattr(entry, part), frame)
        for index, entry in enumerate(entries)
        for part in ("mask", "network")
    }
    latencies, rows = measure(calls, 1.5, 20), []
    for index, entry in enumerate(entries):
        row = {"model": entry.model, "runtime": entry.runtime, "precision": entry.precision}
        row |= {f"{part}_ms": latencies[f"{index} {part}"] for part in ("mask", "network")}
        if index in scores:
            iou = dict(zip(card.classes, scores[index].iou().tolist(), strict=True))
            row |= {"miou": scores[index].miou(), "iou": iou}
        print(format_size(size), *entry[:3], f"{row['mask_ms'].p50:.2f} ms", file=sys.stderr)
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("yolo", type=Path, nargs="?")
    arguments, sizes = parser.parse_args(), {}
    training = {"version": ultralytics().__version__}
    if arguments.yolo:
        training = json.loads((arguments.yolo / "yolo.json").read_text())
    for size in SIZES:
        with tempfile.TemporaryDirectory() as work:
            sizes[format_size(size)] = run_size(size, arguments.data, arguments.yolo, Path(work))
    results = {"machine": this_machine(), "yolo_training": training, "sizes": sizes}
    write_bytes(publish.COMPRESSED, msgspec.json.format(msgspec.json.encode(results), indent=1))
    publish.main()


if __name__ == "__main__":
    main()
