import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pidnet_deploy import Segmenter
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.prediction.outputs import Outputs
from pidnet_deploy.prediction.overlap import Feed
from pidnet_deploy.prediction.sources import Source
from tests.support import command, python, record, refused, save

VTEST = Path("/usr/share/doc/opencv-doc/examples/data/vtest.avi")
SCENE = street_scene((48, 64))


@pytest.fixture(scope="module")
def segmenter(small_onnx):
    with Segmenter(small_onnx) as opened:
        yield opened


def predict(model, *arguments):
    return command("predict", "--engine", model, *arguments)


def listing(folder="predictions"):
    return sorted(str(f.relative_to(folder)) for f in Path(folder).rglob("*") if f.is_file())


def play(path):
    with av.open(str(path)) as container:
        return [
            (frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)
        ]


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


def test_class_names_stay_text_in_the_legend(small_onnx):
    names = ["<script>&", *(f"c{n}" for n in range(18))]
    Path("classes.txt").write_text("\n".join(names))
    assert predict(small_onnx, save(SCENE, "a.png"), "--classes", "classes.txt") == 0
    texts = ElementTree.parse("predictions/legend.svg").findall("{*}text")
    assert [text.text for text in texts] == [f"{n}: {name}" for n, name in enumerate(names)]


def test_alike_names_keep_their_own_masks(small_onnx):
    names = ["x/a.jpg", "x/a.png", "y/a.jpg", "y/b.jpg"]
    for index, name in enumerate(names):
        save(SCENE[: index + 1], name)
    assert predict(small_onnx, "**/*.*g", "x/a.jpg") == 0
    outputs = ["x/a.jpg.png", "x/a.png.png", "y/a.png", "b.png"]
    assert listing() == sorted([*outputs, "legend.svg"])
    assert [len(np.asarray(Image.open(f"predictions/{name}"))) for name in outputs] == [1, 2, 3, 4]


@given(
    st.sets(
        st.tuples(
            st.sampled_from(["", "x/", "X/", "x/y/"]),
            st.sampled_from(["a", "A", "a.png", "a-2", "a.overlay"]),
            st.sampled_from([".png", ".jpg", ".mp4"]),
        ),
        min_size=1,
    )
)
def test_no_output_is_another_or_an_input(segmenter, parts):
    names = sorted("".join(part) for part in parts)
    sources = [
        Source("video" if n.endswith("4") else "image", n, Path(Path(n).name)) for n in names
    ]
    files = [
        str(f) for t in Outputs(Path(), segmenter).targets(sources) for f in (t.mask, t.overlay)
    ]
    assert len({file.casefold() for file in files}) == len(files)
    assert not {*files} & {*names}


def test_writing_beside_the_inputs_loses_nothing_and_repeats(small_onnx):
    kept = [save(SCENE, f"in/{name}") for name in ("a.png", "b.jpg")]
    kept += [save(SCENE[..., 0], "labels/b.png"), Path("labels/legend.svg")]
    kept[-1].write_text("<svg/>")
    before = [file.read_bytes() for file in kept]
    for _ in range(2):
        assert predict(small_onnx, "in", "-o", "in", "--overlay") == 0
        assert predict(small_onnx, "in/b.jpg", "-o", "labels") == 0
        assert len(listing("in")) == 7
        assert listing("labels") == ["b.jpg.png", "b.png", "legend-2.svg", "legend.svg"]
    assert [file.read_bytes() for file in kept] == before


def test_a_later_run_replaces_only_the_results_of_the_same_input(small_onnx):
    for day in "xy":
        (
            save(SCENE, f"{day}/a.jpg"),
            record(f"{day}/b.mp4", 2),
            save(SCENE, f"{day}/{'n' * 250}.jpg"),
        )
    mine = [save(SCENE, name) for name in ("out/b.masks/000000.png", "out/a.overlay.jpg")]
    before = [file.read_bytes() for file in mine]
    for day in "xyxy":
        assert predict(small_onnx, day, "-o", "out", "--overlay") == 0
    assert [file.read_bytes() for file in mine] == before
    assert len(listing("out")) == 2 + 1 + 2 * (2 + 3 + 2)
    assert predict(small_onnx, "out", "-o", "again") == 0
    assert listing("again") == ["a.overlay.png", "b.masks/000000.png", "legend.svg"]


def test_joined_recordings_keep_their_length(small_onnx):
    Path("twice.ts").write_bytes(2 * Path(record("once.ts", 10)).read_bytes())
    assert predict(small_onnx, "twice.ts", "--overlay") == 0
    assert [round(25 * time) for time, _ in play("predictions/twice.overlay.mp4")] == [*range(20)]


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


