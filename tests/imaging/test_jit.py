import runpy
import signal
import threading
from pathlib import Path

import pytest
from numba.core import event

SOURCE = """
from pidnet_deploy.imaging.jit import kernel

@kernel
def add(x):
    return x + 0x12345678
"""


@pytest.fixture
def load(monkeypatch):
    """Imports a kernel afresh, as a new process would."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setenv("PIDNET_CACHE", str(Path("store").absolute()))
    Path("adding.py").write_text(SOURCE)
    return lambda: runpy.run_path(str(Path("adding.py").absolute()), run_name=__name__)["add"]


def was_cached(add):
    assert add(1) == 0x12345679
    return bool(add.stats.cache_hits)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_file_is_compiled_again(load, suffix):
    assert not was_cached(load())
    [file] = Path().rglob(f"*.{suffix}")
    whole = file.read_bytes()
    # The last is still a valid pickle: of other machine code, or of another file's name.
    garbled = whole.replace(b"\x78\x56\x34\x12", b"\x00\x56\x34\x12").replace(b".1.nbc", b".2.nbc")
    for damaged in (b"", whole[: len(whole) // 2], garbled):
        file.write_bytes(damaged)
        assert not was_cached(load())
        assert was_cached(load())


def test_a_cache_that_cannot_be_written_gives_one_line(load, caplog):
    was_cached(load())
    for file in Path("__pycache__").iterdir():
        file.unlink()
        file.mkdir()
    assert not was_cached(load())
    [warning] = caplog.messages
    assert "set NUMBA_CACHE_DIR" in warning


def test_ctrl_c_does_not_reach_the_compiler(load, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    caught, passes = threading.Event(), []

    class Interrupter(event.Listener):
        def on_start(self, _):
            passes.append(threading.get_ident())
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            caught.wait(30)

        def on_end(self, _):
            pass

    add = load()
    with event.install_listener("numba:compile", Interrupter()):
        with pytest.raises(KeyboardInterrupt):
            add(1)
        caught.set()
        assert add(1) == 0x12345679
    assert len(passes) == 1  # the interrupted call's compilation went on
