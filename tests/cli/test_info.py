import json
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from pidnet_deploy import build_cpu_engine
from pidnet_deploy.compression.pruning import variant_footprint
from pidnet_deploy.core.files import sha256
from pidnet_deploy.core.version import VERSION
from pidnet_deploy.models.registry import find_variant, preset_names
from tests.support import ROOT, command, needs_native, python, refused


def info(*arguments):
    assert command("info", *arguments, "--json", "info.json") == 0
    return json.loads(Path("info.json").read_text())


def test_the_counts_are_those_of_the_authors_network(capsys):
    found = info("random")
    assert (found["parameters"], round(found["multiply_adds"] / 1e9, 1)) == (7_625_715, 47.2)
    assert "7.63M parameters" in capsys.readouterr().out
    assert round(info("random", "--variant", "ddrnet-23-slim")["parameters"] / 1e6, 1) == 5.7


@needs_native
def test_every_kind_of_engine_is_described_with_no_gpu(small_onnx, small_plan):
    cpu = build_cpu_engine(small_onnx, "a.cpu", cpu_target="znver4").path
    for file, needs in ((small_onnx, "opset 18"), (small_plan, "tensorrt"), (cpu, "avx512f")):
        found = info(file)
        assert (found["sha256"], found["card"]["size"]) == (sha256(file.read_bytes()), [64, 96])
        assert needs in found["needs"]
        assert found["parameters"] == 7_625_715


@pytest.mark.parametrize(
    ("options", "file", "kind"),
    [
        (["--format", "plain-onnx"], "pidnet_custom.plain.onnx", "plain ONNX file"),
        (["--format", "torchscript"], "pidnet_custom.torchscript", "TorchScript file"),
        (["--format", "ncnn"], "pidnet_custom.param", "ncnn file"),
        (["--deepstream", "d"], "d/pidnet_custom.onnx", "ONNX file for DeepStream"),
    ],
)
def test_files_for_other_runtimes(options, file, kind):
    assert command("export", "--weights", "camvid-fast", "--size", "64x64", *options) == 0
    found = info(file)
    assert (found["kind"], found["card"]["weights"]["name"]) == (kind, "camvid-fast")
    assert found["parameters"] == info("camvid-fast")["parameters"]


def test_a_light_install_gets_all_but_the_counts(small_onnx):
    code = "from pidnet_deploy.cli.info import main; sys.exit(main())"
    done = python(code, small_onnx, without=["torch"])
    assert (done.returncode, "PIDNet-S" in done.stdout, "need torch" in done.stdout) == (
        0,
        True,
        True,
    )


def test_another_file_is_refused(capsys, small_onnx):
    Path("notes.txt").write_text("a note")
    assert "notes.txt" in refused(capsys, "info", "notes.txt")
    assert "overwrite" in refused(capsys, "info", small_onnx, "--json", small_onnx)


@pytest.mark.parametrize("file", sorted((ROOT / "pidnet_deploy" / "cli").glob("[a-z]*.py")))
def test_every_command_gives_its_version(capsys, file):
    if file.stem != "shell":
        assert command(file.stem, "--version") == 0
        assert capsys.readouterr().out.endswith(f" {VERSION}\n")


def test_the_documented_counts():
    def counts(variant):
        found = variant_footprint(variant, 19, (1024, 2048))
        return f"{found.parameters / 1e6:.2f}M", f"{found.multiply_adds / 1e9:.1f}"

    page = (ROOT / "docs" / "networks.md").read_text()
    rows = re.findall(r"\| `([\w-]+)`.*?\| (\S+M) \| (\S+) \|", page)
    assert {row[0]: row[1:] for row in rows} == {n: counts(find_variant(n)) for n in preset_names()}
    m, deeper = find_variant("m"), find_variant("l").config
    config = replace(m.config, context3=deeper.context3, context4=deeper.context4)
    assert " and ".join(counts(m._replace(config=config))) in page
