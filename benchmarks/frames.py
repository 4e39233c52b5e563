"""Frames of other sizes, shapes and formats: `python -m benchmarks.frames DATA [--only PART]`.

DATA holds camvid/ and frames/.
"""

import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks import publish
from benchmarks.idle import measure
from benchmarks.interfaces import Table, command, frame, run_parts
from benchmarks.library import CppSegmenter
from pidnet_deploy import Result, Segmenter, build_cpu_engine, export_onnx
from pidnet_deploy.artifacts.card import ORIGINAL, PACKAGED, PACKAGED_FAST, format_size
from pidnet_deploy.core.workers import Workers, usable_cores
from pidnet_deploy.data.reader import open_dataset
from pidnet_deploy.evaluation.confusion import Confusion
from pidnet_deploy.evaluation.examples import EvalSet
from pidnet_deploy.imaging.frames import ColourSpace, Frame, yuv_frame
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.resize import network_input

SIZE, UHD = (360, 480), (2160, 3840)
Images = list[np.ndarray]


def validation(data: Path, segmenter: Segmenter) -> tuple[Images, Images]:
    examples = [*EvalSet(open_dataset(data / "camvid"), segmenter.card, SIZE)]
    return [each.image for each in examples], [each.labels for each in examples]


def miou(masks: Iterable[np.ndarray], labels: Iterable[np.ndarray]) -> str:
    confusion = Confusion(11)
    for mask, truth in zip(masks, labels, strict=True):
        confusion.add(truth, mask)
    return f"{confusion.miou():.2f}"


def yuv(image: np.ndarray, format: str) -> np.ndarray:
    if format == "yuyv":
        return cv2.cvtColor(image, cv2.COLOR_RGB2YUV_YUYV)
    planes, height = cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420), len(image)
    planes[height:] = planes[height:].reshape(2, -1).T.reshape(height // 2, -1)
    return planes


def shapes(data: Path) -> Table:
    """Score each way of fitting a crop to the network, on every fourth frame."""
    engine, own = Segmenter(PACKAGED), Segmenter(PACKAGED, size=ORIGINAL)
    images, labels = (column[::4] for column in validation(data, engine))

    def padded(image: np.ndarray, mode: str) -> np.ndarray:
        height, width = image.shape[:2]
        whole = np.pad(image, [(0, SIZE[0] - height), (0, SIZE[1] - width), (0, 0)], "edge")
        if mode == "mean":
            whole[height:] = whole[:, width:] = np.multiply(engine.card.mean, 255).round()
        return engine.predict(whole).mask[:height, :width]

    def stretched(image: np.ndarray) -> np.ndarray:
        mask = engine.predict(cv2.resize(image, SIZE[::-1])).mask
        return cv2.resize(mask, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)

    ways: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "Mirrored, as we do": lambda image: engine.predict(image).mask,
        "Padded with the mean": partial(padded, mode="mean"),
        "Padded with its edge": partial(padded, mode="edge"),
        "Stretched": stretched,
        "An engine of its own shape": lambda image: own.predict(image).mask,
    }
    crops = {"9:16": np.s_[:, 139:341], "16:9": np.s_[45:315], "3.3:1": np.s_[107:252]}
    return [["mIoU of a crop", *crops]] + [
        [name, *(miou((way(x[c]) for x in images), (x[c] for x in labels)) for c in crops.values())]
        for name, way in ways.items()
    ]


def inputs(data: Path) -> Table:
    """Score sixteen frames as other cameras would give them."""
    engine = Segmenter(PACKAGED, bits=10)
    images, labels = (column[::6][:16] for column in validation(data, engine))
    noise = np.random.default_rng(0).normal(0.5, 12, (2160, 2880, 3)).astype(np.float32)

    def large(image: np.ndarray, noisy: bool) -> np.ndarray:
        image = cv2.resize(image, None, fx=6, fy=6, interpolation=cv2.INTER_CUBIC)
        image = (image + noise).clip(0, 255).astype(np.uint8) if noisy else image
        return engine.predict(image).mask[3::6, 3::6]

    ways = {
        "As they are": lambda x: engine.predict(x).mask,
        "10-bit, with `bits`": lambda x: engine.predict(x.astype(np.uint16) * 4).mask,
        "NV12": lambda x: engine.predict(yuv(x, "nv12"), format="nv12").mask,
        "Enlarged to 2160x2880": partial(large, noisy=False),
        "The same, with noise of sigma 12": partial(large, noisy=True),
    }
    rows = [[name, miou(map(way, images), labels)] for name, way in ways.items()]
    mosaic, truth = (np.vstack([np.hstack(x[n::4]) for n in range(4)]) for x in (images, labels))
    for name, options in (
        ("tiles", {"tile": True}),
        ("one pass", {"size": ORIGINAL}),
        ("shrunk", {}),
    ):
        mask = Segmenter(PACKAGED, **options).predict(mosaic).mask
        rows.append([f"A 4x4 mosaic, {name}", miou([mask], [truth])])
    return [["Frames", "mIoU"], *rows]


