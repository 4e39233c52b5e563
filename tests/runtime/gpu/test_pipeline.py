"""The GPU pipeline. test_emulated_gpu.py also runs this file on machines with no GPU."""

import gc
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pidnet_deploy import CheckError, PidnetError, Segmenter, export_onnx
from pidnet_deploy.artifacts.plan import read_plan_card, write_plan
from pidnet_deploy.core.files import sha256
from pidnet_deploy.imaging import reference
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.runtime.base import PhaseTimer
from pidnet_deploy.runtime.gpu import allocator, trt
from pidnet_deploy.runtime.gpu.arrays import GpuArray, contiguous, gpu_image
from pidnet_deploy.runtime.gpu.driver import Memory, Stream, api, call, open_gpu
from pidnet_deploy.runtime.gpu.kernels import Kernels
from tests.imaging.frames import encode, frames
from tests.imaging.test_kernels import assert_best_class, seeds, sizes, small
from tests.runtime import stride_four
from tests.runtime.gpu.conftest import EMULATED
from tests.runtime.test_processes import in_forked_child
from tests.support import damage

pytestmark = pytest.mark.gpu


def upload(array):
    gpu = open_gpu(0)
    with gpu.current():
        memory = Memory(gpu, array.nbytes)
        call("cuMemcpyHtoDAsync", memory.address, array.ctypes.data, array.nbytes, 0)
        call("cuCtxSynchronize")
    return GpuArray(memory.address, array.shape, array.strides, memory)


def download(array, dtype=np.uint8):
    host = np.empty(array.shape, dtype)
    with open_gpu(0).current():
        call("cuCtxSynchronize")
        call("cuMemcpyDtoHAsync", host.ctypes.data, array.address, host.nbytes, 0)
        call("cuCtxSynchronize")
    return host


@pytest.fixture(scope="module")
def launcher():
    gpu = open_gpu(0)
    with gpu.current():
        return gpu, Kernels(gpu), Stream(gpu)


@given(frames(), sizes | st.none())
def test_the_preprocessing_kernel_gives_the_references_bytes(launcher, frame, size):
    gpu, kernels, stream = launcher
    placement = Placement.fit(frame.size, size)
    on_gpu = frame.with_planes(lambda plane: upload(np.array(plane)))
    out = upload(np.zeros((*placement.input, 3), np.uint8))
    with gpu.current():
        kernels.preprocess(stream, on_gpu, placement, out.address)
    assert np.array_equal(download(out), reference.preprocess(frame, placement))


@given(small, sizes, sizes, st.sampled_from([1, 11, 256]), st.booleans(), seeds)
def test_the_mask_kernel(launcher, source, size, whole, classes, aligned, rng):
    (gpu, kernels, stream), placement = launcher, Placement.fit(size, whole)
    logits = rng.normal(size=(classes, *source)).astype(np.float32)
    scores, flag = upload(logits), upload(np.zeros(1, np.int32))
    winners, out = upload(np.zeros(source, np.uint8)), upload(np.zeros(size, np.uint8))
    with gpu.current():
        kernels.winners(stream, scores.address, logits.shape, winners.address, flag.address)
        kernels.mask(
            stream, scores.address, winners.address, logits.shape, out.address, placement, aligned
        )
    assert_best_class(download(out), logits, aligned, placement)
    assert download(flag, np.int32) == 0


def assert_as_on_the_cpu(onnx, images, masks):
    with Segmenter(onnx, device="cpu") as cpu:
        for image, mask in zip(images, masks, strict=True):
            assert (mask == cpu.predict(image).mask).mean() > 0.995


IMAGES = [
    street_scene(size, n) for n, size in enumerate([(64, 96)] * 4 + [(99, 71), (40, 200)] * 2)
]


@pytest.mark.parametrize("output", ["mask", "probabilities"])
def test_a_plan_with_another_output_runs(build_engine, small_onnx, output):
    """Releases up to 0.2.0 built such plans by default."""
    with Segmenter(build_engine(small_onnx, "s.plan", output=output)) as gpu:
        assert (gpu.backend, gpu.card.output) == ("tensorrt", output)
        assert_as_on_the_cpu(small_onnx, IMAGES, [gpu.predict(image).mask for image in IMAGES])


