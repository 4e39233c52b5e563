"""C++ and the commands, beside Python: `python -m benchmarks.interfaces DATA [--only PART]`.

DATA holds camvid/ and frames/. The video is vtest.avi, from Debian's opencv-doc.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from fractions import Fraction
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks import publish
from benchmarks.idle import measure
from benchmarks.library import CppSegmenter
from pidnet_deploy import Segmenter, build_cpu_engine, export_onnx
from pidnet_deploy.artifacts.card import ORIGINAL, PACKAGED, PACKAGED_FAST, Size, format_size
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.evaluation.memory import measure_memory
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.images import to_pixels
from pidnet_deploy.prediction.sources import Source
from pidnet_deploy.prediction.video_reader import VideoFrame, VideoReader
from pidnet_deploy.prediction.video_writer import VideoWriter

ROOT = Path(__file__).parent.parent
VTEST = Path("/usr/share/doc/opencv-doc/examples/data/vtest.avi")
MAIN = """
import sys, pidnet_deploy.cli.{0}
if code := pidnet_deploy.cli.{0}.main(sys.argv[1:]):
    sys.exit(code)
"""
Table = list[list[str]]  # its first row is the heading


class Run(NamedTuple):
    seconds: float
    mib: float
    output: str


def command(name: str, *arguments: object, **environment: str) -> Run:
    """Run a command in a new process."""
    return python(MAIN.format(name), *arguments, **environment)


def python(code: str, *arguments: object, **environment: str) -> Run:
    """Run code in a new process."""
    line = [sys.executable, "-c", f"{code}\nprint(open('/proc/self/status').read())"]
    line += map(str, arguments)
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode
    start, env = time.perf_counter(), os.environ | environment
    done = subprocess.run(line, capture_output=True, text=True, check=True, env=env)
    output = done.stdout + done.stderr
    peak = re.search(r"VmHWM:\s*(\d+)", output)
    return Run(time.perf_counter() - start, int(peak[1]) / 1024 if peak else 0, output)


def model(data: Path, size: Size, precision: str = "fp32", weights: str = PACKAGED) -> Path:
    path = Path(f"{weights}_{format_size(size)}_{precision}.onnx")
    if not path.exists():
        calib = data / "camvid" / "train" if precision == "int8" else None
        export_onnx(weights, path, size=size, precision=precision, calib=calib)
    return path


def frame(data: Path, size: Size) -> np.ndarray:
    with Image.open(data / "frames" / "street_1024x2048.jpg") as image:
        return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))


def cpp(data: Path) -> Table:
    rows = [
        [
            "Backend and precision",
            "Engine",
            "Image",
            "C++, ms",
            "Python, ms",
            "Speed-up",
            "Agree, %",
        ]
    ]
    for size, own, precision in (
        ((360, 480), (360, 480), "fp32"),
        ((360, 480), (360, 480), "int8"),
        ((360, 480), (97, 131), "fp32"),
        ((360, 480), (2160, 3840), "fp32"),
        ((1024, 2048), (1024, 2048), "fp32"),
    ):
        onnx, image = model(data, size, precision), frame(data, own)[..., ::-1].copy()
        for backend, file in (("native", build_cpu_engine(onnx).path), ("openvino", onnx)):
            with (
                Segmenter(onnx, backend=backend) as segmenter,
                closing(CppSegmenter(file)) as other,
            ):
                calls = {
                    "c++": other.bind(image, own, "bgr"),
                    "python": partial(segmenter.predict, image, bgr=True),
                }
                ours, theirs = (latency.p50 for latency in measure(calls, 1.5, 20).values())
                same = 100 * (calls["python"]().mask == calls["c++"]()).mean()
            names = f"`{backend}`, {precision.upper()}", format_size(size), format_size(own)
            rows.append(
                [*names, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}x", f"{same:.3f}"]
            )
    return rows


def predict(data: Path) -> Table:
    Path("large").mkdir()
    for n in range(60):
        Path(f"large/{n}.jpg").symlink_to(data / "frames" / "street_1024x2048.jpg")
    frames = VideoReader(Source("video", str(VTEST), Path())).frames()
    camvid, moving = data / "camvid" / "train", next(frames).image
    still = to_pixels(min(camvid.iterdir()))
    rows = [["Source", "Engine", "Writes", "Frames/s", "The bench's", "Share"]]
    sources = (
        ("367 JPEGs of 360x480", camvid, still, (360, 480)),
        ("60 JPEGs of 1024x2048", "large", to_pixels("large/0.jpg"), (1024, 2048)),
        ("vtest.avi, 576x768", VTEST, moving, (360, 480)),
    )
    for (name, source, image, size), weights in product(sources, (PACKAGED, PACKAGED_FAST)):
        onnx = model(data, size, "fp32", weights)
        kinds = {"masks": [], "masks and overlays": ["--overlay"]}
        with Segmenter(onnx) as segmenter:
            latency = partial(measure, {"": partial(segmenter.predict, image)}, 1)
            for kind, options in kinds.items():
                with tempfile.TemporaryDirectory() as out:
                    before = latency()[""].p50
                    output = command(
                        "predict", "--engine", onnx, source, "-o", out, *options
                    ).output
                    limit = 2000 / (before + latency()[""].p50)
                rate = float(re.search(r"([\d.]+) a second", output)[1])
                engine = f"`{weights}`, {format_size(size)}"
                rows.append(
                    [name, engine, kind, f"{rate:.1f}", f"{limit:.1f}", f"{rate / limit:.0%}"]
                )
    return rows


def start(data: Path) -> Table:
    rows = [["`pidnet-predict` on one 360x480 image", "Empty cache, s", "From then on, s"]]
    for weights in (PACKAGED, PACKAGED_FAST):
        onnx = model(data, (360, 480), "fp32", weights)
        for file in (onnx, build_cpu_engine(onnx).path):
            line, times = ("predict", "--engine", file, min(data.glob("camvid/val/*"))), []
            for _ in range(3):
                with tempfile.TemporaryDirectory() as cache:
                    cold = {"PIDNET_CACHE": cache, "NUMBA_CACHE_DIR": cache}
                    times.append([command(*line, **cold).seconds for _ in range(2)])
            rows.append([f"`{weights}`, {file.suffix}", *(f"{s:.2f}" for s in np.median(times, 0))])
    return rows


def commands(data: Path) -> Table:
    camvid = data / "camvid"
    cold = {name: str(Path("cold").resolve()) for name in ("PIDNET_CACHE", "NUMBA_CACHE_DIR")}
    names = ("deploy", "export", "build_engine", "bench", "predict", "train")
    full = "--data", camvid, "-o", "full"
    times = {
        "`--help`, the slowest command's": max(
            min(command(n, "--help") for _ in range(3)) for n in names
        ),
        "`pidnet-deploy` with no arguments, empty cache": command("deploy", **cold),
        "`pidnet-deploy --data` on CamVid": command("deploy", *full),
        "The same, again": command("deploy", *full),
    }
    return [["Command", "Seconds"], *([name, f"{run.seconds:.2f}"] for name, run in times.items())]


def growth(data: Path) -> Table:
    rows = [["Input", "Seconds", "Peak MiB"]]
    dynamic = export_onnx(path="dynamic.onnx", size="dynamic").path
    for size in ((1024, 2048), (3240, 6480), (4320, 7680)):
        image = frame(data, size)
        with Segmenter(dynamic, size=ORIGINAL) as segmenter:
            seconds = measure({"": partial(segmenter.predict, image)}, 0, 1)[""].p50 / 1000
        mib = measure_memory(image, {"model": str(dynamic), "size": ORIGINAL}).host_mib
        rows.append(
            [f"One {format_size(size)} image, at its own size", f"{seconds:.2f}", f"{mib:.0f}"]
        )

    Image.fromarray(frame(data, (8192, 8192))).save("aerial.jpg")
    run = command("predict", "--engine", PACKAGED_FAST, "aerial.jpg", "--tile")
    name = "`pidnet-predict --tile`, one 8192x8192 JPEG, `camvid-fast`"
    rows.append([name, f"{run.seconds:.1f}", f"{run.mib:.0f}"])

    def add(name: str, size: Size, *arguments: str) -> None:
        run = command("predict", "--engine", model(data, size), *arguments)
        rows.append([f"`pidnet-predict`, {name}", f"{run.seconds:.1f}", f"{run.mib:.0f}"])

    Path("many").mkdir()
    for copy in range(10):
        Path(f"many/{copy}").symlink_to(data / "camvid" / "train")
    add("367 images", (360, 480), "many/0")
    add("3,670 images", (360, 480), "many")
    picture = frame(data, (96, 128))
    for minutes in (6, 60):
        video = VideoWriter(Path(f"{minutes}.mp4"), Fraction(10))
        for n in range(600 * minutes):
            image = Frame.of(np.roll(picture, n, 1))
            video.add(VideoFrame(n, n / 10, image, Fraction(1)), image)
        video.close(complete=True)
        add(
            f"{minutes} minutes of 96x128 video at 10 frames/s",
            (64, 64),
            f"{minutes}.mp4",
            "--overlay",
        )
    return rows


def run_parts(description: str, functions: Sequence[Callable[[Path], Table]], file: Path) -> None:
    """Make the tables that the command line asks for, store them in `file`, and publish them."""
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=[*parts])
    arguments = parser.parse_args()
    data, file = arguments.data.resolve(), file.resolve()
    results = json.loads(file.read_text()) if file.exists() else {}
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        for name in arguments.only:
            results[name] = rows = parts[name](data)
            print(publish.table(rows[0], rows[1:]), flush=True)
            write_bytes(file, json.dumps(results, indent=1).encode())
        os.chdir(ROOT)
    publish.main()


if __name__ == "__main__":
    run_parts(__doc__, (cpp, predict, start, commands, growth), publish.INTERFACES)
