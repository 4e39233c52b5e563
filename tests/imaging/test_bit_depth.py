import io
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from pidnet_deploy import PidnetError, Segmenter
from pidnet_deploy.imaging.images import to_pixels
from pidnet_deploy.imaging.scene import street_scene
from tests.support import command, refused, save, street_labels

SCENE = street_scene((24, 32))
RAW = [cv2.IMWRITE_TIFF_COMPRESSION, 1]


def widened(image, bits):
    noise = np.random.default_rng(0).integers(0, 2 ** (bits - 8), image.shape)
    return (image.astype(np.uint16) << (bits - 8) | noise).astype(np.uint16)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize(
    ("name", "channels", "options"),
    [
        *((name, n, []) for name in ("a.png", "a.tif") for n in (1, 3, 4)),
        *(("a.tif", n, RAW) for n in (1, 3)),
        ("a.pgm", 1, []),
        ("a.ppm", 3, []),
    ],
)
def test_a_16_bit_file_is_right_with_bits_and_else_right_or_refused(name, channels, options, bits):
    wide = widened(SCENE, bits)[..., [2, 1, 0, 0][:channels]]
    wide[..., 3:] = 2**16 - 1
    assert cv2.imwrite(name, wide, options)
    expected = SCENE[..., [2, 2, 2]] if channels == 1 else SCENE
    assert np.array_equal(to_pixels(name, bits), expected)
    with Image.open(name) as image:
        assert np.array_equal(to_pixels(image, bits), expected)
    assert np.array_equal(
        to_pixels(Image.open(io.BytesIO(Path(name).read_bytes())), bits), expected
    )
    if bits == 16:
        assert np.array_equal(to_pixels(name), expected)
    else:
        with pytest.raises(PidnetError, match=f"{name} .* --bits"):
            to_pixels(name)
    with pytest.raises(PidnetError, match="cannot hold"):
        to_pixels(name, bits - 2)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize(
    ("bands", "tags"),
    [
        *((n, {"photometric": "minisblack"}) for n in (3, 4, 5)),
        *((n, {"photometric": "rgb"}) for n in (3, 4, 5)),
        *((4, {"photometric": "rgb", "extrasamples": [kind]}) for kind in (0, 1)),
    ],
)
def test_a_geotiff_gives_its_first_three_bands(bands, tags, planes, compression):
    image = SCENE[..., [0, 1, 2, 1, 0][:bands]]
    for values in (image, widened(image, 10), widened(image, 10).astype(np.int16)):
        stored, order = (values.transpose(2, 0, 1), "separate") if planes else (values, "contig")
        tifffile.imwrite("a.tif", stored, planarconfig=order, compression=compression, **tags)
        assert np.array_equal(to_pixels("a.tif", 10), SCENE)
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:-300])
    with pytest.raises(PidnetError, match=r"a\.tif"):
        to_pixels("a.tif", 10)


def test_a_hot_pixel_hides_no_depth():
    wide, expected = widened(SCENE, 12), SCENE.copy()
    wide[3, 4], expected[3, 4] = 2**16 - 1, 255
    cv2.imwrite("a.png", wide[..., ::-1])
    assert np.array_equal(to_pixels("a.png", 12), expected)
    with pytest.raises(PidnetError, match="--bits"):
        to_pixels("a.png")


def test_a_pgm_states_its_own_depth():
    Path("a.pgm").write_bytes(
        b"P5 32 24 4095 " + widened(SCENE[..., 0], 12).astype(">u2").tobytes()
    )
    for bits in (None, 12):
        assert np.abs(to_pixels("a.pgm", bits)[..., 0].astype(int) - SCENE[..., 0]).max() <= 1


