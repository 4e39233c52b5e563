"""Decoding videos and cameras, and encoding overlay video, with PyAV."""

from collections.abc import Generator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pidnet_deploy.core.errors import PidnetError, require
from pidnet_deploy.core.files import atomic_writer
from pidnet_deploy.core.limits import MAX_PIXELS, check_size
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.prediction.sources import Source

_TIMEOUT_SECONDS = 10
_DEFAULT_RATE = 25
_TICKS = 90_000  # timestamp units in a second of the written video
_ENCODING = {"preset": "ultrafast", "qp": "24"}  # a fixed quantiser needs no look-ahead
_BT_601 = 6  # FFmpeg's number for the matrix that its conversion from RGB uses


class SourceError(PidnetError):
    """One input cannot be read or segmented. The others can still be finished."""


class Frame(NamedTuple):
    """One upright RGB picture."""

    number: int
    seconds: float  # since the first
    pixels: Pixels
    aspect: Fraction  # the width of one pixel, over its height


class VideoReader:
    """A video file, a camera or a network stream."""

    def __init__(self, source: Source, threads: int = 1) -> None:
        self._av, self._source = require("av", "video"), source
        location, options = source.location, {}
        if source.kind == "video":  # the file may be a playlist, which must not reach the network
            location, options = f"file:{location}", {"protocol_whitelist": "file"}
        elif location.lower().startswith("rtsp"):  # UDP does not get through NAT, or to a container
            options = {"rtsp_flags": "prefer_tcp"}
        # Before 19, PyAV refuses tags that are not UTF-8 unless it is told otherwise.
        major = int(self._av.__version__.split(".")[0])
        tags = {"metadata_errors": "replace"} if major < 19 else {}
        try:
            self._container = self._av.open(
                location,
                format="v4l2" if source.kind == "camera" else None,
                options=options,
                timeout=_TIMEOUT_SECONDS if source.live else None,
                **tags,
            )
        except self._av.FFmpegError as error:
            raise SourceError(
                f"cannot read the {source.kind} {source}: {self._reason(error)}"
            ) from error
        self._stream = stream = self._container.streams.best("video")
        try:
            if stream is None or stream.codec_context is None or stream.name == "ansi":
                raise PidnetError(f"{source} is not an image or a video")
            codec = stream.codec_context
            check_size(codec.height or 1, codec.width or 1, str(source))
        except PidnetError as error:
            self._container.close()
            raise SourceError(str(error)) from error
        codec.options = {"max_pixels": str(MAX_PIXELS)}
        codec.thread_count = threads
        codec.thread_type = "SLICE" if source.live else "AUTO"  # frame threading adds delay
        self.rate = Fraction(stream.guessed_rate or stream.average_rate or _DEFAULT_RATE)
        self.count: int | None = None if source.live else stream.frames or None
        self._damaged = 0  # packets that could not be decoded
        self._reached = 0.0  # the latest time in any of the file's streams, in seconds

    def frames(self) -> Generator[Frame, None, None]:
        """Yield every frame, and then close the source. This runs on one thread."""
        converter = self._av.video.reformatter.VideoReformatter()
        source, previous, number, seconds = self._source, 0.0, 0, 0.0
        aspect = Fraction(self._stream.sample_aspect_ratio or 1)
        with self._container:
            try:
                for frame in self._decoded():
                    # Times can be missing, or start again where recordings were joined.
                    gap, previous = (frame.time or 0) - previous, frame.time or 0
                    if number > 0:
                        seconds += gap if gap > 2 / _TICKS else float(1 / self.rate)
                    turns = round(frame.rotation / 90)  # as phones record
                    pixels = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                    pixels = np.ascontiguousarray(np.rot90(pixels, turns))
                    yield Frame(number, seconds, pixels, 1 / aspect if turns % 2 else aspect)
                    number += 1
            except self._av.FFmpegError as error:
                raise SourceError(
                    f"{source} failed after {number} frames: {self._reason(error)}"
                ) from error
            if not number:
                raise SourceError(f"{source} has no frames")
            declared = self._declared_seconds()
            if self._reached + max(1.0, 3 / float(self.rate)) < declared:
                raise SourceError(f"{source} is cut off at {self._reached:.1f} s of {declared:.1f}")
            if self._damaged and not source.live:  # a stream may be joined between key frames
                raise SourceError(
                    f"{source} is damaged: {self._damaged} of its frames were left out"
                )

    def _decoded(self) -> Generator[Any, None, None]:
        for packet in self._container.demux():
            if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                end = float((start + (packet.duration or 0)) * packet.time_base)
                self._reached = max(self._reached, end)
            if packet.stream is self._stream:
                try:
                    yield from packet.decode()
                except self._av.InvalidDataError:
                    self._damaged += 1

    def _declared_seconds(self) -> float:
        """Return the length in the file's header, or 0 where FFmpeg only estimates it."""
        kind = "" if self._source.live else self._container.format.name.partition(",")[0]
        if kind == "avi":
            return float(self._stream.frames * self._stream.time_base)
        if kind in ("mov", "matroska"):
            return (self._container.duration or 0) / self._av.time_base
        return 0.0

    def _reason(self, error: Any) -> str:
        stalled = isinstance(error, self._av.ExitError)
        return f"it sent nothing for {_TIMEOUT_SECONDS} seconds" if stalled else error.strerror


