"""Opening videos: a camera behind NAT, whose UDP packets never arrive, and a file's odd tags."""

import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path

from pidnet_deploy.prediction import video
from pidnet_deploy.prediction.sources import Source
from tests.support import record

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


def test_frames_arrive_where_udp_does_not(monkeypatch):
    monkeypatch.setattr(video, "_TIMEOUT_SECONDS", 3)
    h264 = Path(record("camera.h264", 150)).read_bytes()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        listener.settimeout(10)
        thread.submit(serve, listener, h264)
        address = f"rtsp://127.0.0.1:{listener.getsockname()[1]}/camera"
        reader = video.VideoReader(Source("stream", address, Path("stream")))
        with closing(reader.frames()) as frames:
            assert [frame.pixels.shape for frame in islice(frames, 5)] == [(48, 64, 3)] * 5


def test_tags_that_are_not_utf_8_do_not_stop_a_video():
    file = Path(record("a.mkv", 3))
    file.write_bytes(file.read_bytes().replace(b"Lavf", b"\xe9\xff\xe9\xff"))
    assert len([*video.VideoReader(Source("video", str(file), file)).frames()]) == 3
