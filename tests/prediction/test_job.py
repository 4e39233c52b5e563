from pathlib import Path

import numpy as np
from PIL import Image

from pidnet_deploy import PidnetError, Segmenter
from pidnet_deploy.imaging.scene import street_scene
from tests.prediction.helpers import SCENE, listing, predict
from tests.support import python, record, refused, save


def test_images_of_every_kind_get_the_masks_of_predict(small_onnx, capsys):
    picture, turned = Image.fromarray(street_scene((50, 70))), Image.Exif()
    turned[0x0112] = 6
    files = [
        save(picture.convert(mode), f"in/{mode}.{end}")
        for mode, end in (("L", "png"), ("RGBA", "webp"), ("CMYK", "JPG"))
    ]
    files += [
        save(np.asarray(picture)[..., 0] * np.uint16(257), "in/deep.tif"),
        save(SCENE[:1, :1], "in/é é/dot.bmp"),
    ]
    picture.save("in/turned.jpg", exif=turned)
    Path("in/notes.txt").write_text("stray")
    assert predict(small_onnx, "in", "--overlay") == 0
    assert "6 images" in capsys.readouterr().out
    with Segmenter(small_onnx) as segmenter:
        for file in [*files, Path("in/turned.jpg")]:
            out, result = "predictions" / file.relative_to("in"), segmenter.predict(file)
            with (
                Image.open(out.with_suffix(".png")) as mask,
                Image.open(out.with_suffix(".overlay.jpg")) as overlay,
            ):
                assert mask.mode == "P"
                assert np.array_equal(mask, result.mask)
                assert np.array_equal(mask.convert("RGB"), result.colours())
                assert np.abs(np.asarray(overlay, int) - result.overlay()).mean() < 20
    assert result.mask.shape == (70, 50)


def test_unreadable_inputs_are_named_and_the_others_finished(small_onnx, capsys):
    whole = save(street_scene((200, 300)), "in/a.jpg").read_bytes()
    save(SCENE, "in/z.png")
    bad = {
        "cut.jpg": whole[: len(whole) // 2],
        "empty.png": b"",
        "noise.mp4": bytes(range(256)) * 9,
    }
    for name, data in bad.items():
        Path("in", name).write_bytes(data)
    Path("notes.txt").write_text("not a picture\n" * 99)
    assert predict(small_onnx, "absent.jpg", "in", "notes.txt", "*.webp", "999") == 2
    errors = capsys.readouterr().err
    for name in (*bad, "absent.jpg", "notes.txt", "*.webp", "/dev/video999"):
        assert sum(name in line for line in errors.splitlines()) == 1
    assert listing() == ["a.png", "legend.svg", "z.png"]


def test_mistakes_are_refused(small_onnx, capsys):
    image = save(SCENE, "a.png")
    assert "not a folder" in refused(capsys, "predict", "--engine", small_onnx, image, "-o", image)
    assert "--overlay" in refused(capsys, "predict", "--engine", small_onnx, image, "--no-masks")
    code = "from pidnet_deploy.cli.predict import main; sys.exit(main())"
    done = python(code, "--engine", small_onnx, record("a.mp4", 1), without=["av"])
    assert (done.returncode, "[video]" in done.stderr) == (2, True)


def test_a_full_disk_leaves_no_half_written_image(small_onnx):
    save(street_scene((400, 600)), "a.png")
    assert predict(small_onnx, "a.png", "-o", "warm", "--overlay") == 0
    code = """
import resource
from pidnet_deploy.cli.predict import main
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
sys.exit(main())
"""
    done = python(code, "--engine", small_onnx, "a.png", "--overlay", "--no-masks")
    assert (done.returncode, done.stderr.count("error: cannot"), listing()) == (2, 1, [])
    assert "Traceback" not in done.stderr


def test_an_input_that_the_engine_refuses_is_named(small_onnx, monkeypatch, capsys):
    def stream(self, images, **options):
        for image in images:
            if image.size[0] == 48:
                raise PidnetError("too tall")
            yield self.predict(image)

    monkeypatch.setattr(Segmenter, "stream", stream)
    files = save(SCENE, "a.png"), save(SCENE[:9], "b.png"), record("c.mp4", 2)
    assert predict(small_onnx, *files) == 2
    out, err = capsys.readouterr()
    assert [line.split("error: ")[1] for line in err.splitlines() if "error: " in line] == [
        "a.png: too tall",
        "c.mp4: too tall",
    ]
    assert (listing(), "2 inputs failed" in out) == (["b.png", "legend.svg"], True)
