import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from pidnet_deploy import (
    CheckError,
    PidnetError,
    Segmenter,
    build_engine,
    export_onnx,
    load_model,
    save_model,
    train,
)
from pidnet_deploy.artifacts.classes import CAMVID, CITYSCAPES
from pidnet_deploy.data.public_sets import CITYSCAPES_IDS
from pidnet_deploy.imaging import reference
from pidnet_deploy.training.recipe import NAMES, PACKAGED, LossSettings, Recipe, resolve_recipe
from pidnet_deploy.training.trainer import Trainer
from tests.support import CPU_BACKENDS, command, python, refused, save, torch_logits

COLOURS = np.array([[200, 40, 40], [40, 200, 40], [40, 40, 200]])
TRAIN = [sys.executable, "-m", "pidnet_deploy.cli.train"]


def sample(seed):
    """Three classes that their colours give away."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, 3, (2, 2)).repeat(32, 0).repeat(32, 1).astype(np.uint8)
    return (COLOURS[ids] + rng.integers(-30, 30, (64, 64, 3))).astype(np.uint8), ids


def data_set(
    image="d/images/{split}/{n}.png", mask="d/masks/{split}/{n}.png", write=lambda ids: ids
):
    for n, split in enumerate(["train"] * 5 + ["val"] * 2):
        pixels, ids = sample(n)
        save(pixels, image.format(split=split, n=n))
        save(write(ids), mask.format(split=split, n=n))
    return "d"


def weights(file):
    return safetensors.torch.load_file(file)


def test_five_images_of_three_classes_train_export_and_pass_the_bench(capsys):
    arguments = ["--data", data_set(), "--epochs", 30, "--batch-size", 2]
    assert command("train", "--variant", "s", *arguments) == 0
    run = Path("runs/pidnet_s")
    assert f"Next: pidnet-export --weights {run}/best.safetensors" in capsys.readouterr().out
    assert {"curves.svg", "samples.png", "last.safetensors"} < {*os.listdir(run)}
    scores = [
        float(row.split(",")[2] or 0) for row in (run / "history.csv").read_text().split()[1:]
    ]
    assert (len(scores), max(scores) > 40) == (30, True)

    assert command("export", "--weights", run / "best.safetensors") == 0
    assert "3 classes, 64x64" in capsys.readouterr().out
    bench = ["--engine", "pidnet_s.onnx", "--data", "d", "--seconds", 0, "--json", "r.json"]
    assert command("bench", *bench, "--device", "cpu") == 0
    assert json.loads(Path("r.json").read_text())["miou"] == pytest.approx(max(scores), abs=0.2)
    assert "already holds a run" in refused(capsys, "train", *arguments)
    assert "batch_size = 2, not 4" in refused(
        capsys, "train", *arguments, "--resume", "--batch-size", 4
    )


def test_a_killed_run_resumes_to_the_same_weights():
    options = {"epochs": 8, "batch_size": 2, "device": "cpu"}
    whole = train(data_set(), "whole", **options)
    line = [
        *TRAIN,
        "--data",
        "d",
        "--epochs",
        "8",
        "--batch-size",
        "2",
        "--device",
        "cpu",
        "-o",
        "cut",
    ]
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
        while not (
            Path("cut/history.csv").exists() and "\n2," in Path("cut/history.csv").read_text()
        ):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(PidnetError, match="another run"):
                train("d", "cut", resume=True, **options)
        finally:
            process.kill()
    assert train("d", "cut", resume=True, **options).score == whole.score
    torch.testing.assert_close(weights("cut/last.safetensors"), weights("whole/last.safetensors"))
    assert Path("cut/history.csv").read_text() == Path("whole/history.csv").read_text()
    assert not [*Path("cut").glob("*.partial")]


def test_muon_pasting_and_a_teacher_resume_to_the_same_weights(monkeypatch):
    transformers = pytest.importorskip("transformers")
    small = transformers.Dinov2Config(hidden_size=72, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(small).save_pretrained("teacher")
    recipe = Recipe(
        teacher="teacher",
        epochs=2,
        batch_size=2,
        paste=1,
        optimizer="muon",
        losses=LossSettings(overlap=1),
    )
    train(data_set(), "whole", recipe=recipe, device="cpu")
    step = Trainer.step

    def stopping(self, batch, number, steps):
        assert batch[3].shape == (2, 8, 8, 64)
        if number == 3:
            raise KeyboardInterrupt
        return step(self, batch, number, steps)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", stopping)
        with pytest.raises(KeyboardInterrupt):
            train("d", "cut", recipe=recipe, device="cpu")
    train("d", "cut", recipe=recipe, device="cpu", resume=True)
    torch.testing.assert_close(weights("cut/last.safetensors"), weights("whole/last.safetensors"))
    with pytest.raises(PidnetError, match="cannot load the teacher"):
        train("d", "other", recipe=Recipe(teacher="./d"))


def test_a_run_of_the_last_releases_cityscapes_recipe_resumes():
    text = (PACKAGED / "cityscapes.toml").read_text().replace("[1024, 1024]", "[64, 64]")
    Path("new.toml").write_text(text)
    Path("old.toml").write_text(re.sub(r"(?m)^(scales|padding|kept_per_images) .*", "", text))
    options = {"weights": "random", "batch_size": 2, "device": "cpu"}
    train(data_set(), "run", recipe="old.toml", epochs=1, **options)
    done = train("d", "run", recipe="new.toml", epochs=2, resume=True, **options)
    recipe = load_model(done.folder / "last.safetensors").card.recipe
    assert (recipe["epochs"], recipe["scales"], "padding" in recipe) == (2, [0.5, 2.0], False)


def test_cudnn_times_its_kernels_for_training_steps_only():
    seen = set()

    def note(module, inputs):
        if isinstance(module, torch.nn.Conv2d):
            seen.add((module.training, torch.backends.cudnn.benchmark))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        train(data_set(), epochs=1, batch_size=2, device="cpu")
    assert (seen, torch.backends.cudnn.benchmark) == ({(True, True), (False, False)}, False)


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(monkeypatch):
    step = Trainer.step

    def poisoned(self, batch, number, steps):
        if number == 3:
            next(self._model.parameters()).data.fill_(torch.nan)
        return step(self, batch, number, steps)

    monkeypatch.setattr(Trainer, "step", poisoned)
    with pytest.raises(CheckError, match="loss is nan at step 4"):
        train(data_set(), "run", epochs=5, batch_size=2)
    assert load_model("run/last.safetensors").card.recipe["epochs"] == 5


def test_a_run_leaves_no_thread_of_its_process_group():
    """One that is left can abort the process as Python ends."""
    code = """