def test_a_video_keeps_its_frames_times_and_colours(small_onnx):
    times = [0, 1, 2, 5, 6, 12]
    frames = play(record("clip.mkv", 6, (49, 65), times=times))
    assert predict(small_onnx, "clip.mkv", "--overlay") == 0
    overlays = play("predictions/clip.overlay.mp4")
    assert [round(25 * time) for time, _ in overlays] == times
    with Segmenter(small_onnx) as segmenter:
        for n, ((_, frame), (_, overlay)) in enumerate(zip(frames, overlays, strict=True)):
            result = segmenter.predict(frame)
            assert np.array_equal(Image.open(f"predictions/clip.masks/{n:06}.png"), result.mask)
            assert np.abs((overlay[:49, :65] - result.overlay().astype(int)).mean((0, 1))).max() < 3


def test_a_phones_video_is_turned_upright(small_onnx):
    [(_, stored)] = play(record("phone.mp4", 1, rotation=-90))
    assert predict(small_onnx, "phone.mp4") == 0
    with Segmenter(small_onnx) as segmenter:
        upright = segmenter.predict(np.rot90(stored, -1)).mask
    assert np.array_equal(Image.open("predictions/phone.masks/000000.png"), upright)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "mpeg4"), ("a.mkv", "mpeg4"), ("a.mp4", "mpeg4")]
)
def test_a_cut_off_video_is_reported_and_its_frames_kept(small_onnx, capsys, name, codec):
    data = Path(record(name, 150, codec=codec, options={"movflags": "faststart"})).read_bytes()
    Path(name).write_bytes(data[: len(data) // 2])
    assert predict(small_onnx, name, "--overlay") == 2
    assert name in capsys.readouterr().err
    assert 10 < len(play("predictions/a.overlay.mp4")) == len(listing("predictions/a.masks")) < 150


@pytest.mark.skipif(not VTEST.exists(), reason="needs Debian's opencv-doc")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_real_video_that_is_interrupted(packaged_onnx, stop):
    program = Path(sys.executable).with_name("pidnet-predict")
    with subprocess.Popen([program, "--engine", packaged_onnx, VTEST, "--overlay"]) as process:
        while not Path("predictions/vtest.masks/000020.png").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(stop)
    masks = [np.asarray(Image.open(file)) for file in Path("predictions/vtest.masks").glob("*.png")]
    assert {mask.shape for mask in masks} == {(576, 768)}
    if stop == signal.SIGKILL:
        assert not Path("predictions/vtest.overlay.mp4").exists()
    else:
        assert process.returncode == 130
        assert (
            20 <= len(masks) - 1 <= len(play("predictions/vtest.overlay.mp4")) <= len(masks) < 795
        )
        assert not [name for name in listing() if "partial" in name]


def test_a_live_source_drops_frames_and_counts_them(packaged_onnx, capsys):
    data = Path(record("live.ts", 200, codec="mpeg2video")).read_bytes()
    with socket.create_server(("127.0.0.1", 0)) as server:

        def send():
            with server.accept()[0] as connection:
                connection.sendall(data)

        threading.Thread(target=send, daemon=True).start()
        address = f"tcp://user:secret@127.0.0.1:{server.getsockname()[1]}"
        assert predict(packaged_onnx, address) == 0
    masks = listing("predictions/stream.masks")
    assert masks[-1] == "000199.png"
    assert f"Dropped {200 - len(masks)} frames" in capsys.readouterr().out
    assert len(masks) < 200
    assert "secret" not in str(Source("stream", address, Path()))


def test_a_playlist_in_disguise_reaches_no_server(small_onnx):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        Path("a.m3u8").write_text(
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n"
        )
        assert predict(small_onnx, "a.m3u8") == 2
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_file_is_read_only_a_few_frames_ahead():
    read = []
    with closing(Feed((read.append(n) or n for n in range(300)), live=False)) as feed:
        for expected, n in enumerate(feed):
            assert n == expected
            assert len(read) - n <= 6
    assert (len(read), feed.dropped) == (300, 0)


@pytest.mark.parametrize("source", ["a.png", "a.mp4"])
def test_a_full_disk_leaves_no_half_written_file(small_onnx, source):
    save(street_scene((400, 600)), "a.png"), record("a.mp4", 200, (200, 300))
    assert predict(small_onnx, "a.png", "-o", "warm", "--overlay") == 0
    code = """
import resource
from pidnet_deploy.cli.predict import main
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
sys.exit(main())
"""
    done = python(code, "--engine", small_onnx, source, "--overlay", "--no-masks")
    assert (done.returncode, done.stderr.count("error: cannot"), listing()) == (2, 1, [])
    assert "Traceback" not in done.stderr