@pytest.mark.parametrize("tile", [False, True])
def test_every_kind_of_frame_gives_the_cpus_results(open_on_gpu, small_onnx, tile):
    with (
        open_on_gpu(small_onnx, tile=tile) as gpu,
        Segmenter(small_onnx, device="cpu", tile=tile) as cpu,
    ):
        pairs = []
        for format in ("bgr", "nv12", "yuyv", "i420"):
            frame = encode(street_scene((70, 100)), format)
            options = {"format": format, "roi": (1, 3, 98, 61)}
            expected = cpu.predict(frame, **options)
            pairs += [(gpu.predict(x, **options), expected) for x in (frame, upload(frame))]
        smooth = (each.stream(IMAGES[:3], smooth=True) for each in (gpu, cpu))
        pairs += zip(*smooth, strict=True)
    for found, expected in pairs:
        assert isinstance(found.mask, GpuArray) == found.frame.on_gpu
        assert (np.asarray(found.mask) == expected.mask).mean() > 0.995
        assert sum(found.areas().values()) == expected.mask.size
        np.testing.assert_allclose(found.confidence, expected.confidence, atol=1e-3)


def test_results_that_are_kept_hold_little_gpu_memory(open_on_gpu, small_onnx):
    with open_on_gpu(small_onnx) as gpu:
        assert gpu.time_network(IMAGES[0], 2) > 0
        results = [*gpu.stream(IMAGES[:2] * 10)]
    assert [type(each.scores) is np.ndarray for each in results] == [False] * 16 + [True] * 4
    for each in (results[18], pickle.loads(pickle.dumps(results[0]))):
        np.testing.assert_allclose(each.logits, results[2].logits, atol=1e-4)


def test_the_masks_are_the_cpus_at_any_size(open_on_gpu, small_onnx):
    with open_on_gpu(small_onnx) as gpu:
        assert (gpu.device, gpu.precision) == ("cuda:0", "fp32")
        timer = PhaseTimer()
        results = [gpu.predict(image, timer=timer) for image in IMAGES]
        results += [gpu.predict(image[..., ::-1], bgr=True) for image in IMAGES]
        with ThreadPoolExecutor(3) as threads:
            results += threads.map(gpu.predict, IMAGES)
        _, logits, placement = gpu.logits_at(IMAGES[4], gpu.size)
        assert_best_class(results[4].mask, logits, True, placement)
    gc.collect()
    assert all(timer.seconds.values())
    assert_as_on_the_cpu(small_onnx, IMAGES * 3, [result.mask for result in results])


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("source", ["ordinary", "pinned", "gpu"])
def test_a_stream_whose_source_reuses_one_array(open_on_gpu, small_onnx, source, batch):
    images = [street_scene((64, 96), seed) for seed in range(8)]
    onnx = small_onnx if batch == 1 else export_onnx("random", size=(64, 96), batch_size=batch)

    def camera():
        frame = gpu.buffer(64, 96) if source == "pinned" else images[0].copy()
        on_gpu = upload(frame)
        for image in images:
            frame[...] = image
            with open_gpu(0).current():
                call("cuMemcpyHtoDAsync", on_gpu.address, image.ctypes.data, image.nbytes, 0)
            yield on_gpu if source == "gpu" else frame

    with open_on_gpu(onnx) as gpu:
        results = list(gpu.stream(camera()))
    masks = [download(result.mask) if source == "gpu" else result.mask for result in results]
    assert_as_on_the_cpu(small_onnx, images, masks)
    if source != "gpu":
        np.testing.assert_array_equal([result.image for result in results], images)


