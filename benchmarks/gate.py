"""How often the gate is right on a few frames: `python -m benchmarks.gate DATA`.

An engine's true mIoU drop is taken to be that on all of CamVid val. Every run of neighbouring
frames is then judged alone, as `pidnet-deploy --max-miou-drop 0.5` would judge it.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import publish
from pidnet_deploy import Segmenter, export_onnx, load_model
from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.artifacts.classes import CAMVID
from pidnet_deploy.core.files import write_bytes
from pidnet_deploy.data.reader import open_dataset
from pidnet_deploy.evaluation.budget import Budget
from pidnet_deploy.evaluation.comparison import Comparator, Comparison, Prediction
from pidnet_deploy.evaluation.examples import EvalImage, EvalSet

SIZE = (360, 480)
SMALLER = ((328, 440), (296, 400), (272, 360))
FRAMES = (2, 4, 12, 40)
GATE = Budget(max_miou_drop=0.5).gate("int8", [*CAMVID], labels_decide=True)


def masks(examples: list[EvalImage], model: object, **options: object) -> list[Prediction]:
    with Segmenter(model, **options) as segmenter:
        return [Prediction(result.mask) for result in segmenter.stream(e.image for e in examples)]


def compare(card: Card, images: list[tuple]) -> Comparison:
    comparator = Comparator(card.classes, SIZE, card.output_stride)
    for image in images:
        comparator.add(*image)
    return comparator.result()


def rows(name: str, weights: str, data: Path, work: Path) -> Iterator[list[str]]:
    card = load_model(weights).card
    examples = [*EvalSet(open_dataset(data / "camvid"), card, SIZE)]
    int8 = export_onnx(weights, work / "s.onnx", size=SIZE, precision="int8", calib=data / "camvid")
    engines = {"INT8": masks(examples, int8)}
    engines |= {f"{h}x{w}": masks(examples, weights, size=(h, w)) for h, w in SMALLER}
    expected = masks(examples, weights)
    for engine, found in engines.items():
        images = [*zip(found, expected, (example.labels for example in examples), strict=True)]
        whole = compare(card, images)
        low, high = whole.miou_drop_interval
        cells, covered = [], []
        for count in FRAMES:
            runs = [compare(card, images[n : n + count]) for n in range(len(images) - count + 1)]
            cells.append(f"{np.mean([not GATE.failures(run) for run in runs]):.0%}")
            bounds = (run.miou_drop_interval for run in runs)
            covered += [least <= whole.miou_drop <= most for least, most in bounds]
        drop = f"{whole.miou_drop:.2f} ({low:.2f} to {high:.2f})"
        yield [f"{name}, {engine}", drop, *cells, f"{np.mean(covered):.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    head = ["Engine", "Drop on all 101", *(f"Passes on {n}" for n in FRAMES), "Interval holds it"]
    weights = {"Packaged": "camvid", "Reference": str(data / "reference" / "camvid_s.pt")}
    with tempfile.TemporaryDirectory() as work:
        found = [row for pair in weights.items() for row in rows(*pair, data, Path(work))]
    write_bytes(publish.GATE, json.dumps([head, *found], indent=1).encode())
    publish.main()


if __name__ == "__main__":
    main()
