"""Encoding overlay video with PyAV, so that it plays however the program ends."""

import os
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from pidnet_deploy.core.errors import PidnetError, require
from pidnet_deploy.core.files import atomic_writer, remove_partial_files
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.prediction.video_reader import FULL_RANGE, MATRICES, TICKS, VideoFrame

_ENCODING = {"preset": "ultrafast", "qp": "24"}  # a fixed quantiser needs no look-ahead
# Each frame is a fragment that plays by itself. Closing the file turns it into an ordinary MP4.
_MUXING = {"movflags": "hybrid_fragmented+empty_moov+frag_every_frame", "flush_packets": "1"}
_MATRIX_NUMBERS = {name: number for number, name in MATRICES.items()}


class VideoWriter:
    """Writes H.264 in MP4, with the source's timestamps.

    A new file grows in place. An earlier one is replaced only if this is closed as `complete`.
    """

    def __init__(self, path: Path, rate: Fraction, threads: int = 1, comment: str = "") -> None:
        self._av, self._path, self._rate = require("av", "video"), path, rate
        self._replacement = ExitStack()
        self._stream: Any = None
        self.keeps_earlier = False  # whether the path holds an earlier run's file
        self._converter = self._av.video.reformatter.VideoReformatter()
        self._threads, self._comment, self._failed = threads, comment, False

    def add(self, source: VideoFrame, picture: Frame) -> None:
        """Encode an RGB or I420 picture, with the timestamp of `source`."""
        try:
            frame = self._to_av(picture)
            stream = self._stream or self._open(frame, picture, source.aspect)
            form = stream.codec_context.width, stream.codec_context.height, "yuv420p"
            yuv = self._converter.reformat(frame, *form, interpolation="FAST_BILINEAR", threads=1)
            yuv.pts, yuv.time_base = round(source.seconds * TICKS), Fraction(1, TICKS)
            stream.container.mux(stream.encode(yuv))
        except (OSError, self._av.FFmpegError) as error:
            self._failed = True
            raise self._failure(error) from error

    def close(self, *, complete: bool) -> None:
        """Finish the file."""
        try:
            if stream := self._stream:
                with stream.container:
                    stream.container.mux([] if self._failed else stream.encode(None))
            if complete and not self._failed:
                self._replacement.close()
                self.keeps_earlier = False
        except (OSError, self._av.FFmpegError) as error:
            if not self._failed:
                raise self._failure(error) from error
        finally:
            with suppress(InterruptedError, PidnetError), self._replacement:
                raise InterruptedError  # which discards a replacement that is still open

    def _failure(self, error: Any) -> PidnetError:
        return PidnetError(f"cannot write {self._path}: {error.strerror}")

    def _to_av(self, picture: Frame) -> Any:
        first, *chroma = picture.planes
        if len(first) % 2 or first.shape[1] % 2:  # players want even sides
            first = np.pad(first, [(0, n % 2) for n in first.shape[:2]] + [(0, 0)], "edge")
        if not chroma:
            return self._av.VideoFrame.from_numpy_buffer(first, format="rgb24")
        frame = self._av.VideoFrame(first.shape[1], len(first), "yuv420p")
        for plane, values in zip(frame.planes, (first, *chroma), strict=True):
            np.ndarray(values.shape, np.uint8, plane, 0, (plane.line_size, 1, 1))[...] = values
        return frame

    def _open(self, frame: Any, picture: Frame, aspect: Fraction) -> Any:
        name = os.fspath(self._path)
        if os.path.lexists(name):
            remove_partial_files(self._path)
            self.keeps_earlier = True
            name = self._replacement.enter_context(atomic_writer(self._path)).name
        self._path.parent.mkdir(parents=True, exist_ok=True)
        container = self._av.open(f"file:{name}", "w", "mp4", container_options=dict(_MUXING))
        container.metadata["comment"] = self._comment
        stream = container.add_stream("libx264", self._rate, _ENCODING)
        codec, space = stream.codec_context, picture.colour_space
        codec.height, codec.width, codec.pix_fmt = frame.height, frame.width, "yuv420p"
        codec.time_base, codec.sample_aspect_ratio = Fraction(1, TICKS), aspect
        codec.colorspace = _MATRIX_NUMBERS[space.matrix]  # FFmpeg converts RGB by the default one
        codec.color_range = FULL_RANGE if space.full_range else FULL_RANGE - 1
        codec.thread_type, codec.thread_count = "FRAME", self._threads
        self._stream = stream
        return stream
