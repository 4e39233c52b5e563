import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from pidnet_deploy import PidnetError, Segmenter
from pidnet_deploy.imaging.images import to_pixels
from pidnet_deploy.runtime.gpu.driver import open_gpu

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def frames(shared):
    return [to_pixels(file) for file in sorted((shared / "camvid" / "val").iterdir())[::12]]


@pytest.fixture(scope="module")
def exact(trained):
    with Segmenter(trained, backend="torch", device="cuda") as segmenter:
        yield lambda image: segmenter.predict(image).mask


@pytest.fixture(scope="module")
def fast(trained):
    with Segmenter(trained, backend="cuda") as segmenter:
        assert (segmenter.device, segmenter.precision) == ("cuda:0", "fp16")
        yield segmenter


def agreement(masks, images, exact):
    return np.mean([(mask == exact(x)).mean() for mask, x in zip(masks, images, strict=True)])


def test_fp16_agrees_with_pytorch_however_it_is_called(fast, exact, frames):
    with ThreadPoolExecutor(3) as pool:
        threaded = list(pool.map(fast.predict, frames))
    for results in (
        map(fast.predict, frames),
        fast.stream(frames),
        fast.predict_batch(frames),
        threaded,
    ):
        assert agreement([result.mask for result in results], frames, exact) >= 0.998
    odd = frames[0][:301, :457]
    assert agreement([fast.predict(odd).mask], [odd], exact) >= 0.998


@pytest.mark.parametrize(("precision", "least"), [(None, 0.9999), ("bf16", 0.995)])
def test_the_default_keeps_fp32_and_bf16_is_on_request(trained, exact, frames, precision, least):
    with Segmenter(trained, precision=precision) as segmenter:
        assert (segmenter.backend, segmenter.precision) == ("cuda", precision or "fp32")
        assert agreement([segmenter.predict(x).mask for x in frames], frames, exact) >= least


@pytest.mark.parametrize("library", ["torch", "cupy", "pycuda"])
def test_gpu_arrays_go_in_and_come_out(fast, frames, library):
    expected = fast.predict(frames[0]).mask
    if library == "torch":
        with torch.cuda.stream(torch.cuda.Stream()):
            planes = torch.tensor(frames[0]).permute(2, 0, 1).contiguous().cuda()
            mask = fast.predict(planes.permute(1, 2, 0)).mask
    elif library == "cupy":
        mask = fast.predict(pytest.importorskip("cupy").asarray(frames[0])).mask
    else:
        pytest.importorskip("pycuda.autoprimaryctx")
        mask = fast.predict(pytest.importorskip("pycuda.gpuarray").to_gpu(frames[0])).mask
    np.testing.assert_array_equal(torch.as_tensor(mask, device="cuda").cpu(), expected)


def test_memory_stays_flat_over_many_frames_and_many_sizes(fast, frames):
    def used_after(images):
        for _ in fast.stream(images):
            pass
        gc.collect()
        return open_gpu(0).used_bytes()

    before = used_after(frames * 10)
    assert used_after(itertools.islice(itertools.cycle(frames), 10_000)) <= before + 2**23
    before = used_after(frames[0][:, :width] for width in range(479, 459, -1))
    assert used_after(frames[0][:, :width] for width in range(459, 419, -1)) <= before + 2**25


def test_running_out_of_memory_is_one_clear_error(fast, frames):
    torch.cuda.set_per_process_memory_fraction(1e-4)
    try:
        with pytest.raises(PidnetError, match="out of memory"):
            fast.predict(np.tile(frames[0], (2, 1, 1))[:361])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert fast.predict(frames[0]).mask.shape == (360, 480)
