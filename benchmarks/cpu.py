"""Our CPU path beside its peers: `python -m benchmarks.cpu DATA`.

DATA holds camvid/, frames/street_1024x2048.jpg and reference/camvid_s.pt. The results go to
benchmarks/results/cpu.json, and from there to the tables and the chart in docs/benchmarks.md.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from benchmarks import peers, publish
from benchmarks.idle import measure
from pidnet_deploy import PidnetError, export_onnx, load_model
from pidnet_deploy.artifacts.card import Size, format_size
from pidnet_deploy.core.errors import require
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.data.layouts import open_dataset
from pidnet_deploy.evaluation.cases import Case, Cases
from pidnet_deploy.evaluation.comparison import Comparator, Prediction
from pidnet_deploy.evaluation.footprint import footprint
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.imaging import reference
from pidnet_deploy.imaging.images import to_pixels

ROWS = {
    f"{variant}-{format_size(size)}": (variant, size)
    for variant, size in [
        *(("s", size) for size in [(1024, 2048), (1080, 1920), (720, 960), (517, 771), (360, 480)]),
        ("m", (1024, 2048)),
        ("l", (1024, 2048)),
    ]
}
CAMVID_SIZE = (360, 480)
CALIBRATION_IMAGES = 20
CHECKED_IMAGES = 5


class Contender(NamedTuple):
    name: str
    precision: str
    opener: str  # in peers.py
    options: dict[str, Any]


def resized(file: Path, size: Size) -> np.ndarray:
    return np.ascontiguousarray(reference.resize(to_pixels(file), size))


def spread(folder: Path, count: int) -> list[Path]:
    files = sorted(folder.iterdir())
    return files[:: len(files) // count][:count]


def prepare(weights: str, variant: str, size: Size, data: Path, work: Path) -> list[Contender]:
    """Export the model for everyone. Both INT8 files are calibrated on the same images."""
    (work / "calib").mkdir()
    calibration = spread(data / "camvid" / "train", CALIBRATION_IMAGES)
    for file in calibration:
        (work / "calib" / file.name).symlink_to(file.resolve())
    files = {name: str(work / f"{name}.onnx") for name in ("ours", "int8", "plain", "whole")}
    export_onnx(weights, files["ours"], variant=variant, size=size)
    export_onnx(
        weights, files["int8"], variant=variant, size=size, precision="int8", calib=work / "calib"
    )

    model, quiet = load_model(weights, variant), {"external_data": False, "verbose": False}
    torch.onnx.export(model, (torch.zeros(1, 3, *size),), files["plain"], **quiet)
    image = torch.zeros(1, *size, 3, dtype=torch.uint8)
    torch.onnx.export(peers.whole_pipeline(model), (image,), files["whole"], **quiet)
    openvino, nncf = require("openvino", "dev"), require("nncf", "dev")
    images = nncf.Dataset(calibration, lambda file: resized(file, size)[None])
    quantised = nncf.quantize(openvino.Core().read_model(files["whole"]), images)
    openvino.save_model(quantised, work / "nncf.xml", compress_to_fp16=False)

    checkpoint, ours = (
        {"weights": weights, "variant": variant},
        {"model": files["ours"], "device": "cpu"},
    )
    default = {"f32": "fp32", "f16": "fp16"}.get(
        name := peers.OpenVino(files["whole"]).precision, name
    )
    return [
        Contender("PyTorch, stock", "fp32", "torch_stock", checkpoint),
        Contender("torch.compile", "fp32", "torch_compiled", checkpoint),
        Contender("ONNX Runtime, stock", "fp32", "onnxruntime_stock", {"file": files["plain"]}),
        Contender(
            "OpenVINO, tuned", "fp32", "OpenVino", {"file": files["whole"], "precision": "f32"}
        ),
        Contender("OpenVINO, tuned, defaults", default, "OpenVino", {"file": files["whole"]}),
        Contender("OpenVINO, tuned, NNCF", "int8", "OpenVino", {"file": str(work / "nncf.xml")}),
        Contender("ours", "fp32", "Ours", ours),
        Contender("ours", "bf16", "Ours", ours | {"precision": "bf16"}),
        Contender("ours", "int8", "Ours", ours | {"model": files["int8"]}),
    ]


def run_row(variant: str, size: Size, data: Path, work: Path, skip: list[str]) -> dict[str, Any]:
    weights = str(data / "reference" / "camvid_s.pt") if variant == "s" else "random"
    opened = {}
    for contender in prepare(weights, variant, size, data, work):
        try:
            if contender.opener not in skip:
                opened[contender[:2]] = (
                    contender,
                    getattr(peers, contender.opener)(**contender.options),
                )
        except PidnetError as error:  # BF16, on a CPU without it
            print(f"Left out: {error}", file=sys.stderr)

    card = load_model(weights, variant).card
    labelled = open_dataset(data / "camvid") if (variant, size) == ("s", CAMVID_SIZE) else None
    cases = [
        Case(resized(f, size), f, None, False)
        for f in spread(data / "camvid" / "val", CHECKED_IMAGES)
    ]
    cases = list(Cases(labelled, card, size)) if labelled else cases
    frame = cases[0].image if labelled else resized(data / "frames" / "street_1024x2048.jpg", size)
    frame = frame.copy()  # writable, so that no runtime copies it to be safe
    expected = [opened["PyTorch, stock", "fp32"][1](case.image) for case in cases]

    entries = {}
    for key, (contender, segment) in opened.items():
        comparator = Comparator(card.classes, size, card.output_stride)
        for case, mask in zip(cases, expected, strict=True):
            comparator.add(Prediction(segment(case.image)), Prediction(mask), case.labels)
        comparison = comparator.result()
        entries[key] = {
            "name": contender.name,
            "precision": contender.precision,
            "backend": segment.segmenter.backend if contender.opener == "Ours" else None,
            "agreement": comparison.agreement,
            "miou": comparison.miou,
        }
    latencies = measure({key: partial(pair[1], frame) for key, pair in opened.items()}, 1.5, 10)
    for key, (contender, segment) in opened.items():
        latency, fps = latencies[key], 1000 / latencies[key].p50
        if hasattr(segment, "stream"):
            count = max(6, int(1.5 * fps))
            segment.stream([frame] * 2)
            start = time.perf_counter()
            segment.stream([frame] * count)
            fps = count / (time.perf_counter() - start)
        memory = footprint(frame, contender.options, f"benchmarks.peers:{contender.opener}")
        if memory.failure:
            raise RuntimeError(memory.failure)
        entries[key] |= {"latency_ms": latency, "fps": fps, "memory": memory}
        print(f"{variant} {size} {key}: {latency.p50:.1f} ms", file=sys.stderr)
    random = card.weights.random
    return {"variant": variant, "size": size, "random": random, "entries": [*entries.values()]}


def time_tools(data: Path, work: Path) -> dict[str, float]:
    """Time whole commands, from process start."""
    (work / "calib").mkdir()
    for file in spread(data / "camvid" / "train", 100):
        (work / "calib" / file.name).symlink_to(file.resolve())
    tools = Path(sys.executable).parent
    export = [tools / "pidnet-export", "--weights", (data / "reference" / "camvid_s.pt").resolve()]
    int8 = ["--int8", "--calib", "calib"]
    commands = {
        "INT8 export of S at 360x480, 100 CamVid images": [*export, "--size", "360x480", *int8],
        "INT8 export of S at 1024x2048, 100 CamVid images": [*export, *int8],
        "Export of S at 1024x2048": export,
        "FP16 plan of S at 1024x2048, TensorRT-RTX": [
            tools / "pidnet-build-engine",
            "--fp16",
            "--rtx",
        ],
    }
    seconds = {}
    for name, command in commands.items():
        start = time.perf_counter()
        subprocess.run(command, cwd=work, check=True, capture_output=True)
        seconds[name] = time.perf_counter() - start
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--only", nargs="+", choices=[*ROWS, "tools"], help="keep the other results"
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()
    results = json.loads(publish.RESULTS.read_text()) if arguments.only else {"rows": {}}
    for name in arguments.only or [*ROWS, "tools"]:
        with tempfile.TemporaryDirectory() as work:
            if name == "tools":
                results["tools"] = time_tools(arguments.data, Path(work))
            else:
                skip = ["torch_compiled"] * arguments.no_compile
                results["rows"][name] = run_row(*ROWS[name], arguments.data, Path(work), skip)
                results["machine"] = this_machine()
        write_bytes(publish.RESULTS, msgspec.json.format(msgspec.json.encode(results), indent=1))
    publish.main()


if __name__ == "__main__":
    main()
