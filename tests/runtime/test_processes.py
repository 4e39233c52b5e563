"""Forks, Ctrl-C, `close()` from another thread, and pickling, on every CPU backend."""

import copy
import itertools
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from pidnet_deploy import PidnetError, Segmenter
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging.scene import street_scene
from tests.runtime import stride_four
from tests.support import CPU_BACKENDS, PACKAGED_FILE, needs_native, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and uses interval timers")
IMAGES = [np.roll(street_scene((120, 160), seed), 40 * seed, 1) for seed in range(3)]
FORKS, ROUNDS = 3, 9
CALLS = (
    lambda segmenter: [segmenter.predict(image) for image in IMAGES],
    lambda segmenter: segmenter.predict_batch(IMAGES),
    lambda segmenter: list(segmenter.stream(IMAGES)),
)


@pytest.fixture(scope="module", params=[*CPU_BACKENDS, "torch"])
def segmenter(request):
    with Segmenter("camvid", backend=request.param, device="cpu", threads=2) as opened:
        yield opened


@pytest.fixture(scope="module")
def masks(segmenter):
    """The right masks. Each way of calling has also started its threads."""
    return [[result.mask for result in call(segmenter)] for call in CALLS][0]  # noqa: RUF015


def assert_right(results, masks):
    for result, mask in zip(results, masks, strict=True):
        assert (result.mask == mask).mean() > 0.9995


def in_forked_child(function, seconds=60):
    """Run a function in a child, where a deadlock fails the test and does not hang it."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(seconds)
    code = child.exitcode
    child.kill()
    assert code == 0


def test_every_call_works_in_a_forked_child(segmenter, masks):
    def child():
        assert_right([first, *half_read], masks)
        with copy.copy(segmenter) as reopened:
            assert_right(CALLS[0](reopened), masks)
        for call in CALLS:
            assert_right(call(segmenter), masks)
        segmenter.close()

    first = next(half_read := segmenter.stream(IMAGES))
    in_forked_child(child)
    assert_right([first, *half_read], masks)


def test_a_fork_just_after_another_segmenter_closed(segmenter, masks):
    with copy.copy(segmenter) as other:
        CALLS[2](other)
    in_forked_child(lambda: assert_right(CALLS[0](segmenter), masks))


def test_a_child_converts_a_checkpoint_after_its_parent_used_torch(tmp_path):
    code = """
import os, signal, torch, pidnet_deploy
torch.ones(2**22).exp()  # starts OpenMP's threads
if not os.fork():
    signal.alarm(60)
    print(pidnet_deploy.Segmenter("camvid", backend="onnxruntime").backend, flush=True)
    os._exit(0)
os.wait()
"""
    done = python(code, env=os.environ | {"PIDNET_CACHE": str(tmp_path)})
    assert done.stdout == "onnxruntime\n", done.stderr


def test_a_fork_while_another_thread_predicts(segmenter, masks):
    def keep_calling():
        for call in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(CALLS)):
            assert_right(call(segmenter), masks)

    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        calls = thread.submit(keep_calling)
        try:
            for call in itertools.islice(itertools.cycle(CALLS), FORKS):
                in_forked_child(lambda call=call: assert_right(call(segmenter), masks))
        finally:
            stop.set()
    calls.result()


def test_a_child_and_its_parent_exit_with_streams_half_read():
    code = """
import numpy, os, signal, pidnet_deploy
streams = []
for backend in ("openvino", "onnxruntime"):
    segmenter = pidnet_deploy.Segmenter(sys.argv[1], backend=backend, device="cpu", threads=2)
    streams.append(segmenter.stream(numpy.zeros((9, 64, 96, 3), "uint8")))
    next(streams[-1])
if os.fork():
    assert os.wait()[1] == 0
signal.alarm(30)
for stream in streams:
    next(stream)
