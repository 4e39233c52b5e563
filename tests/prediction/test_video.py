"""Reading videos and streams, and writing overlay video."""

import re
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from pidnet_deploy import Segmenter
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.prediction import video_reader as video
from pidnet_deploy.prediction.sources import Source
from tests.imaging.frames import SPACES, as_frame, encode
from tests.imaging.test_preprocessing import prepared
from tests.prediction.helpers import listing, play, predict
from tests.support import record

VTEST = Path("/usr/share/doc/opencv-doc/examples/data/vtest.avi")
SDP = "v=0\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"


def packets(h264):
    """Yield each NAL unit as one RTP packet, framed for RTSP's own connection."""
    frame = 0
    for number, unit in enumerate(re.split(b"\0?\0\0\1", h264)[1:]):
        picture = unit[0] & 31 in (1, 5)
        packet = struct.pack("!BBHII", 0x80, 96 | picture << 7, number, 3600 * frame, 1) + unit
        yield struct.pack("!cBH", b"$", 0, len(packet)) + packet
        frame += picture


def serve(listener, h264):
    connection, _ = listener.accept()
    with connection, connection.makefile("rb") as lines:
        transport = ""
        while request := b"".join(iter(lambda: lines.readline().strip(b"\r\n") + b"\n", b"\n")):
            method, text = request.split()[0], request.decode()
            sequence = re.search(r"CSeq: \d+", text)[0]
            head, body = f"RTSP/1.0 200 OK\r\n{sequence}\r\nSession: 1\r\n", ""
            if method == b"DESCRIBE":
                head, body = f"{head}Content-Length: {len(SDP)}\r\n", SDP
            if method == b"SETUP":
                transport = re.search(r"Transport: .*", text)[0]
                head += f"{transport}\r\n"
            connection.sendall(f"{head}\r\n{body}".encode())
            if method == b"PLAY" and "/TCP" in transport:
                connection.sendall(b"".join(packets(h264)))


def test_a_camera_behind_nat_is_read_over_tcp(monkeypatch):
    monkeypatch.setattr(video, "_TIMEOUT_SECONDS", 3)
    h264 = Path(record("camera.h264", 150)).read_bytes()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        listener.settimeout(10)
        thread.submit(serve, listener, h264)
        address = f"rtsp://127.0.0.1:{listener.getsockname()[1]}/camera"
        reader = video.VideoReader(Source("stream", address, Path("stream")))
        with closing(reader.frames()) as frames:
            assert [frame.image.size for frame in islice(frames, 5)] == [(48, 64)] * 5


def test_tags_that_are_not_utf_8_do_not_stop_a_video():
    file = Path(record("a.mkv", 3))
    file.write_bytes(file.read_bytes().replace(b"Lavf", b"\xe9\xff\xe9\xff"))
    assert len([*video.VideoReader(Source("video", str(file), file)).frames()]) == 3


def test_joined_recordings_keep_their_length(small_onnx):
    Path("twice.ts").write_bytes(2 * Path(record("once.ts", 10)).read_bytes())
    assert predict(small_onnx, "twice.ts", "--overlay") == 0
    assert [round(25 * time) for time, _ in play("predictions/twice.overlay.mp4")] == [*range(20)]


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


