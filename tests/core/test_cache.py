from pathlib import Path

from pidnet_deploy.core import cache


def test_a_damaged_entry_counts_as_missing():
    cache.save(entry := cache.entry("test", "damaged"), b"machine code")
    assert cache.load(entry) == b"machine code"
    whole = entry.read_bytes()
    for damaged in (b"", whole[:3], whole[:-1], b"M" + whole[1:]):
        entry.write_bytes(damaged)
        assert cache.load(entry) is None


def test_an_unwritable_cache_gives_one_line(monkeypatch, caplog):
    Path("file").touch()
    monkeypatch.setenv("PIDNET_CACHE", str(Path("file", "cache").absolute()))
    for key in range(3):
        cache.save(cache.entry("test", key), b"result")
    [warning] = caplog.messages
    assert "set PIDNET_CACHE" in warning
