from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from pidnet_deploy import CheckError, PidnetError, Segmenter, export_onnx, load_model
from pidnet_deploy.imaging import reference
from pidnet_deploy.imaging.scene import street_scene
from tests.runtime import stride_four
from tests.support import CPU_BACKENDS, damage, python, save, torch_logits, torch_mask


@pytest.fixture(scope="module")
def segmenter(dynamic_onnx):
    with Segmenter(dynamic_onnx, device="cpu") as opened:
        yield opened


def red_and_blue(size):
    image = street_scene(size).copy()
    image[:, : size[1] // 3] = 255, 0, 0
    image[:, -size[1] // 3 :] = 0, 0, 255
    return image


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, "torch"])
def test_every_backend_gives_pytorchs_mask(trained, backend):
    model = load_model(trained)
    with Segmenter(trained, backend=backend, device="cpu") as opened:
        assert (opened.backend, opened.device, opened.precision) == (backend, "cpu", "fp32")
        # A constant image shows how padding is pooled, and a ramp how maps are resized.
        ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (129, 256, 3))
        flat = np.full((300, 200, 3), 200, np.uint8)
        for image in (red_and_blue((129, 256)), ramp, flat, flat[:1, :1]):
            expected = torch_mask(torch_logits(model, [image])[0], image.shape[:2])
            for mask in (
                opened.predict(image).mask,
                opened.predict(image[..., ::-1], bgr=True).mask,
            ):
                assert (mask.dtype, mask.shape) == (np.uint8, image.shape[:2])
                assert (mask == expected).mean() >= 0.9999


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_fixed_engine_resizes_and_decodes_at_the_images_size(small_onnx, backend):
    image = red_and_blue((134, 201))
    logits = torch_logits(load_model("random"), [reference.resize(image, (64, 96))])
    with Segmenter(small_onnx, backend=backend, device="cpu") as opened:
        assert (opened.predict(image).mask == torch_mask(logits[0], (134, 201))).mean() > 0.995


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_the_card_gives_the_stride_and_the_corner_alignment(backend):
    with Segmenter(stride_four.write("four.onnx"), backend=backend, device="cpu") as opened:
        image = street_scene(stride_four.SIZE)
        np.testing.assert_allclose(opened.logits(image), stride_four.network(image), atol=1e-3)
        for size in (stride_four.SIZE, (131, 77)):
            stride_four.assert_right(opened.predict(street_scene(size)).mask, street_scene(size))


def test_only_a_few_sizes_keep_their_memory(segmenter):
    for width in (*range(20, 30), 27):
        segmenter.predict(np.zeros((20, width, 3), np.uint8))
    kept = [size for size, _ in segmenter._pipeline.groups[0].sessions.idle]
    assert kept == [(20, 26), (20, 28), (20, 29), (20, 27)]


def test_each_form_of_an_image_gives_the_same_mask(segmenter):
    image = street_scene((50, 70))
    picture = Image.fromarray(image)
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    expected = segmenter.predict(image).mask
    for form in (
        picture,
        picture.convert("RGBA"),
        picture.convert("CMYK"),
        np.asfortranarray(image),
        np.dstack([image, image[..., :1]]),
        save(picture, "a.png"),
        "turned.png",
        np.frombuffer(image.tobytes(), np.uint8).reshape(image.shape),
        image[::-1].repeat(2, 1).copy()[::-1, ::2],
    ):
        np.testing.assert_array_equal(segmenter.predict(form).mask, expected)
    grey = image[..., 1]
    expected = segmenter.predict(np.dstack([grey] * 3)).mask
    for form in (grey, save(grey, "g.png"), save(grey.astype(np.uint16) * 257, "deep.png")):
        np.testing.assert_array_equal(segmenter.predict(form).mask, expected)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros((8, 8, 3), np.float32), "uint8"),
        (np.zeros((3, 8, 8), np.uint8), "transpose"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        (np.broadcast_to(np.uint8(0), (9000, 9000, 3)), "limit"),
        (None, "NoneType"),
        ("missing.png", "missing.png"),
        (__file__, "not an image"),
    ],
)
def test_bad_images(segmenter, image, cause):
    with pytest.raises(PidnetError, match=cause):
        segmenter.predict(image)


def test_the_overlay_keeps_the_images_channel_order(segmenter):
    image = street_scene((40, 60))
    result = segmenter.predict(image)
    colours = np.array(segmenter.card.palette)[result.mask]
    np.testing.assert_allclose(result.overlay(), (colours + image) / 2, atol=0.5)
    flipped = segmenter.predict(image[..., ::-1], bgr=True)
    np.testing.assert_array_equal(flipped.overlay()[..., ::-1], result.overlay())


