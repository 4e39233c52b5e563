from pathlib import Path

import pytest

from tests.support import refused


@pytest.mark.parametrize("name", ["report.html", "results.json"])
def test_a_users_own_report_is_kept(small_onnx, capsys, name):
    Path(name).write_text('{"passed": true}')
    assert f"overwrite {name}" in refused(capsys, "deploy", "-o", ".")
    assert f"overwrite {name}" in refused(capsys, "bench", "--engine", small_onnx, "--report", name)
