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
from benchmarks.idle import measure, measure_fps
from pidnet_deploy import PidnetError, export_onnx, load_model
from pidnet_deploy.artifacts.card import Size, format_size
from pidnet_deploy.core.errors import require
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.data.reader import open_dataset
from pidnet_deploy.evaluation.comparison import Comparator, Prediction
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.evaluation.memory import measure_memory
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


class Pipeline(NamedTuple):
    name: str
    precision: str
    opener: str  # in peers.py
    options: dict[str, Any]


def resized(file: Path, size: Size) -> np.ndarray:
    return np.ascontiguousarray(reference.resize(to_pixels(file), size))


def every_nth_file(folder: Path, count: int) -> list[Path]:
    files = sorted(folder.iterdir())
    return files[:: len(files) // count][:count]


def calibration_folder(data: Path, work: Path, count: int = CALIBRATION_IMAGES) -> Path:
    (folder := work / "calib").mkdir()
    for file in every_nth_file(data / "camvid" / "train", count):
        (folder / file.name).symlink_to(file.resolve())
    return folder


def quantise_with_nncf(graph: Any, calib: Path, size: Size) -> Any:
    nncf = require("nncf", "dev")
    images = nncf.Dataset(sorted(calib.iterdir()), lambda file: resized(file, size)[None])
    return nncf.quantize(graph, images)


def prepare(weights: str, variant: str, size: Size, data: Path, work: Path) -> list[Pipeline]:
    """Export the model for every pipeline. Both INT8 files are calibrated on the same images."""
    calib = calibration_folder(data, work)
    files = {name: str(work / f"{name}.onnx") for name in ("ours", "int8", "plain", "whole")}
    export_onnx(weights, files["ours"], variant=variant, size=size)
    export_onnx(weights, files["int8"], variant=variant, size=size, precision="int8", calib=calib)

    model, quiet = load_model(weights, variant), {"external_data": False, "verbose": False}
    torch.onnx.export(model, (torch.zeros(1, 3, *size),), files["plain"], **quiet)
    image = torch.zeros(1, *size, 3, dtype=torch.uint8)
    torch.onnx.export(peers.whole_pipeline(model), (image,), files["whole"], **quiet)
    openvino = require("openvino", "dev")
    quantised = quantise_with_nncf(openvino.Core().read_model(files["whole"]), calib, size)
    openvino.save_model(quantised, work / "nncf.xml", compress_to_fp16=False)

    checkpoint = {"weights": weights, "variant": variant}
    ours = {"model": files["ours"], "device": "cpu"}
    chosen = peers.OpenVino(files["whole"]).precision
    default = {"f32": "fp32", "f16": "fp16"}.get(chosen, chosen)
    return [
        Pipeline("PyTorch, stock", "fp32", "torch_stock", checkpoint),
        Pipeline("torch.compile", "fp32", "torch_compiled", checkpoint),
        Pipeline("ONNX Runtime, stock", "fp32", "onnxruntime_stock", {"file": files["plain"]}),
        Pipeline(
            "OpenVINO, tuned", "fp32", "OpenVino", {"file": files["whole"], "precision": "f32"}
        ),
        Pipeline("OpenVINO, tuned, defaults", default, "OpenVino", {"file": files["whole"]}),
        Pipeline("OpenVINO, tuned, NNCF", "int8", "OpenVino", {"file": str(work / "nncf.xml")}),
        Pipeline("ours", "fp32", "Ours", ours),
        Pipeline("ours", "bf16", "Ours", ours | {"precision": "bf16"}),
        Pipeline("ours", "int8", "Ours", ours | {"model": files["int8"]}),
    ]


def run_row(variant: str, size: Size, data: Path, work: Path, skip: list[str]) -> dict[str, Any]:
    weights = str(data / "reference" / "camvid_s.pt") if variant == "s" else "random"
    opened = {}
    for pipeline in prepare(weights, variant, size, data, work):
        try:
            if pipeline.opener not in skip:
                opened[pipeline[:2]] = (
                    pipeline,
                    getattr(peers, pipeline.opener)(**pipeline.options),
                )
        except PidnetError as error:  # BF16, on a CPU without it
            print(f"Left out: {error}", file=sys.stderr)

    card = load_model(weights, variant).card
    if (variant, size) == ("s", CAMVID_SIZE):
        examples = [(e.image, e.labels) for e in EvalSet(open_dataset(data / "camvid"), card, size)]
        frame = examples[0][0]
    else:
        files = every_nth_file(data / "camvid" / "val", CHECKED_IMAGES)
        examples = [(resized(file, size), None) for file in files]
        frame = resized(data / "frames" / "street_1024x2048.jpg", size)
    frame = frame.copy()  # writable, so that no runtime copies it to be safe
    expected = [opened["PyTorch, stock", "fp32"][1](image) for image, _ in examples]

    entries = {}
    for key, (pipeline, segment) in opened.items():
        comparator = Comparator(card.classes, size, card.output_stride)
        for (image, labels), mask in zip(examples, expected, strict=True):
            comparator.add(Prediction(segment(image)), Prediction(mask), labels)
        comparison = comparator.result()
        entries[key] = {
            "name": pipeline.name,
            "precision": pipeline.precision,
            "backend": segment.segmenter.backend if pipeline.opener == "Ours" else None,
            "agreement": comparison.agreement,
            "miou": comparison.miou,
        }
    latencies = measure({key: partial(pair[1], frame) for key, pair in opened.items()}, 1.5, 10)
    for key, (pipeline, segment) in opened.items():
        latency, fps = latencies[key], 1000 / latencies[key].p50
        if hasattr(segment, "stream"):
            fps = measure_fps(segment.stream, [frame], max(6, int(1.5 * fps)))
        memory = measure_memory(frame, pipeline.options, f"benchmarks.peers:{pipeline.opener}")
        if memory.failure:
            raise RuntimeError(memory.failure)
        entries[key] |= {"latency_ms": latency, "fps": fps, "memory": memory}
        print(f"{variant} {size} {key}: {latency.p50:.1f} ms", file=sys.stderr)
    random = card.weights.random
    return {"variant": variant, "size": size, "random": random, "entries": [*entries.values()]}


def time_tools(data: Path, work: Path) -> dict[str, float]:
    """Time whole commands, from process start."""
    calibration_folder(data, work, 100)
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
                skip = ["torch_compiled"] if arguments.no_compile else []
                results["rows"][name] = run_row(*ROWS[name], arguments.data, Path(work), skip)
                results["machine"] = this_machine()
        write_bytes(publish.RESULTS, msgspec.json.format(msgspec.json.encode(results), indent=1))
    publish.main()


if __name__ == "__main__":
    main()