def test_gpu_arrays_may_have_any_strides(open_on_gpu, small_onnx):
    planes = upload(IMAGES[4].transpose(2, 0, 1).copy())
    permuted = GpuArray(planes.address, (99, 71, 3), (71, 1, 99 * 71), planes)
    with open_on_gpu(small_onnx) as gpu:
        mask = gpu.predict(permuted).mask
        with pytest.raises(PidnetError, match="permuted"):
            gpu.predict(contiguous(planes.address, (3, 99, 71), planes))
    assert mask.__cuda_array_interface__["shape"] == (99, 71)
    assert_as_on_the_cpu(small_onnx, IMAGES[4:5], [download(mask)])


def test_a_torch_subclass_is_read_after_its_streams_work(monkeypatch):
    class Frame(torch.Tensor):
        """As from torchvision or Kornia, whose module is not torch."""

        @property
        def __cuda_array_interface__(self):
            return {**pixels.__cuda_array_interface__, "stream": None}

    pixels = upload(IMAGES[0])
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=77))
    assert gpu_image(torch.empty(0).as_subclass(Frame), open_gpu(0), False).stream == 77


def test_masks_on_the_gpu_stay_whole_and_are_freed(open_on_gpu, small_onnx):
    frames = [upload(image) for image in IMAGES]
    with open_on_gpu(small_onnx) as gpu:
        kept, used = [gpu.predict(frame).mask for frame in frames], []
        for _ in range(3):
            for _ in range(16):
                gpu.predict(frames[0])
            used.append(open_gpu(0).used_bytes())
    assert used[2] <= used[1]
    assert_as_on_the_cpu(small_onnx, IMAGES, map(download, kept))


def test_a_dynamic_plan_takes_memory_for_the_shape_in_use(build_engine, dynamic_onnx):
    with Segmenter(build_engine(dynamic_onnx, "d.plan", max_shape=(1, 1088, 2048))) as gpu:
        gpu.predict(IMAGES[0])  # which also loads the kernels
        before = open_gpu(0).used_bytes()
        gpu.predict(IMAGES[4])
        assert open_gpu(0).used_bytes() - before < 64e6  # the largest shape needs far more


def test_idle_sessions_give_way_when_memory_runs_out(open_on_gpu, dynamic_onnx, monkeypatch):
    """The limit is set on our own allocations, because the GPU may be shared."""
    held, allocate = weakref.WeakSet(), Memory.__init__

    def limited(memory, gpu, size):
        if sum(other.size for other in held) + size > limit:
            size = 2**45
        allocate(memory, gpu, size)
        held.add(memory)

    limit, images = math.inf, [IMAGES[4][:, :width] for width in (71, 70, 69)]
    monkeypatch.setattr(Memory, "__init__", limited)
    with open_on_gpu(dynamic_onnx, max_shape=(1, 200, 200)) as gpu:
        gpu.predict(images[0])
        limit = 1.2 * sum(memory.size for memory in held)
        assert_as_on_the_cpu(dynamic_onnx, images, [gpu.predict(x).mask for x in images])
        with pytest.raises(PidnetError, match="out of memory"):
            gpu.predict(street_scene((200, 200)))
        assert_as_on_the_cpu(dynamic_onnx, images[:1], [gpu.predict(images[0]).mask])


def test_a_dynamic_plan_keeps_memory_flat_over_many_sizes(build_engine, dynamic_onnx):
    plan = build_engine(dynamic_onnx, "d.plan", min_shape=(1, 16, 16), max_shape=(3, 100, 200))
    with Segmenter(plan) as gpu:
        assert_as_on_the_cpu(dynamic_onnx, IMAGES, [r.mask for r in gpu.predict_batch(IMAGES)])
        used = []
        for _ in range(3):
            for width in range(60, 72):
                gpu.predict(IMAGES[0][:, :width])
            gc.collect()
            used.append(open_gpu(0).used_bytes())
        assert used[2] <= used[1]
        with pytest.raises(PidnetError, match="takes 16x16 to 100x200"):
            gpu.predict(street_scene((101, 50)))


def test_results_are_right_once_no_more_may_be_pinned(open_on_gpu, small_onnx, monkeypatch):
    monkeypatch.setattr(allocator, "_MOST_PINNED", 100_000)
    with open_on_gpu(small_onnx) as gpu:
        assert_as_on_the_cpu(
            small_onnx, IMAGES, [result.mask for result in list(gpu.stream(IMAGES))]
        )