def test_a_stream_is_in_order_although_its_source_reuses_one_array(segmenter):
    images = [street_scene((40, 60), seed) for seed in range(7)]

    def camera():
        frame = segmenter.buffer(40, 60)
        for image in images:
            frame[...] = image
            yield frame

    for image, result in zip(images, list(segmenter.stream(camera())), strict=True):
        np.testing.assert_array_equal(result.image, image)
        np.testing.assert_array_equal(result.mask, segmenter.predict(image).mask)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_fixed_batch_is_filled_and_a_bad_frame_loses_no_earlier_one(small_onnx, backend):
    images = [street_scene((50 + n, 60), n) for n in range(5)]
    batched = export_onnx("random", size=(64, 96), batch_size=3)
    results = []
    with Segmenter(batched, backend=backend) as opened, pytest.raises(PidnetError, match="None"):
        results.extend(opened.stream([*images, None]))
    with Segmenter(small_onnx) as single:
        for image, result in zip(images, results, strict=True):
            assert (result.mask == single.predict(image).mask).mean() > 0.999


def test_batches_of_mixed_sizes_and_threads_give_the_same_masks(segmenter):
    images = [street_scene((40, 60 + 9 * (n // 3)), n) for n in range(8)]
    expected = [segmenter.predict(image).mask for image in images]
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(segmenter.predict, images * 3))
    for result, mask in zip(segmenter.predict_batch(images) + threaded, expected * 4, strict=True):
        assert (result.mask == mask).mean() > 0.999


def test_a_closed_segmenter_says_so(small_onnx):
    with Segmenter(small_onnx) as opened:
        result = opened.predict(street_scene((8, 8)))
    assert result.overlay().shape == (8, 8, 3)
    with pytest.raises(PidnetError, match="closed"):
        opened.predict(result.image)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "torch"}, "not on torch"),
        ({"backend": "tensorrt"}, "pidnet-build-engine"),
        ({"backend": "tflite"}, "must be one of"),
        ({"backend": "openvino", "device": "cuda"}, "on a GPU"),
        ({"backend": "onnxruntime", "device": "cpu", "precision": "bf16"}, "as BF16"),
        ({"precision": "int8"}, "--calib"),
        ({"device": "tpu"}, "unknown device"),
        ({"threads": 0}, "threads"),
        ({"size": (8, 8)}, "fixed at 64x96"),
        pytest.param({"device": "cuda"}, "no NVIDIA GPU", marks=pytest.mark.no_gpu),
        pytest.param({"backend": "cuda"}, "no NVIDIA driver", marks=pytest.mark.no_gpu),
    ],
)
def test_a_request_that_cannot_be_met_is_an_error(small_onnx, options, cause):
    with pytest.raises(PidnetError, match=cause):
        Segmenter(small_onnx, **options)


def test_an_fp16_file_on_the_cpu_names_the_arithmetic_really_used():
    half = export_onnx("random", size=(64, 64), precision="fp16")
    with Segmenter(half, backend="onnxruntime", device="cpu") as opened:
        assert (opened.card.precision, opened.precision) == ("fp16", "fp32")
    with Segmenter(half, device="cpu") as opened:  # the fastest, unless a backend has real FP16
        assert opened.precision == "fp16" or opened.backend == CPU_BACKENDS[0]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_weights_that_give_nan_give_no_mask(small_onnx, backend):
    damage(small_onnx, "nan.onnx", lambda w: w * np.nan, "head.scores.conv.weight")
    with Segmenter("nan.onnx", backend=backend) as opened, pytest.raises(CheckError, match="NaN"):
        opened.predict(street_scene((64, 96)))


def test_onnx_files_that_are_not_ours_or_not_whole(small_onnx):
    model = onnx.load(small_onnx)
    card = model.metadata_props[-1]
    text = card.value
    for value, cause in (
        (text.replace("[64,96]", "[64,64]"), "does not describe"),
        (text.replace('"format_version":2', '"format_version":3'), "upgrade"),
        (text[:50], "damaged"),
    ):
        card.value = value
        onnx.save(model, "m.onnx")
        with pytest.raises(PidnetError, match=cause):
            Segmenter("m.onnx")
    del model.metadata_props[:]
    whole = small_onnx.read_bytes()
    for data, cause in (
        (model.SerializeToString(), "no card"),
        (whole[: len(whole) // 2], "cut off"),
        (b"", "empty"),
        (b"<html>", "not an ONNX file"),
    ):
        Path("m.onnx").write_bytes(data)
        with pytest.raises(PidnetError, match=cause):
            Segmenter("m.onnx")


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_running_an_onnx_file_needs_no_torch_and_prints_nothing(small_onnx, backend):
    code = f"""
import numpy, pidnet_deploy
with pidnet_deploy.Segmenter(sys.argv[1], backend="{backend}") as segmenter:
    assert segmenter.predict(numpy.zeros((9, 9, 3), "uint8")).mask.shape == (9, 9)
"""
    done = python(code, small_onnx, without=["torch", "safetensors", "cuda"])
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_missing_extra_is_named(small_onnx):
    code = "from pidnet_deploy.cli.export import main; sys.exit(main(['--weights', 'random']))"
    done = python(code, without=["torch"])
    assert (done.returncode, "[export]" in done.stderr) == (2, True)
    code = "import pidnet_deploy; pidnet_deploy.Segmenter(sys.argv[1], backend='openvino')"
    assert "[cpu]" in python(code, small_onnx, without=["openvino"]).stderr
