"""`pidnet-compress` from end to end. Time and latency are simulated, so that runs repeat."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from pidnet_deploy import Segmenter, compress, load_model, save_model, train
from pidnet_deploy.compression import judge, pruning
from pidnet_deploy.compression.state import Clock, CompressFolder
from pidnet_deploy.evaluation.timing import Latency
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models import registry
from pidnet_deploy.models.config import Config, Width
from pidnet_deploy.models.layers import ConvBn
from pidnet_deploy.training.recipe import Recipe
from tests.models.test_registry import Tiny, TinyArchitecture, TinyConfig
from tests.support import assert_sound_page, command, refused, save

SIZE = 64, 64
QUICK = {"backend": "torch", "device": "cpu"}
OPTIONS = ["--backend", "torch", "--device", "cpu", "-o", "run"]


class WideConfig(Config, frozen=True):
    first: Width
    width: Width


class WideArchitecture(TinyArchitecture):
    """Not PIDNet, and with a config that holds every width."""

    config_type, presets = WideConfig, {"t64": WideConfig(64, 64)}

    def build(self, config, classes, auxiliary):
        model = Tiny(TinyConfig(config.width), classes)
        model.half_size = ConvBn(3, config.first, 3, 2, relu=True)
        model.quarter = ConvBn(config.first, config.width, 3, 2, relu=True)
        return model

    def read_config(self, state, foreign):
        return WideConfig(len(state["half_size.conv.weight"]), len(state["eighth.conv.weight"]))


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """A binary task: its weights, its labelled data and its images alone."""
    root = tmp_path_factory.mktemp("task")
    for n in range(12):
        split = "train" if n < 8 else "val"
        save(image := street_scene(SIZE, n), root / f"d/images/{split}/{n}.png")
        save((image[..., 2] > 150).astype(np.uint8), root / f"d/masks/{split}/{n}.png")
        save(image, root / f"photos/{n}.png")
    registry.ARCHITECTURES.append(architecture := WideArchitecture())
    recipe = Recipe(epochs=25, batch_size=4, learning_rate=0.01, scales=(1, 1))
    done = train(root / "d", root / "first", variant="t64", recipe=recipe, device="cpu")
    yield done.best, root / "d", root / "photos"
    registry.ARCHITECTURES.remove(architecture)


@pytest.fixture(autouse=True)
def _simulated(monkeypatch):
    """Time passes only when the clock is read, and latency follows the multiply-adds."""

    def start(clock, started, earlier_seconds):
        clock.ticks = itertools.count(earlier_seconds, 0.25)

    def time_predict(runners, images, seconds):
        sizes = (pruning.footprint(load_model(runner.model), SIZE) for runner in runners)
        return [Latency.of([0.002 + size.multiply_adds * 1e-9]) for size in sizes]

    monkeypatch.setattr(Clock, "__init__", start)
    monkeypatch.setattr(Clock, "__call__", lambda clock: next(clock.ticks))
    monkeypatch.setattr(judge, "time_predict", time_predict)


def test_a_speed_up_with_no_labels(task, capsys):
    weights, data, photos = task
    line = ["--weights", weights, "--data", photos, "--speedup", 1.5, "--minutes", 0.5, *OPTIONS]
    assert command("compress", *line) == 0
    assert "Next: pidnet-deploy --weights run/best.safetensors" in capsys.readouterr().out
    result = json.loads(Path("run/results.json").read_text())
    assert (result["speedup"] >= 1.5, result["minutes"] <= 0.5) == (True, True)
    assert result["data"]["Judged on"] == "photos, split held out: 1 image, with no labels"
    assert str(data.parent) not in Path("run/results.json").read_text()
    assert_sound_page("run/report.html", "PASS", "Each layer's width", "quarter", pictures=0)

    image = street_scene(SIZE, 50)
    before, after = (
        Segmenter(w, **QUICK).predict(image) for w in (weights, "run/best.safetensors")
    )
    assert (before.mask == after.mask).mean() > 0.95
    config = load_model("run/best.safetensors").card.config
    tuned = train(data, weights="run/best.safetensors", epochs=1, batch_size=4, device="cpu")
    assert load_model(tuned).card.config == config != {"first": 64, "width": 64}
    assert "already holds a run" in refused(capsys, "compress", *line)


def test_a_speed_up_that_is_out_of_reach_keeps_the_best_and_exits_1(task, capsys):
    line = ["--weights", task[0], "--data", task[1], "--speedup", 50, "--minutes", 0.1]
    assert command("compress", *line, *OPTIONS) == 1
    assert "and 50x was asked for" in capsys.readouterr().out
    assert load_model("run/best.safetensors").card.config == {"first": 16, "width": 16}


def test_the_search_keeps_the_fastest_inside_the_budget(task):
    result = compress(*task[:2], max_miou_drop=20, minutes=0.5, **QUICK)
    assert (result.passed, os.fspath(result)) == (True, "runs/tiny_t64_compressed/best.safetensors")
    assert result.speedup == max(trial.speedup for trial in result.trials) > 3
    assert {*pruning.conv_widths(load_model(result)).items()} == {
        *result.best.footprint.widths.items()
    }


def test_a_cut_that_goes_too_far_is_made_again(task, monkeypatch):
    def time_predict(runners, images, seconds):  # falls faster than the estimate expects
        sizes = (pruning.footprint(load_model(runner.model), SIZE) for runner in runners)
        return [Latency.of([(size.multiply_adds * 1e-7) ** 2]) for size in sizes]

    monkeypatch.setattr(judge, "time_predict", time_predict)
    first, *_, last = compress(*task[:2], speedup=2, minutes=0.4, **QUICK).trials
    assert first.speedup > last.speedup >= 2
    assert last.recovered


def test_descendants_of_the_packaged_weights_keep_their_notice(task):
    model = load_model(task[0])
    model.card = replace(model.card, recipe={"weights": "camvid"})
    save_model(model, "child.safetensors")
    small = compress("child.safetensors", task[2], speedup=2, minutes=0.01, **QUICK)
    assert "no recovery" in " ".join(small.notes)
    tuned = train(task[1], weights=small, epochs=1, batch_size=4, device="cpu")
    assert "non-commercial" in load_model(tuned).card.notice()
    assert load_model(task[0]).card.notice() is None


def test_a_pruned_network_trains_further_in_its_shape(task, capsys):
    first = compress(*task[:2], "first", speedup=2, minutes=0.1, **QUICK)
    further = compress(*task[:2], "run", speedup=2, minutes=0.2, start_from=first, **QUICK)
    start, end = further.trials
    assert start.comparison.miou == first.best.comparison.miou <= further.best.comparison.miou
    assert start.footprint.widths == end.footprint.widths == first.best.footprint.widths
    assert further.images_seen > 0

    line = ["--weights", task[0], "--data", task[1], "--speedup", 2, *OPTIONS]
    assert "another --start-from" in refused(capsys, "compress", *line, "--resume")
    line += ["-o", "other", "--start-from"]
    assert "differ in their architecture" in refused(capsys, "compress", *line, "camvid-fast")
    assert "it is larger" in refused(capsys, "compress", *line, task[0], "--weights", first.file)
    assert "pass first/best.safetensors" in refused(capsys, "compress", *line, "first")

    options = QUICK | {"speedup": 2, "start_from": first}
    hurried = compress(*task[:2], "hurried", minutes=0.01, **options)
    assert "no time was left to train" in " ".join(hurried.notes)
    minutes = hurried.minutes + 0.2
    assert compress(*task[:2], "hurried", minutes=minutes, resume=True, **options).images_seen


def test_the_limit_on_a_class_is_checked(task):
    result = compress(*task[:2], speedup=4, min_miou=99.9, max_class_drop=0, minutes=0.1, **QUICK)
    assert not result.passed
    assert "must be at least 99.9" in " ".join(result.failures)
    assert "(limit 0)" in " ".join(result.failures)


@pytest.mark.parametrize("saves", [1, 5])
def test_a_killed_run_resumes(task, saves, monkeypatch, capsys):
    line = ["--weights", task[0], "--data", task[1], "--speedup", 2, "--min-miou", 50, *OPTIONS]
    line += ["--max-miou-drop", 30]
    write, count = CompressFolder.write_state, itertools.count(1)

    def write_and_die(*arguments):
        write(*arguments)
        if next(count) == saves:
            raise KeyboardInterrupt

    monkeypatch.setattr(CompressFolder, "write_state", write_and_die)
    monkeypatch.setattr("pidnet_deploy.compression.recovery.TimedLoop.seconds_between_saves", 0)
    assert command("compress", *line, "--minutes", 0.3) == 130
    assert "another --speedup" in refused(capsys, "compress", *line, "--resume", "--speedup", 3)
    assert command("compress", *line, "--resume") == 0
    first = json.loads(Path("run/results.json").read_text())
    assert 0.25 < first["minutes"] < 0.32
    widths = pruning.conv_widths(load_model("run/best.safetensors"))
    assert widths == first["best"]["footprint"]["widths"]

    assert command("compress", *line, "--resume", "--minutes", 0.4, "--min-miou", 40) == 0
    assert not [*Path("run").glob(".pidnet-trials-*")]
    longer = json.loads(Path("run/results.json").read_text())
    assert (longer["trials"][:-1], longer["best"]["footprint"]["widths"]) == (
        first["trials"],
        widths,
    )
    assert longer["images_seen"] > first["images_seen"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--speedup", 1], "--speedup is a ratio above 1"),
        (["--speedup", "nan"], "--speedup is a ratio above 1"),
        (["--minutes", 0], "--minutes must be above 0"),
        (["--max-miou-drop", 1], "use --min-agreement"),
        (["--weights", "random"], "random weights have no accuracy"),
        (["-o", "mine"], "would overwrite mine/report.html"),
    ],
)
def test_bad_input_is_refused(task, options, message, capsys):
    Path("mine").mkdir()
    Path("mine/report.html").write_text("my own")
    line = ["--weights", task[0], "--data", task[2], *OPTIONS, *options]
    assert message in refused(capsys, "compress", *line)


def test_masks_are_not_taken_for_photos(task, capsys):
    line = ["--weights", task[0], "--data", task[1] / "masks" / "train", *OPTIONS]
    assert "holds masks of class ids" in refused(capsys, "compress", *line)


def test_two_processes_share_a_run(task):
    model = load_model("camvid")
    graph = pruning.trace_channels(model, SIZE)  # a narrow PIDNet, which is quick to train
    scores = {g: torch.ones(width) for g, width in graph.widths.items() if g not in graph.fixed}
    plan = pruning.Plan(graph.widths | dict.fromkeys(scores, 32))
    save_model(pruning.prune(model, graph, scores, plan)[0], "w.safetensors")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    line = ["--weights", "w.safetensors", "--data", task[2], "--size", "64x64", "--speedup", "100"]
    done = subprocess.run(
        [*launcher, "-m", "pidnet_deploy.cli.compress", *line, "--minutes", "0.1", *OPTIONS],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.stdout.count("FAIL: it is"), done.stdout.count("Wrote")) == (1, 1), done.stderr
    assert load_model("run/best.safetensors").card.config["stem"] == [16, 16]