def test_16_bit_grey_with_alpha():
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    samples = widened(SCENE[..., :2], 12).astype(">u2")
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in samples))
    parts = (
        (b"IHDR", struct.pack(">IIBBBBB", 32, 24, 16, 4, 0, 0, 0)),
        (b"IDAT", rows),
        (b"IEND", b""),
    )
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts))
    assert np.array_equal(to_pixels("a.png", 12), SCENE[..., [0, 0, 0]])


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.ppm"])
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_colour_that_pillow_has_cut_to_its_top_bytes_is_refused(name, bits):
    cv2.imwrite(name, widened(SCENE, bits))
    with Image.open(name) as image:
        image.load()
        for each in (image, image.copy()):
            with pytest.raises(PidnetError, match="top byte"):
                to_pixels(each, bits)
        if name == "a.tif":  # which still says that it has 16 bits
            with pytest.raises(PidnetError, match="top byte"):
                to_pixels(image)


def test_other_pil_images_are_not_refused():
    cv2.imwrite("wide.tif", widened(SCENE, 16)[..., ::-1])
    Image.fromarray(SCENE // 64).save("dark.png")
    with Image.open("wide.tif") as wide, Image.open("dark.png") as dark:
        wide.load()
        assert np.array_equal(to_pixels(wide), SCENE)
        for _ in range(2):
            assert np.array_equal(to_pixels(dark, 12), SCENE // 64)
    for pixels in (SCENE, SCENE * 0, SCENE * 0 + 255):
        assert np.array_equal(to_pixels(Image.fromarray(pixels), 12), pixels)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about the tags that it cannot read
@pytest.mark.parametrize("kept", [0.5, 0.9, -100])
@pytest.mark.parametrize("compression", [1, 5, 8, "tifffile"])
def test_a_cut_off_tiff_says_so(compression, kept, capfd):
    wide = widened(street_scene((120, 160)), 12)
    if compression == "tifffile":
        tifffile.imwrite("a.tif", wide, compression="zlib")
    else:
        cv2.imwrite("a.tif", wide, [cv2.IMWRITE_TIFF_COMPRESSION, compression])
    data = Path("a.tif").read_bytes()
    Path("a.tif").write_bytes(data[: int(len(data) * kept) if kept > 0 else kept])
    with pytest.raises(PidnetError, match="cut off"):
        to_pixels("a.tif", 12)
    assert capfd.readouterr().err == ""


def test_a_16_bit_array_needs_bits(small_onnx):
    with Segmenter(small_onnx, bits=12) as segmenter:
        wide, plain = segmenter.predict(widened(SCENE, 12)), segmenter.predict(SCENE)
    assert np.array_equal(wide.mask, plain.mask)
    with pytest.raises(PidnetError, match="bits=N"):
        to_pixels(widened(SCENE, 16))
    for bits in (7, 17, 10.0, "10"):
        with pytest.raises(PidnetError, match="from 8 to 16"):
            Segmenter(small_onnx, bits=bits)


def test_a_fourth_band_is_reported_once_for_a_folder(caplog):
    for name in ("a.tif", "b.tif"):
        assert np.array_equal(to_pixels(save(SCENE[..., [0, 1, 2, 1]], Path.cwd() / name)), SCENE)
    [warning] = caplog.messages
    assert "a.tif has 4 bands" in warning


@pytest.mark.usefixtures("untimed", "first_int8")
def test_every_command_takes_bits(capsys, small_onnx):
    for n in range(2):
        labels = save(street_labels((64, 96)), f"data/masks/{n}.png")
        save(SCENE, name := str(labels).replace("masks", "images"))
        cv2.imwrite(name, widened(street_scene((64, 96), n), 10))
    for line in (
        ("predict", "--engine", small_onnx, "data/images/0.png"),
        ("bench", "--engine", small_onnx, "--data", "data/images"),
        ("data", "data", "--classes", "camvid"),
        ("export", "--weights", "random", "--size", "64x96", "--int8", "--calib", "data/images"),
    ):
        assert "--bits" in refused(capsys, *line)
        assert command(*line, "--bits", 10) == 0
    for name in ("train", "compress", "deploy"):
        arguments = name, "--weights", "camvid", "--data", "data"
        assert command(*arguments, "--bits", 9) == 2
        assert "9 bits cannot hold" in capsys.readouterr().err
