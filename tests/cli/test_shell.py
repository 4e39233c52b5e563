import pytest

from pidnet_deploy.cli import shell
from pidnet_deploy.models.registry import preset_names
from tests.support import command, refused


@pytest.mark.parametrize("name", ["export", "bench", "deploy", "predict", "train"])
def test_help_lists_every_variant(name, capsys):
    assert command(name, "--help") == 0
    assert f"--variant {{{','.join(preset_names())}}}" in capsys.readouterr().out


def test_class_limits_merge_over_every_use_of_the_option():
    shell.add_gate_options(parser := shell.Parser(), "", "")
    parsed = parser.parse_args("--max-class-drop 5 car=1 --max-class-drop a=b=2".split())
    assert parsed.max_class_drop == {None: 5, "car": 1, "a=b": 2}


def test_bad_options_are_named(capsys):
    assert "HEIGHTxWIDTH or dynamic, not '3'" in refused(capsys, "export", "--size", "3")
    assert "--cpu takes only -o" in refused(capsys, "build_engine", "--cpu", "--sm", "86")
