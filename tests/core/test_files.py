import os
from pathlib import Path

import pytest

from pidnet_deploy import PidnetError
from pidnet_deploy.core import cache
from pidnet_deploy.core.files import atomic_writer, read_bytes, write_bytes


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_interrupted_write_leaves_the_earlier_file_and_nothing_else(failure):
    def write():
        with atomic_writer(Path("f")) as file:
            file.write(b"half")
            raise failure

    write_bytes(Path("f"), b"earlier")
    with pytest.raises((KeyboardInterrupt, PidnetError)):
        write()
    assert (os.listdir(), Path("f").read_bytes()) == (["f"], b"earlier")


def test_an_oversized_file_is_refused_unread():
    with open("huge.pt", "wb") as file:
        file.truncate(2**33)
    with pytest.raises(PidnetError, match="limit"):
        read_bytes(Path("huge.pt"))


def test_the_store_ignores_damage_and_stays_bounded(monkeypatch):
    monkeypatch.setenv("PIDNET_CACHE", "cache")
    monkeypatch.setattr(cache, "MAX_STORE_BYTES", 250)
    entries = [cache.entry("test", n) for n in range(3)]
    for age, entry in enumerate(entries):
        cache.save(entry, bytes(100))
        os.utime(entry, (age, age))
    assert [cache.load(entry) for entry in entries] == [None, bytes(100), bytes(100)]
    entries[1].write_bytes(entries[1].read_bytes()[:-1])
    assert cache.load(entries[1]) is None
