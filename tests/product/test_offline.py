"""Nothing reaches for the network: neither our code, nor a dependency's telemetry."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pidnet_deploy.core.errors import NO_TELEMETRY
from pidnet_deploy.imaging.scene import street_scene
from tests.support import record, save, street_labels

EVERYTHING = """
from pidnet_deploy.cli import deploy, predict, train
assert not deploy.main("--data d --size 184x240 --seconds 0 --max-miou-drop 100".split())
assert not predict.main("--engine camvid d/images clip.mp4 --overlay".split())
assert not train.main("--data d --weights camvid --epochs 1 --batch-size 2".split())
"""


def attempts(code):
    """Trace system calls, because native libraries and child processes pass Python's hooks by."""
    calls = "connect,sendto,sendmsg,sendmmsg"
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", "trace", "-e", f"trace={calls}"]
    refuse = ["-e", f"inject={calls}:error=EACCES"]
    done = subprocess.run(
        [*trace, *refuse, sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return [line for line in Path("trace").read_text().splitlines() if "AF_INET" in line]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_no_command_sends_anything_or_leaves_telemetry_files(monkeypatch):
    for name in (*NO_TELEMETRY, "CI", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    Path("home").mkdir()
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    for n in range(4):
        save(street_scene((64, 64), n), f"d/images/{n}.png")
        save(street_labels((64, 64)), f"d/masks/{n}.png")
    record("clip.mp4", 2)
    with socket.create_server(("127.0.0.1", 0)) as ours:
        assert attempts(f"import socket; socket.socket().connect_ex({ours.getsockname()})")
    assert attempts(EVERYTHING) == []
    assert [path for path in Path("home").rglob("*") if path.is_file()] == []
