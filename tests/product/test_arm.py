"""The light install and the C++ library on emulated Arm. `make test-arm` runs this, on Debian."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pidnet_deploy import Segmenter, export_onnx
from pidnet_deploy.imaging.scene import street_scene
from tests.imaging.frames import encode
from tests.product.test_cpp import call
from tests.support import ROOT, save

pytestmark = pytest.mark.skipif(not os.environ.get("PIDNET_TEST_ARM"), reason="run `make test-arm`")
PACKAGES = "python3-minimal", "libpython3-stdlib", "libstdc++6", "libgomp1", "libssl-dev"
# ONNX Runtime crashes on import unless this file describes an Arm processor.
CPUINFO = """processor\t: 0
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0b
CPU revision\t: 1

"""
IMAGE = street_scene((150, 170))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder with Debian's arm64 system, and the package with its `cpu` extra in /site."""
    root, apt = tmp_path_factory.mktemp("arm"), tmp_path_factory.mktemp("apt")
    for folder in ("lists", "archives"):
        (apt / folder / "partial").mkdir(parents=True)
    (apt / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Sandbox::User": "root",
        "Dir::State::Lists": apt / "lists",
        "Dir::State::status": apt / "status",
        "Dir::Cache": apt,
    }
    apt_get = "apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())
    call(*apt_get, "update")
    call(*apt_get, "install", "-y", "--download-only", "--no-install-recommends", *PACKAGES)
    for package in apt.glob("archives/*.deb"):
        call("dpkg", "-x", package, root)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc" / "cpuinfo").write_text(CPUINFO)

    pip = sys.executable, "-m", "pip"
    call(*pip, "wheel", "--no-deps", "-w", apt, ROOT)
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    platforms = [f"--platform=manylinux_2_{n}_aarch64" for n in range(17, 37)]
    platforms += ["--platform=manylinux2014_aarch64", f"--python-version={version}"]
    options = "--only-binary=:all:", "--no-compile", "--target", root / "site"
    call(*pip, "install", *options, *platforms, f"{next(apt.glob('*.whl'))}[cpu]")
    return root


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_onnx(
        "camvid-fast", tmp_path_factory.mktemp("model") / "m.onnx", size=(96, 128)
    ).path


def emulated(root, *line, **options):
    env = {"PYTHONPATH": root / "site", "PIDNET_CACHE": "cache", "HOME": os.getcwd()}
    qemu = shutil.which("qemu-aarch64"), "-cpu", "cortex-a76", "-L", root
    return call(*qemu, *line, env=env, **options)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_the_light_install_gives_the_same_mask(root, model, backend):
    program = root / "usr/bin/python3", root / "site/bin/pidnet-predict"
    options = "--engine", model, "--backend", backend, "--threads", 1, "--overlay"
    assert "FP32" in emulated(root, *program, save(IMAGE, "a.png"), *options)
    with Segmenter(model) as segmenter:
        result = segmenter.predict(IMAGE)
    assert (np.asarray(Image.open("predictions/a.png")) == result.mask).mean() > 0.999
    overlay = np.asarray(Image.open("predictions/a.overlay.jpg"), int)
    assert np.abs(overlay - result.overlay()).mean() < 5  # JPEG's loss


def test_the_cross_compiled_library_gives_the_same_areas(root, model):
    libraries = root / "usr/lib/aarch64-linux-gnu"
    includes = f"-idirafter {root}/usr/include/aarch64-linux-gnu"
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_C_COMPILER": "aarch64-linux-gnu-gcc",
        "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
        "CMAKE_CXX_FLAGS": f"-Werror {includes}",
        "CMAKE_EXE_LINKER_FLAGS": "-Wl,--allow-shlib-undefined",
        "CMAKE_PREFIX_PATH": (prefix := Path("prefix").absolute()),
        "OPENSSL_CRYPTO_LIBRARY": libraries / "libcrypto.so",
        "OpenVINO_DIR": root / "site/openvino/cmake",
        "PIDNET_OPENVINO": "ON",
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    for source, build in (("engines", "library"), ("engines/examples/c", "app")):
        call("cmake", "-S", ROOT / source, "-B", build, *options)
        call("cmake", "--build", build, "-j2")
        call("cmake", "--install", build, "--prefix", prefix)
    (frame := encode(IMAGE, "nv12")).tofile("frame")
    with Segmenter(model) as segmenter, open("frame", "rb") as file:
        expected = segmenter.predict(frame, format="nv12").areas()
        lines = emulated(root, "app/areas", model, *IMAGE.shape[:2], stdin=file).splitlines()
    found = {name: int(area) for name, area, _ in map(str.split, lines)}
    assert sum(abs(found.get(name, 0) - area) for name, area in expected.items()) < 25