import pathlib, torch
from pidnet_deploy.training.distributed import init_distributed
with init_distributed("cpu") as dist:
    torch.optim.SGD(dist.wrap_ddp(torch.nn.Linear(1, 1)).parameters())
names = [file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm")]
print([name for name in names if "gloo" in name])
"""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    group = place | {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with ThreadPoolExecutor(2) as pool:
        ranks = [os.environ | group | {"RANK": rank} for rank in "01"]
        done = [pool.submit(python, code, env=rank, timeout=120) for rank in ranks]
    assert [each.result().stdout for each in done] == ["[]\n"] * 2


def test_two_processes_share_a_run():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    Path("r.toml").write_text("[losses]\ndetail = 0\n")
    line = [*launcher, *TRAIN[1:], "--data", data_set(), "--batch-size", "4", "--device", "cpu"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    for more in (["--epochs", "2"], ["--epochs", "3", "--resume"]):
        done = subprocess.run(
            [*line, "--recipe", "r.toml", *more],
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("Wrote") == 1
    assert len(Path("runs/pidnet_s/history.csv").read_text().split()) == 4


@pytest.mark.parametrize(
    ("variant", "network", "losses"),
    [
        ("s-simple", {}, LossSettings(ohem=False)),
        (
            "s",
            {"lateral": "none", "fusion": "bag", "pyramid": "dappm", "widest_pool": False},
            LossSettings(0, 0, 0),
        ),
    ],
)
def test_an_ablation_is_recorded_and_exports_builds_and_runs(variant, network, losses):
    done = train(
        data_set(),
        variant=variant,
        recipe=Recipe(epochs=1, batch_size=2, network=network, losses=losses),
    )
    onnx = export_onnx(done)
    assert (onnx.card.variant, onnx.card.config | network) == (variant, onnx.card.config)
    assert onnx.card.recipe["losses"]["ohem"] == losses.ohem
    image = sample(0)[0]
    expected = torch_logits(load_model(done), [image])[0]
    for backend in CPU_BACKENDS:
        found = Segmenter(onnx, backend=backend, device="cpu").logits(image)
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())
    assert build_engine(onnx, precision="fp16").card.config == onnx.card.config


def pascal(masks, lists):
    data_set("d/JPEGImages/{n}.jpg", f"d/{masks}/{{n}}.png")
    save(sample(9)[0], "d/JPEGImages/unlabelled.jpg")
    Path(f"d/ImageSets/{lists}").mkdir(parents=True)
    Path(f"d/ImageSets/{lists}/train.txt").write_text("0\r\n1\r\n\r\n2\r\n3\r\n4")
    Path(f"d/ImageSets/{lists}/val.txt").write_text("5\n6\n")


def cityscapes():
    image = "d/leftImg8bit/{split}/ulm/{n}_leftImg8bit.png"
    data_set(image, "d/gtFine/{split}/ulm/{n}_gtFine_labelIds.png", lambda ids: ids + np.uint8(19))


def camvid_colours():
    palette = np.array([*CAMVID.values()], np.uint8)
    data_set(
        "d/{split}/0016E5_{n}.png", "d/{split}_labels/0016E5_{n}_L.png", lambda ids: palette[ids]
    )


@pytest.mark.parametrize(
    ("recipe", "layout", "first", "count"),
    [
        ("cityscapes", cityscapes, "road", 19),
        ("camvid", camvid_colours, "bicyclist", 11),
        (
            "camvid-segnet",
            lambda: data_set(
                "d/{split}/0016E5_{n}.png",
                "d/{split}annot/0016E5_{n}.png",
                lambda ids: np.uint8([0, 3, 11])[ids],
            ),
            "sky",
            11,
        ),
        (
            "pascal-context-59",
            lambda: pascal("SegmentationClassContext", "SegmentationContext"),
            "aeroplane",
            59,
        ),
        (
            "pascal-context-60",
            lambda: pascal("SegmentationClassContext", "SegmentationContext"),
            "background",
            60,
        ),
        (None, lambda: pascal("SegmentationClass", "Segmentation"), "0", 3),
        (
            None,
            lambda: data_set(
                "d/img_dir/{split}/{n}.png",
                "d/ann_dir/{split}/{n}.png",
                lambda ids: 255 * (ids % 2),
            ),
            "0",
            2,
        ),
        (None, lambda: data_set("d/images/{n}.png", "d/masks/{n}.png"), "0", 3),
    ],
)
def test_each_recipe_and_layout(recipe, layout, first, count):
    layout()
    text = (PACKAGED / f"{recipe}.toml").read_text() if recipe else "crop = [1, 1]"
    lines = ["crop = [64, 64]" if line.startswith("crop") else line for line in text.splitlines()]
    Path("r.toml").write_text("\ufeff" + "\r\n".join(lines), encoding="utf-8")
    card = load_model(train("d", recipe="r.toml", weights="random", epochs=1, batch_size=2)).card
    assert (card.classes[0], len(card.classes)) == (first, count)
    assert card.config["widest_pool"] is (count < 50)


def test_every_packaged_recipe_is_valid():
    optimisers = [resolve_recipe(name).optimizer for name in NAMES]
    assert sorted(optimisers) == ["muon"] * 2 + ["sgd"] * 6


@pytest.mark.parametrize(
    ("fault", "arguments", "cause"),
    [
        (lambda: os.remove("d/masks/train/3.png"), [], "3.png has no mask"),
        (lambda: save(np.zeros((9, 9), np.uint8), "d/masks/val/5.png"), [], "5.png is 9x9"),
        (lambda: Path("c").write_text("a\nb"), ["--classes", "c"], "has the id 2"),
        (lambda: save(sample(0)[0], "d/masks/train/0.png"), [], "0.png holds colours"),
        (lambda: save(sample(1)[0], "d/images/val/6.png"), [], "6.png is in both splits"),
        (lambda: Path("d/images/train/2.png").write_text("cut"), [], "2.png is not an image"),
        (lambda: Path("r").write_text("epoch = 3"), ["--recipe", "r"], "unknown field `epoch`"),
        (lambda: Path("r").write_text("epochs ="), ["--recipe", "r"], "recipe r"),
        (lambda: Path("r").write_text("network.stem = 3"), ["--recipe", "r"], "no `stem`"),
        (lambda: Path("r").write_text("network.fusion = 'x'"), ["--recipe", "r"], "`fusion`"),
        (lambda: None, ["--variant", "custom"], "pass its checkpoint"),
        (lambda: None, ["--recipe", "kitti"], "pascal-context-59"),
        (lambda: None, ["--batch-size", "1"], "batch_size"),
        (
            lambda: save_model(load_model("random"), "w"),
            ["--weights", "w", "--variant", "m"],
            "cannot start",
        ),
        pytest.param(lambda: None, ["--device", "cuda"], "no GPU 0", marks=pytest.mark.no_gpu),
    ],
)
def test_faults_are_named_before_anything_is_written(capsys, fault, arguments, cause):
    data_set()
    fault()
    assert cause in refused(capsys, "train", "--data", "d", *arguments)


def test_scales_flips_and_masks_for_cityscapes_test_server(dynamic_onnx, small_onnx, capsys):
    image = sample(0)[0]
    save(image, "d/leftImg8bit/test/ulm/ulm_0_0_leftImg8bit.png")
    common = ["--data", "d", "--seconds", 0, "--device", "cpu", "--scales", 0.5, 1.5, "--flip"]
    assert "--size dynamic" in refused(capsys, "bench", "--engine", small_onnx, *common)
    assert (
        command(
            "bench",
            "--engine",
            dynamic_onnx,
            *common,
            "--submission",
            "out",
            "--min-agreement",
            0.999,
        )
        == 0
    )

    model, total = load_model("random"), 0
    for side in (32, 96):
        pixels = reference.resize(image, (side, side))
        plain, mirrored = torch.tensor(torch_logits(model, [pixels, pixels[:, ::-1]]))
        both = torch.stack([plain, mirrored.flip(-1)])
        scores = torch.nn.functional.interpolate(both, 64, mode="bilinear", align_corners=True)
        total += scores.softmax(1).sum(0)
    assert model.card.classes == tuple(CITYSCAPES)
    written = np.asarray(Image.open("out/ulm_0_0_leftImg8bit.png"))
    assert (written == np.array(CITYSCAPES_IDS)[total.argmax(0)]).mean() > 0.999


def test_a_script_with_no_main_guard_trains_once_with_loader_processes():
    Path("script.py").write_text(
        "from pidnet_deploy import train\n"
        "from pidnet_deploy.training import batches\n"
        "batches.usable_cores = lambda: 6\n"
        "print('started')\n"
        f"train({data_set()!r}, epochs=1, batch_size=2)\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr
