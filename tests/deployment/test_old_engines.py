import shutil
from pathlib import Path
from types import SimpleNamespace

from pidnet_deploy import export_onnx
from pidnet_deploy.deployment.old_engines import note_unmeasured
from pidnet_deploy.imaging.scene import street_scene
from tests.support import command, refused, save

DEPLOY = ["--size", "64x96", "--seconds", 0]


def test_a_deploy_of_other_weights_leaves_no_outdated_engine(untimed, first_int8, capsys):
    for n in range(4):
        save(street_scene((64, 96), n), f"photos/{n}.png")
    assert command("deploy", *DEPLOY, "--calib", "photos") == 0
    own = export_onnx(path="deploy/pidnet_s_8x8_fp32.onnx", size=(8, 8)).path
    copy = Path(shutil.copy("deploy/pidnet_s_64x96_int8.onnx", "deploy/pidnet_keep.onnx"))
    assert command("deploy", *DEPLOY, "--weights", "random", "--device", "cpu") == 0
    assert {*Path("deploy").glob("pidnet_*")} == {
        own,
        copy,
        Path("deploy/pidnet_s_64x96_fp32.onnx"),
    }
    assert f"{own.name} holds other weights" in capsys.readouterr().out
    last = "deploy/pidnet_s_64x96_fp32.onnx"
    assert "may replace" in refused(capsys, "deploy", *DEPLOY, "--against", last)


def test_engines_are_recognised_by_a_cards_file_stem(small_onnx):
    for name in ("pidnet_s_8x8_fp32.onnx", "other_8x8_int8.onnx", "release_8x8_fp32.onnx"):
        shutil.copy(small_onnx, name)
    [note] = note_unmeasured(Path(), SimpleNamespace(file_stem="other"), built=[])
    assert note.endswith(": other_8x8_int8.onnx, pidnet_s_8x8_fp32.onnx")
