"""Whole runs on one backend, with a clock that charges 1 ms for each 1,000 input pixels."""

import json
import math
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from pidnet_deploy import PidnetError, Segmenter, export_onnx, load_model, save_model
from pidnet_deploy.cli import compress as compress_command
from pidnet_deploy.compression.settings import Settings
from pidnet_deploy.deployment import candidates, measurer, run
from pidnet_deploy.evaluation import performance
from pidnet_deploy.evaluation.timing import Latency
from pidnet_deploy.models.registry import find_variant
from tests.support import assert_sound_page, command, damage, refused, save

TOP = 96, 128  # its ladder is 80x104, 64x80, 48x64, 40x48 and 32x40
TWO_SIZES = ["--size", "96x128", "48x64"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Three checkpoints that are all called best.safetensors."""
    root = tmp_path_factory.mktemp("it's here")
    for name in ("good", "worse", "reversed"):
        model = load_model("camvid")
        card = model.card = replace(model.card, size=TOP)
        state = model.state_dict()
        last = find_variant("s").architecture.heads[0].last_conv
        if name == "worse":
            state[f"{last}.bias"][card.classes.index("sky")] -= 100
        if name == "reversed":
            for key in (f"{last}.weight", f"{last}.bias"):
                state[key].copy_(state[key].flip(0))
            model.card = replace(card, classes=card.classes[::-1], palette=card.palette[::-1])
        save_model(model, root / name / "best.safetensors")
    return {name: root / name / "best.safetensors" for name in ("good", "worse", "reversed")}


@pytest.fixture(scope="module")
def exports():
    return {}


@pytest.fixture(autouse=True)
def clock(untimed, exports, monkeypatch):
    """Return what changes a timing: `tail(size, seconds)` is p99 over p50."""
    settings = {"tail": lambda size, seconds: 1.1, "busy": False}

    def measure(calls, seconds, min_calls=10):
        def latency(runner):
            p50 = math.prod(runner.size) / 1000 * (0.5 if "worse" in owner(runner) else 1)
            p99 = p50 * settings["tail"](runner.size, seconds)
            return Latency(p50, p50, p99, p50, min_calls, settings["busy"])

        return {runner: latency(runner) for runner in calls}

    def owner(runner):
        return owners.get(runner.segmenter.card.weights.sha256, "")

    def export(weights, path, *, size, precision="fp32", **options):
        if precision == "int8":
            raise PidnetError("this test has no time to calibrate")
        if (weights := Path(weights), size) not in exports:
            exported = export_onnx(weights, path, size=size)
            exports[weights, size] = exported.path.read_bytes(), exported.card.weights.sha256
        data, sha256 = exports[weights, size]
        owners[sha256] = weights.parent.name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    owners = {}
    monkeypatch.setattr(performance, "measure", measure)
    monkeypatch.setattr(measurer, "measure", measure)
    monkeypatch.setattr(run, "export_onnx", export)
    monkeypatch.setattr(candidates, "offers", lambda _: [("onnxruntime", "fp32", "")])
    return settings


@pytest.fixture
def data(few_camvid):
    """Four small CamVid frames with their labels."""
    for file in few_camvid.glob("*/*"):
        how = Image.Resampling.NEAREST if file.parent.name == "valannot" else Image.Resampling.BOX
        save(Image.open(file).resize(TOP[::-1], how), Path("<b> d", file.parent.name, file.name))
    return Path("<b> d").absolute()


def deploy(*arguments):
    return command("deploy", "--device", "cpu", "--weights", *arguments)


def results(name="results.json"):
    return json.loads(Path("deploy", name).read_text())


def contents():
    return {file.name: file.read_bytes() for file in Path("deploy").glob("[!.]*")}


def test_the_largest_size_whose_tail_fits_on_both_sets_is_chosen(files, data, clock, capsys):
    def tail(size, seconds):  # the final images are timed for two seconds
        return 2 if size == (80, 104) or (size == (64, 80) and seconds == 2) else 1.1

    clock["tail"] = tail
    assert deploy(files["good"], "--data", data, "--max-latency", 9) == 0
    out, found = capsys.readouterr().out, results()
    assert {tuple(c["size"]): c["note"] for c in found["candidates"]} == {
        (96, 128): "too slow",
        (80, 104): "its median fits, but its p99 is 16.64 ms",
        (64, 80): "on the final images, its median fits, but its p99 is 10.24 ms",
        (48, 64): "",
    }
    assert [each["size"] for each in found["skipped_sizes"]] == [[40, 48], [32, 40]]
    assert found["chosen"]["file"] == "deploy/pidnet_s_48x64_fp32.onnx"
    assert len([*Path("deploy").rglob("*.onnx")]) == 4
    final = found["final"]
    assert (final["latency_ms"]["calls"], found["fidelity"]["agreement"]) == (300, 1)
    assert final["miou_drop"] > 5
    assert f"mIoU is {final['miou']:.2f}, a drop of {final['miou_drop']:.2f}" in out
    assert "WARNING: the choice is" in out
    texts = "limit, 9 ms", "Warning: the choice", "<b> d", "best.safetensors: onnxruntime"
    assert_sound_page("deploy/report.html", "PASS", *texts)
    assert Path("deploy/report.html").read_text().count('<path d="M') == 5


def test_when_nothing_fits_earlier_results_stay_whole(files, data, clock, capsys, monkeypatch):
    assert deploy(files["worse"], "--size", "96x128") == 0
    before, limits = contents(), ["--max-miou-drop", 3, "--max-class-drop", 20, "Sky=4"]
    arguments = [files["good"], "--data", data, *TWO_SIZES, *limits, "--threads", 1]
    capsys.readouterr()
    assert deploy(*arguments, "--max-latency", 8) == 1
    after, printed = contents(), capsys.readouterr().out.splitlines()[-1]
    failed = [after.pop(name) for name in ("failed_report.html", "failed_results.json")]
    assert after == before
    assert not any(str(Path.cwd().parent).encode() in text for text in failed)
    assert results("failed_results.json")["compress"]["command"].startswith(
        "pidnet-compress --weights best.safetensors --data '<b> d' --speedup 1.86 "
    )

    def parsed(**given):
        raise SystemExit(given)

    monkeypatch.setattr(compress_command, "compress", parsed)
    name, *words = shlex.split(printed)
    given = command(name.removeprefix("pidnet-"), *words)
    assert {key: value for key, value in given.items() if value} == {
        "weights": str(files["good"]),
        "data": str(data),
        "speedup": 1.86,  # 12.288 ms, its tail and the margin, over 8 ms
        "size": TOP,  # the smaller size is outside the limits
        "backend": "onnxruntime",
        "precision": "fp32",
        "device": "cpu",
        "threads": 1,
        "max_miou_drop": 3,
        "max_class_drop": {None: 20, "sky": 4},
        "folder": "deploy/compressed",
        "progress": True,
    }

    assert deploy(*arguments, "--max-latency", 50, "--min-miou", 99) == 1
    assert "pidnet-compress would not help" in capsys.readouterr().out
    assert deploy(*arguments, "--max-latency", 50) == 0
    assert not re.search("Making .*fp32|Measuring", capsys.readouterr().err)
    assert [name for name in contents() if "failed" in name] == []
    assert not Path("deploy/.staged").exists()
    with Segmenter(results()["chosen"]["file"], backend="onnxruntime") as segmenter:
        assert segmenter.card.weights == load_model(files["good"]).card.weights


def test_a_busy_failure_with_no_data_says_what_is_uncertain_and_missing(files, clock, capsys):
    clock["busy"] = True
    assert deploy(files["good"], "--size", "48x64", "--max-latency", 0.001) == 1
    out = capsys.readouterr().out
    assert "there are no labels, so it is agreement with best.safetensors at 48x64" in out
    assert "--data YOUR_IMAGES --speedup 100 " in out
    for text in (out, Path("deploy/report.html").read_text()):
        assert ("this verdict may be wrong" in text, "needs over 100x" in text) == (True, True)
    assert (results()["busy"], results()["kept_earlier"]) == (True, False)
    Settings(**dict.fromkeys(Settings.__annotations__) | {"speedup": 100, "minutes": 1, "seed": 0})


def test_an_engine_that_is_not_its_weights_never_wins(files, monkeypatch):
    def export(weights, path, **options):
        sound(weights, path, **options)
        if options["size"] == TOP:
            damage(path, path, lambda values: values * 1.5)

    sound = run.export_onnx
    monkeypatch.setattr(run, "export_onnx", export)
    result = run.deploy(files["good"], sizes=[TOP, (48, 64)], max_latency=99, device="cpu")
    small, broken = result.candidates
    assert broken.figures.agreement > small.figures.agreement
    assert broken.note.startswith("it is not a faithful copy of its weights")
    assert result.chosen is small


def test_several_weights_of_one_name(files, data, capsys):
    weights = [files[name] for name in ("worse", "good", "good", "reversed")]
    assert deploy(*weights, "--data", data) == 0
    found, names = results(), [f"best.safetensors #{n}" for n in (1, 2, 4)]
    worse, good, other = ({c["weights"]: c for c in found["candidates"]}[name] for name in names)
    assert [*found["weights"]] == names
    assert {c["file"] for c in found["candidates"]} == {*map(str, Path("deploy").glob("*.onnx"))}
    assert (worse["status"], found["baseline"]["weights"] in names[1:]) == ("outside", True)
    assert worse["figures"]["miou_drop"] > 5
    assert (other["figures"]["miou"], other["figures"]["agreement"]) == (
        pytest.approx(good["figures"]["miou"], abs=0.01),
        pytest.approx(1, abs=1e-3),
    )
    assert capsys.readouterr().out.count("best.safetensors #4: onnxruntime") >= 1

    result = run.deploy(weights[:2], data, sizes=[TOP], max_latency=8, device="cpu")
    assert (result.chosen.weights, result.final.against) == (names[0], names[1])
    assert result.final.baseline.miou == pytest.approx(found["final"]["miou"], abs=0.05)
    assert {*map(str, Path("deploy").glob("*.onnx"))} == {worse["file"], good["file"]}


def test_mistakes_are_refused_before_the_work(files, data, capsys):
    for limit in ("0", "-1", "nan", "inf"):
        assert "milliseconds" in refused(capsys, "deploy", "--max-latency", limit)
    assert "19 and 11 classes" in refused(capsys, "deploy", "--weights", "camvid", "random")
    for n, image in enumerate(sorted(data.glob("val/*"))):  # bare ids, which only one order fits
        save(np.arange(math.prod(TOP), dtype=np.uint8).reshape(TOP) % 4, f"own/masks/{n}.png")
        save(Image.open(image), f"own/images/{n}.png")
    both = "--weights", files["good"], files["reversed"]
    assert "cannot follow both" in refused(capsys, "deploy", *both, "--data", "own")
    with pytest.raises(PidnetError, match="1 to 16 weights"):
        run.deploy([])


def test_with_no_labels_the_first_weights_or_against_is_the_baseline(files):
    weights, options = [files["good"], files["worse"]], {"sizes": [TOP], "device": "cpu"}
    result = run.deploy(weights, max_latency=99, **options)
    assert result.chosen.weights == result.baseline.weights == "best.safetensors #1"
    result = run.deploy(weights, max_latency=99, against=files["worse"], **options)
    assert (result.chosen.weights, result.final.agreement > 0.999) == ("best.safetensors #2", True)