def smoothing(data: Path) -> Table:
    engine = Segmenter(PACKAGED)
    images, labels = validation(data, engine)
    steady = (np.diff(labels, axis=0) == 0) & (np.array(labels[1:]) >= 0)
    rows = [["Strength", "mIoU", "Changes, %", "Blinks, %"]]
    for name, strength in (("None", False), ("0.3, the default", True), ("1", 1)):
        masks = np.array([result.mask for result in engine.stream(images, smooth=strength)])
        changes = masks[1:] != masks[:-1]
        blinks = (changes[1:] & (masks[2:] == masks[:-2]))[steady[1:] & steady[:-1]]
        shares = (f"{100 * share.mean():.2f}" for share in (changes[steady], blinks))
        rows.append([name, miou(masks, labels), *shares])
    return rows


def resizing(data: Path) -> Table:
    """Time the pre-processing alone, beside OpenCV's conversion and antialiased resizing."""
    rows = [["Frame", "Network", "Ours, ms", "OpenCV, ms", "Speed-up"]]
    workers, image = Workers(usable_cores()), frame(data, UHD)
    codes = {"nv12": cv2.COLOR_YUV2RGB_NV12, "yuyv": cv2.COLOR_YUV2RGB_YUYV}

    def opencv(array: np.ndarray, format: str, placement: Placement) -> None:
        rgb = cv2.cvtColor(array, codes[format]) if format in codes else array
        cv2.resize(rgb, placement.content[::-1], interpolation=cv2.INTER_AREA)

    for format in ("rgb", *codes):
        array = yuv(image, format) if format in codes else image
        ours = yuv_frame(array, format, ColourSpace()) if format in codes else Frame.of(array)
        for size in (SIZE, (1024, 2048)):
            placement = Placement.fit(UHD, size)
            calls = {
                "ours": partial(network_input, ours, placement, workers),
                "opencv": partial(opencv, array, format, placement),
            }
            a, b = (latency.p50 for latency in measure(calls, 0.5).values())
            names = f"4K, {format.upper()}", format_size(size)
            rows.append([*names, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}x"])
    return rows


def paths(data: Path) -> Table:
    """Time each kind of input and of result, through each interface that has it."""
    onnx = export_onnx(PACKAGED_FAST, "fast.onnx").path
    file, sizes = build_cpu_engine(onnx).path, (SIZE, UHD)
    header = [
        "Path",
        *(f"{format_size(s)}, {x}" for s in sizes for x in ("Python", "C++", "command")),
    ]
    rows: dict[str, list[str]] = {}
    for size in sizes:
        image, roi = frame(data, size), (size[1] // 4, size[0] // 2, size[1] // 2, size[0] // 2)
        count = 100 if size == SIZE else 12
        Image.fromarray(image).save(jpeg := Path(f"{format_size(size)}.jpg"), quality=90)
        cv2.imwrite(str(tiff := jpeg.with_suffix(".tif")), image.astype(np.uint16) * 4, [259, 1])
        for name, array, options, flags in (
            ("RGB", image, {}, []),
            ("NV12", yuv(image, "nv12"), {"format": "nv12"}, None),
            ("YUYV", yuv(image, "yuyv"), {"format": "yuyv"}, None),
            ("10-bit", image.astype(np.uint16) * 4, {"bits": 10}, ["--bits", 10]),
            ("A quarter as the region", image, {"roi": roi}, ["--roi", *roi]),
            ("Tiles", image, {"tile": True}, ["--tile"]),
            ("With `confidence`", image, {"confidence": True}, ["--confidence"]),
            ("With `areas()`", image, {"read": Result.areas}, ["--json"]),
            ("With `polygons()`", image, {"read": Result.polygons}, ["--polygons"]),
        ):
            cells = time_calls(onnx, file, array, size, **options)
            copies = 11 if name == "Tiles" and size == UHD else count
            source = tiff if "bits" in options else jpeg
            cells.append("-" if flags is None else time_command(onnx, source, copies, flags))
            rows.setdefault(name, [name]).extend(cells)
    return [header, *rows.values()]


def time_calls(
    onnx: Path,
    file: Path,
    array: np.ndarray,
    size: tuple[int, int],
    tile: bool = False,
    bits: int = 0,
    confidence: bool = False,
    read: Callable[[Result], object] | None = None,
    **options: object,
) -> list[str]:
    with (
        Segmenter(onnx, tile=tile, bits=bits or None) as segmenter,
        closing(CppSegmenter(file, tile)) as cpp,
    ):

        def python() -> object:
            result = segmenter.predict(array, **options)
            return result.confidence if confidence else read and read(result)

        calls = {"python": python}
        if not read:
            calls["c++"] = cpp.bind(array, size, bits=bits, confidence=confidence, **options)
        times = [f"{latency.p50:.1f}" for latency in measure(calls, 0.4, 3).values()]
    return times if not read else [*times, "-"]


def time_command(onnx: Path, source: Path, count: int, flags: list[object]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for n in range(count):
            Path(folder, f"{n}{source.suffix}").symlink_to(source.resolve())
        run = command("predict", "--engine", onnx, folder, "-o", Path(folder, "out"), *flags)
    return f"{1000 / float(re.search(r'([0-9.]+) a second', run.output)[1]):.1f}"


if __name__ == "__main__":
    run_parts(__doc__, (shapes, inputs, smoothing, resizing, paths), publish.FRAMES)
