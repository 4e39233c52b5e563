"""Graph capture beside other threads. test_emulated_gpu.py also runs this file with no GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.runtime.gpu.driver import Memory, Stream, api, call, open_gpu
from pidnet_deploy.runtime.gpu.trt import library
from tests.runtime.gpu.conftest import EMULATED
from tests.runtime.gpu.test_pipeline import IMAGES, assert_as_on_the_cpu, download, upload

pytestmark = pytest.mark.gpu
cuda_only = pytest.mark.parametrize("open_on_gpu", ["cuda"], indirect=True)


def in_the_application(name, *arguments):
    """Call the driver from another thread, in the default capture mode. Return the result."""

    def work():
        call("cuCtxPushCurrent", open_gpu(0)._context)
        return getattr(api(), name)(*arguments)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@pytest.fixture
def as_captures_begin(monkeypatch):
    """Takes a backend's name, and a function to call just after each of its captures begins."""

    def install(backend, action):
        if backend == "cuda":
            owner, name = torch.cuda.CUDAGraph, "capture_begin"
        else:
            owner, name = api(), "cuStreamBeginCapture"
        begin = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (begin(*a, **k), action())[0])

    return install


def test_our_calls_leave_the_applications_capture_whole(open_on_gpu, small_onnx):
    gpu, frame = open_gpu(0), upload(IMAGES[0])
    with open_on_gpu(small_onnx) as segmenter, ThreadPoolExecutor(1) as thread:
        segmenter.predict(frame)
        with gpu.current():
            stream, memory = Stream(gpu), Memory(gpu, 256)
            mode = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL  # torch's default
            call("cuStreamBeginCapture", stream.handle, mode)
            try:
                call("cuMemsetD8Async", memory.address, 0, 256, stream.handle)
                for _ in range(40):  # enough for the masks' memory to be freed and allocated
                    mask = thread.submit(segmenter.predict, frame).result().mask
            finally:
                status, _ = api().cuStreamEndCapture(stream.handle)
    assert status.name == "CUDA_SUCCESS"
    assert_as_on_the_cpu(small_onnx, IMAGES[:1], [download(mask)])


@cuda_only
def test_starting_waits_for_no_whole_device(open_on_gpu, small_onnx):
    with open_gpu(0).current(), ThreadPoolExecutor(1) as thread:
        stream = Stream(open_gpu(0))
        mode = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", stream.handle, mode)
        try:
            thread.submit(lambda: open_on_gpu(small_onnx).predict(IMAGES[0])).result()
        finally:
            status, _ = api().cuStreamEndCapture(stream.handle)
    assert status.name == "CUDA_SUCCESS"


@pytest.mark.parametrize("open_on_gpu", ["tensorrt", "cuda"], indirect=True)
def test_a_broken_capture_is_logged_and_the_masks_are_right(
    open_on_gpu, small_onnx, as_captures_begin, caplog
):
    with open_on_gpu(small_onnx) as segmenter:
        if segmenter.card.plan and library(segmenter.card.plan.module).rtx:
            pytest.skip("TensorRT-RTX captures by itself")
        as_captures_begin(segmenter.backend, lambda: in_the_application("cuCtxSynchronize"))
        masks = [segmenter.predict(image).mask for image in IMAGES]
    assert caplog.text.count("runs without one") == 1
    caplog.clear()
    assert_as_on_the_cpu(small_onnx, IMAGES, masks)
    if segmenter.backend == "cuda" and not EMULATED:  # torch must not think itself in a capture
        assert torch.rand(2, device="cuda").isfinite().all()


@cuda_only
@pytest.mark.parametrize("step", [0, 30])
def test_an_error_inside_a_capture_is_the_one_reported(
    open_on_gpu, small_onnx, as_captures_begin, step
):
    with open_on_gpu(small_onnx) as segmenter:
        segmenter.predict(IMAGES[0])  # so that no tuning follows
    before = torch.cuda.current_stream().cuda_stream

    def fail(*unused):
        raise torch.OutOfMemoryError

    with open_on_gpu(small_onnx) as segmenter:
        failing = segmenter._pipeline.model.network.steps[step]
        as_captures_begin("cuda", lambda: vars(failing).update(run=fail, run_cudnn=fail))
        with pytest.raises(PidnetError, match="out of memory"):
            segmenter.predict(IMAGES[0])
        assert torch.cuda.current_stream().cuda_stream == before
    assert in_the_application("cuCtxSynchronize")[0].name == "CUDA_SUCCESS"  # no capture is left


@cuda_only
def test_other_threads_may_allocate_while_kernels_are_timed(
    open_on_gpu, small_onnx, as_captures_begin, monkeypatch, tmp_path
):
    monkeypatch.setenv("PIDNET_CACHE", str(tmp_path / "empty"))
    answers = []
    as_captures_begin("cuda", lambda: answers.append(in_the_application("cuMemAlloc", 256)))
    with open_on_gpu(small_onnx) as segmenter:
        segmenter.predict(IMAGES[0])
    assert len(answers) > 50
    assert {status.name for status, _ in answers} == {"CUDA_SUCCESS"}
    for _, address in answers:
        in_the_application("cuMemFree", address)


@cuda_only
def test_a_choice_among_kernels_that_were_not_all_timed_is_not_kept(
    open_on_gpu, small_onnx, as_captures_begin, monkeypatch, tmp_path
):
    monkeypatch.setenv("PIDNET_CACHE", str(tmp_path / "empty"))
    counts = []  # of the captures at each start

    def break_the_first():
        counts[-1] += 1
        if counts == [1]:
            in_the_application("cuCtxSynchronize")

    as_captures_begin("cuda", break_the_first)
    for _ in range(3):
        counts.append(0)
        with open_on_gpu(small_onnx) as segmenter:
            segmenter.predict(IMAGES[0])
    assert counts[0] > counts[1] > counts[2] == 1  # the first step is timed again, and then none