def test_faults_get_one_clear_error(build_engine, small_onnx):
    plan = build_engine(small_onnx, "s.plan")
    with pytest.raises(PidnetError, match="there is no GPU 99"):
        Segmenter(plan, device="cuda:99")
    with open_gpu(0).current(), pytest.raises(PidnetError, match="out of memory"):
        Memory(open_gpu(0), 2**45)

    card, foreign = read_plan_card(plan, sha256(plan.read_bytes())), plan.read_bytes()[:4]
    write_plan(
        Path("other.plan"), foreign, replace(card, plan=replace(card.plan, sha256=sha256(foreign)))
    )
    with pytest.raises(PidnetError, match=r"(?s)cannot run other.plan.*built by.*build-engine"):
        Segmenter("other.plan")


def test_an_overflow_is_an_error(open_on_gpu, small_onnx):
    damage(small_onnx, "inf.onnx", lambda weight: 0 * weight + 3e38, "head.scores.conv.weight")
    with open_on_gpu("inf.onnx") as gpu, pytest.raises(CheckError):
        gpu.predict(IMAGES[0])


def test_a_driver_that_is_too_old_is_named(build_engine, small_onnx, monkeypatch):
    plan, installed = build_engine(small_onnx, "s.plan"), trt.library(trt.installed()[0])

    def null_runtime(logger):
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(installed.module, "Runtime", null_runtime)
    with pytest.raises(PidnetError, match=r"cannot start.*nvidia-smi"):
        Segmenter(plan)
    if not trt._has_wheel(f"{installed.name}_cu13"):
        pytest.skip("needs TensorRT's wheels for CUDA 13")
    monkeypatch.setattr(api(), "cuDriverGetVersion", lambda: (api().CUresult.CUDA_SUCCESS, 12060))
    with pytest.raises(PidnetError, match=r"for CUDA 13.*supports CUDA 12\.6.*-cu12\]"):
        Segmenter(plan)


def test_the_card_gives_the_stride_and_the_corner_alignment(build_engine):
    image = street_scene(stride_four.SIZE)
    with Segmenter(build_engine(stride_four.write("four.onnx"), "four.plan")) as gpu:
        np.testing.assert_allclose(gpu.logits(image), stride_four.network(image), atol=1e-3)
        masks = gpu.predict(image).mask, download(gpu.predict(upload(image)).mask)
    for mask in masks:
        stride_four.assert_right(mask, image)


def test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on(open_on_gpu, small_onnx):
    def child():
        for use in (
            lambda: gpu.predict(IMAGES[0]),
            lambda: gpu.predict_batch(IMAGES),
            lambda: gpu.buffer(8, 8),
            lambda: next(stream),
            lambda: pickle.loads(pickled),
        ):
            with pytest.raises(PidnetError, match=r"forked.*spawn"):
                use()
        gpu.close()

    with open_on_gpu(small_onnx) as gpu:
        pickled, stream = pickle.dumps(gpu), gpu.stream(IMAGES)
        first = next(stream)
        in_forked_child(child)
        assert_as_on_the_cpu(small_onnx, IMAGES, [result.mask for result in (first, *stream)])
    with pickle.loads(pickled) as copy:
        assert (copy.backend, copy.device, copy.precision) == (gpu.backend, "cuda:0", "fp32")
        np.testing.assert_array_equal(copy.predict(IMAGES[0]).mask, first.mask)


def test_closing_frees_the_memory_and_ends_a_half_read_stream(open_on_gpu, small_onnx):
    gc.collect()
    before = open_gpu(0).used_bytes()
    gpu = open_on_gpu(small_onnx)
    gpu.predict(IMAGES[0])
    next(stream := gpu.stream(IMAGES))
    gpu.close()
    with pytest.raises(PidnetError, match="closed"):
        list(stream)
    gc.collect()
    if EMULATED:  # a real GPU may be shared, and keeps its libraries' kernels loaded
        assert open_gpu(0).used_bytes() <= before