class VideoWriter:
    """Writes H.264 in MP4, with the source's timestamps. It can be closed after any frame."""

    def __init__(self, path: Path, rate: Fraction, threads: int = 1, comment: str = "") -> None:
        self._av, self._path, self._rate = require("av", "video"), path, rate
        self._stack = ExitStack()
        self._stream: Any = None
        self._converter = self._av.video.reformatter.VideoReformatter()
        self._threads, self._comment, self._failed = threads, comment, False

    def add(self, frame: Frame, picture: Pixels) -> None:
        """Encode a picture, with the timestamp of `frame`."""
        if len(picture) % 2 or picture.shape[1] % 2:  # players want even sides
            picture = np.pad(picture, [(0, n % 2) for n in picture.shape[:2]] + [(0, 0)], "edge")
        try:
            stream = self._stream or self._open(picture, frame.aspect)
            rgb = self._av.VideoFrame.from_numpy_buffer(picture, format="rgb24")
            form = stream.codec_context.width, stream.codec_context.height, "yuv420p"
            yuv = self._converter.reformat(rgb, *form, interpolation="FAST_BILINEAR", threads=1)
            yuv.pts, yuv.time_base = round(frame.seconds * _TICKS), Fraction(1, _TICKS)
            stream.container.mux(stream.encode(yuv))
        except (OSError, self._av.FFmpegError) as error:
            self._failed = True
            raise PidnetError(f"cannot write {self._path}: {error.strerror}") from error

    def close(self) -> None:
        """Finish the file and move it into place, unless writing has failed."""
        try:
            with self._stack:
                if self._failed:
                    raise PidnetError(f"cannot finish {self._path}; is the disk full?")
                if self._stream:
                    self._stream.container.mux(self._stream.encode(None))
        except self._av.FFmpegError as error:
            raise PidnetError(f"cannot write {self._path}: {error.strerror}") from error

    def _open(self, picture: Pixels, aspect: Fraction) -> Any:
        file = self._stack.enter_context(atomic_writer(self._path))
        container = self._stack.enter_context(self._av.open(file, "w", "mp4"))
        container.metadata["comment"] = self._comment
        stream = container.add_stream("libx264", self._rate, _ENCODING)
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *picture.shape[:2], "yuv420p"
        codec.time_base, codec.sample_aspect_ratio = Fraction(1, _TICKS), aspect
        codec.colorspace, codec.thread_type, codec.thread_count = _BT_601, "FRAME", self._threads
        self._stream = stream
        return stream
