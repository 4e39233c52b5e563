"""Nothing private gets out, nothing of the user's is overwritten, and no class is misnamed."""

import os
import shutil
import socket
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pidnet_deploy import PidnetError, Segmenter, build_engine, export_onnx, load_model, save_model
from pidnet_deploy.artifacts.classes import CAMVID, CITYSCAPES
from pidnet_deploy.artifacts.plan import how_to_rebuild
from pidnet_deploy.codegen.target import host
from pidnet_deploy.core.addresses import public_part
from pidnet_deploy.evaluation.bench import bench
from pidnet_deploy.imaging.scene import street_scene
from tests.support import PACKAGED_FILE, command, refused, save

SMALL = ["--size", "64x96"]


@pytest.fixture
def own_port():
    """A port that is ours, and refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize(
    "form",
    [
        "rtsp://admin:hunter2@{}/live?token=hunter2",
        " rtsp://admin:hunter2@{}/live ",
        "RTSP://admin:a@hunter2@{}/live",
        "rtsp://{}/live?user=me@hunter2",
        "rstp://admin:hunter2@{}/live",
        "rtsp:/admin:hunter2@{}/live",
        "rtsp//admin:hunter2@{}/live",
        "admin:hunter2@{}/live",
        "{}/live?token=hunter2",
        "https://admin:hunter2@{}/live",
    ],
)
def test_a_streams_secrets_are_never_printed(small_onnx, own_port, capsys, form):
    address, image = form.format(own_port), save(street_scene((8, 8)), "a.png")
    for line in (
        ["--engine", small_onnx, address],
        [image, "--engine", small_onnx, address],
        [f"--engine={address}", image],
    ):
        assert "hunter2" not in refused(capsys, "predict", *line).lower()


@given(st.text("@/?#:x", max_size=6), st.text("@/?#:x", max_size=6), st.booleans())
def test_only_the_host_or_nothing_is_shown(password, query, has_user):
    address = f"rtsp://{f'me:{password}s@' * has_user}camera:554/live?{query}s"
    assert public_part(address) in ("rtsp://camera:554", "(address not shown)")


def client_files(name):
    root = Path(name).resolve()
    for n in range(4):
        save(street_scene((64, 96), n), root / "photos" / f"{n}.png")
    return Path(shutil.copy(PACKAGED_FILE, root / "w.safetensors")), root / "photos"


def test_shipped_files_hold_no_path(untimed, first_int8):
    for client in ("acme", "other/acme two"):
        weights, photos = client_files(client)
        out = Path("shipped", Path(client).name.replace("acme", "x")).resolve()
        fp32, model = weights.with_name("fp32.onnx"), ["--weights", weights, *SMALL]
        assert command("export", *model, "-o", fp32) == 0
        assert command("export", *model, "-o", out / "q.onnx", "--int8", "--calib", photos) == 0
        assert command("build_engine", fp32, "-o", out / "m.plan") == 0
        assert (
            not host().supported or command("build_engine", fp32, "--cpu", "-o", out / "m.cpu") == 0
        )
        shutil.copy(fp32, out)
        save_model(load_model(weights), out / "copy.safetensors")
    for name in ("fp32.onnx", "q.onnx", "copy.safetensors"):
        assert Path("shipped/x", name).read_bytes() == (out / name).read_bytes()

    results = [
        "--json",
        out / "r.json",
        "--report",
        out / "r.html",
        "--save-baseline",
        out / "b.zip",
    ]
    assert command("bench", "--engine", fp32, "--data", photos, *results) == 0
    assert command("deploy", *model, "--data", photos, "--seconds", 0, "-o", out / "deploy") == 0
    ZipFile(out / "b.zip").extractall(out)
    for file in filter(Path.is_file, out.rglob("*")):
        data = file.read_bytes()
        assert (file, b"/acme" in data, os.fsencode(Path.cwd()) in data) == (file, False, False)


def test_the_weights_are_still_found_where_they_were_exported(untimed):
    weights, _ = client_files("acme")
    export_onnx(load_model(weights), "out/m.onnx", size=(64, 96))
    assert bench("out/m.onnx").passed
    plan = build_engine("out/m.onnx", "elsewhere/m.plan", precision="fp16")
    assert "out/m.onnx --fp16" in how_to_rebuild(plan.path, plan.card)


def test_an_older_files_path_is_used_and_not_passed_on(untimed, monkeypatch):
    weights, _ = client_files("acme")
    model = onnx.load(export_onnx(weights, "m.onnx", size=(64, 96)).path)
    [card] = model.metadata_props
    card.value = card.value.replace('"path":"w.safetensors"', f'"path":"{weights}"')
    onnx.save(model, "m.onnx")
    monkeypatch.setenv("PIDNET_CACHE", "empty")
    assert bench("m.onnx").card.weights.path == "w.safetensors"
    build_engine("m.onnx")
    assert "acme" not in Path("m.plan.json").read_text()


def test_classes_cannot_be_renamed_as_each_other(packaged_onnx, capsys):
    Path("sorted.txt").write_text("\n".join(sorted(name.upper() for name in CAMVID)))
    for line in (["export"], ["deploy"], ["bench", "--engine", packaged_onnx]):
        assert "their class 10" in refused(capsys, *line, "--classes", "sorted.txt")
    with pytest.raises(PidnetError, match="'road' as class 0"):
        Segmenter(packaged_onnx, classes=["road", *"abcdefghij"])
    assert load_model("camvid", classes=["Sky", *"abcdefghij"]).card.classes[0] == "Sky"


def test_a_list_without_the_background_or_with_a_void_class_renames_nothing():
    for names in ([*CAMVID][1:], [*CAMVID, "void"]):
        assert load_model("camvid", classes=names).card.classes == tuple(CAMVID)


def test_assumed_names_can_be_put_in_any_order():
    torch.save(load_model("random").state_dict(), "w.pt")
    with Segmenter("w.pt", classes=sorted(CITYSCAPES), device="cpu") as segmenter:
        assert segmenter.classes[0] == "bicycle"


def test_no_command_writes_over_a_file_that_it_was_not_told_to(small_onnx, capsys):
    for name in ("history.csv", "cfg.json"):
        Path(name).write_text("mine")
    assert "cfg.json" in refused(capsys, "build_engine", small_onnx, "-o", "cfg")
    assert "history.csv" in refused(capsys, "train", "--data", "d", "-o", ".")


@pytest.mark.parametrize("kind", [str, Path])
def test_the_library_does_not_repeat_an_address(small_onnx, own_port, kind):
    with Segmenter(small_onnx) as segmenter:
        for call in (segmenter.predict, Segmenter, load_model, build_engine):
            with pytest.raises(
                PidnetError, match=f"^rtsp://{own_port} is an address; pass a file$"
            ):
                call(kind(f"rtsp://admin:hunter2@{own_port}/live"))


def test_a_triton_repository_cannot_come_to_disagree_with_its_config(capsys):
    export = ["export", "--triton", "models", "--weights", "random"]
    Path("names.csv").write_text(
        "\n".join(["name", "grade #1", '"12"" pipe"', *"abcdefghijklmnopq"])
    )
    assert command(*export, *SMALL, "--classes", "names.csv") == 0
    plan, own = "models/pidnet_s/1/model.plan", "models/pidnet_s/1/model.onnx"
    for size, cause in (((64, 64), "at 64x96"), ((64, 96), "other classes")):
        other = export_onnx("random", "other.onnx", size=size, batch_size="dynamic").path
        assert cause in refused(capsys, "build_engine", other, "-o", plan)
    assert "batches of 1 to 8" in refused(capsys, "build_engine", own, "--min-shape", "2x64x96")
    assert command("build_engine", own) == 0
    shutil.copytree("models/pidnet_s/1", "models/pidnet_s/2")
    assert "another version" in refused(capsys, *export, *SMALL)


@pytest.mark.parametrize("size", [(1, 5), (64, 96)])
def test_an_overlay_never_shows_another_frame(small_onnx, size):
    with Segmenter(small_onnx) as segmenter:
        frame = street_scene(size).copy()
        result = segmenter.predict(frame)
        assert np.array_equal(result.overlay(0), frame)
        frame[...] = street_scene(size, 1)[:, ::-1]
        with pytest.raises(PidnetError, match="another frame"):
            result.overlay()
        assert result.colours().shape == frame.shape
