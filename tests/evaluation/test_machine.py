from pathlib import Path

from pidnet_deploy.evaluation.machine import power_mode


def test_a_jetsons_power_mode_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert power_mode() is None
    Path("nvpmodel").write_text("#!/bin/sh\necho 'NV Power Mode: MAXN_SUPER'\necho 2\n")
    Path("nvpmodel").chmod(0o755)
    assert power_mode() == "MAXN_SUPER"