def write_one(path, array, format, codec="libx264", rotation=0, hflip=False, **tags):
    frame = av.VideoFrame.from_ndarray(array, format)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, {"qp": "0"} if codec == "libx264" else {})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = frame.height, frame.width, format
        stream.set_display_rotation(rotation, hflip)
        for name, value in tags.items():
            setattr(context, name, value)
            setattr(frame, name, value)
        frame.pts, frame.time_base = 0, Fraction(1, 25)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def first_frame(path, bits=None):
    reader = video.VideoReader(Source("video", path, Path(path)), bits=bits)
    return next(reader.frames()).image


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_video_is_turned_and_mirrored_as_players_show_it(rotation, mirrored):
    planes = encode(street_scene((48, 64)), "i420")
    stored = prepared(first_frame(write_one("plain.mp4", planes, "yuv420p")))
    shown = first_frame(
        write_one("phone.mp4", planes, "yuv420p", rotation=rotation, hflip=mirrored)
    )
    expected = np.rot90(stored, rotation // 90)[:, :: -1 if mirrored else 1]
    assert shown.format == "i420"
    assert np.array_equal(prepared(shown), expected)


@pytest.mark.parametrize(("space", "matrix"), [*zip(SPACES, (6, 6, 1, 1, 9, 9), strict=True)])
def test_a_videos_matrix_and_range_are_read_and_kept(small_onnx, space, matrix):
    image = np.full((48, 64, 3), (200, 40, 90), np.uint8)
    tags = {"colorspace": matrix, "color_range": 1 + space.full_range}
    frame = first_frame(write_one("a.mp4", encode(image, "i420", space), "yuv420p", **tags))
    assert frame.colour_space == space
    assert np.abs(prepared(frame).astype(int) - image).max() <= 2
    assert predict(small_onnx, "a.mp4", "--overlay") == 0
    with Segmenter(small_onnx) as segmenter:
        expected = segmenter.predict(prepared(frame)).overlay()
    found = prepared(first_frame("predictions/a.overlay.mp4"))
    assert np.abs((found.astype(int) - expected).mean((0, 1))).max() < 3


def test_a_16_bit_video_needs_its_bits():
    grey = street_scene((48, 64))[..., 0]
    write_one("a.mkv", grey.astype(np.uint16) * 16 + 8, "gray16le", "ffv1")
    assert np.array_equal(prepared(first_frame("a.mkv", 12))[..., 1], grey)
    with pytest.raises(video.SourceError, match="--bits"):
        first_frame("a.mkv")


@pytest.mark.parametrize("bits", [12, 16])
def test_16_bit_yuv_video_keeps_its_depth_through_a_dark_frame(bits):
    pictures = [encode(street_scene((48, 64)) // n, "i420") for n in (1, 16)]
    with av.open("a.mkv", "w") as container:
        context = (stream := container.add_stream("ffv1", 25)).codec_context
        context.height, context.width, context.pix_fmt = 48, 64, "yuv420p16le"
        for picture in pictures:
            frame = av.VideoFrame(64, 48, "yuv420p16le")
            planes = video._planes(frame, "i420", np.uint16)
            for plane, values in zip(planes, as_frame(picture, "i420").planes, strict=True):
                plane[...] = values.astype(np.uint16) << (bits - 8)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    reader = video.VideoReader(Source("video", "a.mkv", Path()), bits=12 if bits == 12 else None)
    for frame, picture in zip(reader.frames(), pictures, strict=True):
        assert np.array_equal(prepared(frame.image), prepared(as_frame(picture, "i420")))
    if bits == 12:
        with pytest.raises(video.SourceError, match="--bits"):
            first_frame("a.mkv")


PROGRAM = Path(sys.executable).with_name("pidnet-predict")


def test_a_recording_plays_after_its_disk_fills(small_onnx):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    line = [PROGRAM, "--engine", small_onnx, record("a.mp4", 400), "--overlay", "--no-masks"]
    done = subprocess.run(line, preexec_fn=limit, capture_output=True, text=True, check=False)
    [error] = [line for line in done.stderr.splitlines() if "rror" in line]
    assert (done.returncode, "a.overlay.mp4: File too large" in error) == (2, True)
    assert 10 < sum(1 for _ in decodable("predictions/a.overlay.mp4")) < 400


def decodable(path):
    with av.open(path) as container, suppress(av.InvalidDataError):  # the last frame may be cut
        yield from container.decode(video=0)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_rerun_that_is_stopped_leaves_the_earlier_results(small_onnx, stop):
    assert predict(small_onnx, record("a.mp4", 600), "--overlay") == 0
    before = {name: Path("predictions", name).read_bytes() for name in listing()}
    line = [PROGRAM, "--engine", small_onnx, "a.mp4", "--overlay", "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:  # which waits for its reader
        for _ in range(30):
            process.stdout.readline()
        process.send_signal(stop)
        assert len(process.stdout.readlines()) < 570
    assert {name: Path("predictions", name).read_bytes() for name in before} == before
    if stop == signal.SIGKILL:
        assert predict(small_onnx, "a.mp4", "--overlay", "--no-masks") == 0
    assert [name for name in listing() if "mp4" in name] == ["a.overlay.mp4"]


def test_json_that_cannot_be_written_is_one_error(small_onnx):
    line = [PROGRAM, "--engine", small_onnx, record("a.mp4", 3), "--json"]
    with open("/dev/full", "wb") as full:
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr.count("rror"), "JSON" in done.stderr) == (2, 1, True)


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
        assert len(masks) - 8 <= len(play("predictions/vtest.overlay.mp4")) <= len(masks) + 8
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


def test_a_playlist_file_reaches_no_server(small_onnx):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        Path("a.m3u8").write_text(
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n"
        )
        assert predict(small_onnx, "a.m3u8") == 2
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
