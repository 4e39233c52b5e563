"""The package as users install it, outside the checkout."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pidnet_deploy import Segmenter
from pidnet_deploy.imaging.scene import street_scene
from tests.support import ROOT, command, save

PYTHON310 = os.environ.get("PIDNET_TEST_PYTHON310")


def run(*line, code=0):
    done = subprocess.run([*map(str, line)], capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def source():
    """A repository of the files that git would publish."""
    listed = run("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("source", name))
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init"), run(*git, "add", "."), run(*git, "commit", "--no-gpg-sign", "-m", "test")
    return Path("source").resolve()


@pytest.mark.no_gpu
@pytest.mark.skipif(not PYTHON310, reason="PIDNET_TEST_PYTHON310 is not set")
def test_a_light_install_from_a_git_url_on_python_3_10(source, packaged_onnx, few_camvid):
    run(PYTHON310, "-m", "venv", "light")
    run(
        "light/bin/pip",
        "install",
        "--no-compile",
        f"pidnet-deploy[cpu,rtx] @ git+file://localhost{source}",
    )
    shutil.rmtree(source)
    check = "import sys, importlib.util as u; print(sys.version_info[:2], u.find_spec('torch'))"
    assert run("light/bin/python", "-c", check) == "(3, 10) None\n"

    shutil.copy(packaged_onnx, "pidnet_s.onnx")
    image = save(street_scene((90, 120)), "street.png")
    with Segmenter(packaged_onnx) as segmenter:
        expected = segmenter.predict(image).mask
    for options in ([], ["--backend", "openvino"], ["--backend", "onnxruntime"]):
        run("light/bin/pidnet-predict", "--engine", "pidnet_s.onnx", image, "--overlay", *options)
        assert (np.asarray(Image.open("predictions/street.png")) == expected).mean() > 0.999
    assert "pidnet_s.plan" in run("light/bin/pidnet-build-engine", "--fp16")

    bench = ["--engine", "pidnet_s.onnx", "--data", few_camvid, "--seconds", "0"]
    assert command("bench", *bench, "--save-baseline", "base.zip") == 0
    assert "PASS" in run("light/bin/pidnet-bench", *bench, "--baseline", "base.zip", "--report")
    for name, *arguments in (["export"], ["deploy"], ["bench", *bench]):
        assert "[export]" in run(f"light/bin/pidnet-{name}", *arguments, code=2)
    assert "[train]" in run("light/bin/pidnet-train", "--data", few_camvid, code=2)


def test_the_main_job_from_a_wheel(source):
    pip = sys.executable, "-m", "pip"
    run(*pip, "wheel", "--no-deps", "-w", "dist", source)
    shutil.rmtree(source)
    run(sys.executable, "-m", "venv", "--without-pip", "whole")
    run(*pip, "--python", "whole/bin/python", "install", "--no-deps", *Path("dist").glob("*.whl"))
    # Its requirements come from this environment, whose own .pth files are not read that way.
    [packages] = Path("whole").glob("lib/*/site-packages")
    (packages / "requirements.pth").write_text(str(Path(find_spec("torch").origin).parents[1]))
    assert "whole" in run("whole/bin/python", "-c", "import pidnet_deploy as p; print(p.__file__)")
    assert "PASS" in run(
        "whole/bin/pidnet-deploy", "--size", "64x96", "--seconds", "0", "--device", "cpu"
    )
    assert Path("deploy/report.html").exists()
    for name in ("imaging/pipeline.ptx", "training/recipes/cityscapes.toml"):
        assert (packages / "pidnet_deploy" / name).exists()
