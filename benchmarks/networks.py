"""The other networks beside tuned OpenVINO: `python -m benchmarks.networks DATA`.

DATA is laid out as for benchmarks.cpu. Weights are random, so only the times count, and both INT8
files have every conv quantised. The results go to benchmarks/results/networks.json.
"""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import onnx
import torch
from msgspec.structs import replace

from benchmarks import foreign_networks, peers, publish
from benchmarks.cpu import calibration_folder, quantise_with_nncf, resized
from benchmarks.idle import measure
from pidnet_deploy import export_onnx, load_model
from pidnet_deploy.artifacts.card import MEAN, STD, Size, format_size
from pidnet_deploy.artifacts.onnx_file import cut_at_logits, declare
from pidnet_deploy.core.errors import require
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.export.quantiser import Quantiser

_PRESETS = ["ddrnet-23-slim", "ddrnet-23", "bisenet-r18"]
_FOREIGN = {
    "LR-ASPP, MobileNetV3": "lraspp_mobilenet_v3_large",
    "DeepLabv3, MobileNetV3": "deeplabv3_mobilenet_v3_large",
    "DeepLabv3, ResNet-50": "deeplabv3_resnet50",
    "U-Net, 16 to 128 wide": "unet",
}
ROWS: list[tuple[str, Size]] = [
    *((f"{name}{ending}", (512, 1024)) for name in _PRESETS for ending in ("", "-adb-bag")),
    *((name, (360, 480)) for name in _FOREIGN),
    ("LR-ASPP, MobileNetV3", (1024, 2048)),
]
_HEADER = ["Network", "Size", "FP32, ms", "OpenVINO's", "INT8, ms", "With NNCF"]


class MainOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = self.model(x)
        return scores["out"] if isinstance(scores, dict) else scores


def run_row(name: str, size: Size, data: Path, work: Path) -> list[str]:
    files = {key: work / f"{key}.onnx" for key in ("plain", "whole", "fp32", "int8")}
    if name in _FOREIGN:
        model = MainOutput(foreign_networks.network(_FOREIGN[name])).eval()
        plain = foreign_networks.export(model, files["plain"], size, dynamo=False)
        card = export_onnx(plain, files["fp32"], mean=MEAN, std=STD).card
    else:
        model = load_model("random", name)
        card = export_onnx("random", files["fp32"], variant=name, size=size).card

    calib = calibration_folder(data, work, 2)
    cut_at_logits(graph := onnx.load(files["fp32"]))
    quantiser = Quantiser(graph, (resized(file, size)[None] for file in calib.iterdir()))
    graph = quantiser.quantise(quantiser.convs)
    declare(graph, replace(card, precision="int8", output="logits"))
    onnx.save(graph, files["int8"])

    image = torch.zeros(1, *size, 3, dtype=torch.uint8)
    torch.onnx.export(peers.whole_pipeline(model), (image,), files["whole"], dynamo=False)
    openvino = require("openvino", "dev")
    quantised = quantise_with_nncf(openvino.Core().read_model(files["whole"]), calib, size)
    openvino.save_model(quantised, work / "nncf.xml", compress_to_fp16=False)

    pipelines = {
        "fp32": peers.Ours(model=files["fp32"], backend="native"),
        "their fp32": peers.OpenVino(str(files["whole"]), "f32"),
        "int8": peers.Ours(model=files["int8"], backend="native"),
        "their int8": peers.OpenVino(str(work / "nncf.xml")),
    }
    frame = resized(data / "frames" / "street_1024x2048.jpg", size).copy()
    latencies = measure({key: partial(call, frame) for key, call in pipelines.items()}, 1)
    cells = [name, format_size(size)]
    for precision in ("fp32", "int8"):
        ours, theirs = latencies[precision].p50, latencies[f"their {precision}"].p50
        cells += [f"{ours:.1f}", f"{theirs:.1f} ({theirs / ours:.2f}x)"]
    print(*cells, file=sys.stderr)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", help="names' beginnings; keep the other results")
    arguments = parser.parse_args()
    rows = {(r[0], r[1]): r for r in json.loads(publish.NETWORKS.read_text())["networks"][1:]}
    for name, size in ROWS:
        if name.startswith(tuple(arguments.only or [""])):
            with tempfile.TemporaryDirectory() as work:
                rows[name, format_size(size)] = run_row(name, size, arguments.data, Path(work))
        done = [rows[key] for n, s in ROWS if (key := (n, format_size(s))) in rows]
        write_bytes(publish.NETWORKS, json.dumps({"networks": [_HEADER, *done]}, indent=1).encode())
    publish.main()


if __name__ == "__main__":
    main()