"""
    done = python(code, stride_four.write("a.onnx"), env=os.environ | {"PYTHONWARNINGS": "ignore"})
    assert (done.returncode, done.stderr) == (0, "")


def test_masks_are_right_after_ctrl_c(segmenter, masks):
    """Half of the interrupts are followed at once by a second, which lands in the clean-up."""
    rng, armed = random.Random(0), []

    def interrupt(number, frame):
        if armed and frame.f_code.co_filename != __file__:
            armed.pop()
            raise KeyboardInterrupt

    def child():
        signal.signal(signal.SIGALRM, interrupt)
        sys.unraisablehook = lambda _: None  # an interrupt may land in a finalizer
        seconds, caught = 0.001, 0
        for call in itertools.islice(itertools.cycle(CALLS), ROUNDS):
            for _ in range(2):
                armed[:] = [True] * rng.randint(1, 2)
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, seconds), 5e-5)
                try:
                    call(segmenter)
                except KeyboardInterrupt:
                    caught += 1
                armed.clear()
                signal.setitimer(signal.ITIMER_REAL, 0)
            start = time.perf_counter()
            assert_right(rng.choice(CALLS)(segmenter), masks)
            seconds = (time.perf_counter() - start) / 2
        assert caught

    in_forked_child(child, 60 + ROUNDS)


def test_ctrl_c_after_two_openvino_models_are_closed_in_the_order_they_opened():
    def child():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for opened in [Segmenter(model, backend="openvino") for _ in range(2)]:
            opened.close()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    model = stride_four.write("a.onnx")
    in_forked_child(child)


@needs_native
def test_an_interrupted_calls_threads_keep_its_image_alive(small_onnx, monkeypatch):
    parts = []

    def interrupted(workers, part, most=None):
        parts.append(part)
        raise KeyboardInterrupt

    image = np.zeros((64, 96, 3), np.uint8)
    with Segmenter(small_onnx, backend="native") as opened, suppress(KeyboardInterrupt):
        monkeypatch.setattr(Workers, "run", interrupted)
        opened.predict(image)
    image = weakref.ref(image)
    assert image() is not None
    parts.clear()
    assert image() is None


def test_close_ends_the_calls_of_other_threads(segmenter, masks):
    opened, started = copy.copy(segmenter), threading.Barrier(len(CALLS) + 1, timeout=60)

    def keep_calling(call):
        call(opened)
        started.wait()
        while True:
            assert_right(call(opened), masks)

    next(half_read := opened.stream(IMAGES * 3))
    with ThreadPoolExecutor(len(CALLS)) as threads:
        calls = [threads.submit(keep_calling, call) for call in CALLS]
        try:
            started.wait()
        finally:
            opened.close()
    for call in (*(call.result for call in calls), lambda: list(half_read)):
        with pytest.raises(PidnetError, match="closed"):
            call()


def test_close_in_a_signal_handler_ends_a_stream():
    code = """
import signal, numpy, pidnet_deploy
frames = [numpy.zeros((120, 160, 3), numpy.uint8)] * 4
for attempt in range(12):
    segmenter = pidnet_deploy.Segmenter("camvid", device="cpu", threads=2)
    segmenter.predict(frames[0])
    signal.signal(signal.SIGALRM, lambda *_: segmenter.close())
    signal.setitimer(signal.ITIMER_REAL, 0.02 + attempt / 1000)
    try:
        while True:
            list(segmenter.stream(frames))
    except pidnet_deploy.PidnetError as error:
        print(error)
"""
    assert python(code, timeout=120).stdout == "this Segmenter is closed\n" * 12


def test_a_copy_has_the_same_options_in_another_folder():
    shutil.copy(PACKAGED_FILE, "w.safetensors")
    Path("names.txt").write_text("\n".join("abcdefghijk"))
    options = {"backend": "onnxruntime", "threads": 3, "size": (64, 96), "classes": "names.txt"}
    with Segmenter("w.safetensors", device="cpu", **options) as original:
        expected, pickled = original.predict(IMAGES[0]).mask, pickle.dumps(original)
        os.mkdir("other")
        os.chdir("other")
        with copy.deepcopy(original) as twin:
            assert (twin.backend, twin.threads, twin.size) == ("onnxruntime", 3, (64, 96))
            assert (twin.classes, twin.card) == (tuple("abcdefghijk"), original.card)
        np.testing.assert_array_equal(original.predict(IMAGES[0]).mask, expected)
    with pytest.raises(PidnetError, match="closed"):
        pickle.dumps(original)

    with multiprocessing.get_context("spawn").Pool(1) as pool, pickle.loads(pickled) as twin:
        np.testing.assert_array_equal(pool.apply(twin.predict, IMAGES[:1]).mask, expected)
    Path("../w.safetensors").write_bytes(PACKAGED_FILE.read_bytes()[:-1] + b"?")
    with pytest.raises(PidnetError, match=r"w\.safetensors has changed"):
        pickle.loads(pickled)
    Path("../w.safetensors").unlink()
    with pytest.raises(PidnetError, match="cannot read"):
        pickle.loads(pickled)
