"""The timer, and timings on a machine that other programs are using."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pidnet_deploy.evaluation import timing
from pidnet_deploy.evaluation.timing import LoadMeter
from tests.support import command


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/stat")
def test_other_programs_are_noticed():
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    others = [subprocess.Popen(spin, stdout=subprocess.PIPE) for _ in os.sched_getaffinity(0)]
    try:
        for other in others:
            other.stdout.readline()
        meter = LoadMeter()
        time.sleep(0.5)
        assert meter.busy()
    finally:
        for other in others:
            other.kill()
            other.communicate()


def fake_load(monkeypatch, answers):
    monkeypatch.setattr(timing, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(timing, "LoadMeter", type("Meter", (), {"busy": lambda _: next(answers)}))


@pytest.mark.parametrize(
    ("answers", "expected"),
    [([False], (1, False)), ([True, True, False, False], (2, False)), ([True] * 5, (1, True))],
)
def test_a_disturbed_timing_is_repeated_once_the_machine_is_idle(monkeypatch, answers, expected):
    fake_load(monkeypatch, iter(answers))
    assert timing.retry_if_busy(iter(range(1, 9)).__next__) == expected


def test_a_busy_timing_is_marked_and_not_reported_as_a_speed_up_or_reused(monkeypatch, capsys):
    arguments = ["--size", "64x96", "--device", "cpu", "--seconds", 0]
    with monkeypatch.context() as patch:
        fake_load(patch, iter(lambda: True, None))
        assert command("deploy", *arguments) == 0
    out, page = capsys.readouterr().out, Path("deploy/report.html").read_text()
    for text in (out, page):
        assert ("machine was busy" in text, "as fast as" in text) == (True, False)
    assert json.loads(Path("deploy/results.json").read_text())["final"]["speed_up"] is None

    assert command("deploy", *arguments) == 0
    out, err = capsys.readouterr()
    assert ("busy" in out, "as fast as" in out) == (False, True)
    assert ("Timing native" in err or "Timing openvino" in err, "Measuring" in err) == (True, False)


def test_the_calls_take_turns_and_each_is_timed_often_enough(monkeypatch):
    monkeypatch.setattr(timing, "_WARM_UP_SECONDS", 0)
    order = []
    latencies = timing.measure({n: lambda n=n: order.append(n) for n in "ab"}, 0, 10)
    assert ("".join(order), latencies["a"].calls, latencies["b"].calls) == ("aabb" * 5, 10, 10)


def test_a_stream_is_warmed_up_before_its_rate_is_taken():
    runs = []
    _, busy = timing.measure_fps(lambda frames: runs.append("".join(frames)), "ab", 5, warm_up=2)
    assert (runs, busy) == (["ab", "ababa"], False)
