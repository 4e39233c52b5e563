"""Decoding videos and cameras with PyAV. YUV frames stay as the decoder gives them."""

from collections.abc import Generator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from pidnet_deploy.core.errors import PidnetError, require
from pidnet_deploy.core.limits import MAX_PIXELS, check_size
from pidnet_deploy.imaging.bit_depth import proves_16_bits, to_eight_bits
from pidnet_deploy.imaging.frames import LAYOUTS, ColourSpace, Format, Frame, Matrix
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.prediction.sources import Source

_TIMEOUT_SECONDS = 10
_DEFAULT_RATE = 25
TICKS = 90_000  # timestamp units in a second of the written video
# By FFmpeg's numbers and names. 2 is a matrix that is not stated.
MATRICES: dict[int, Matrix] = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601", 9: "bt2020"}
FULL_RANGE = 2
_FORMATS: dict[str, Format] = {
    "yuv420p": "i420",
    "yuvj420p": "i420",
    "nv12": "nv12",
    "yuyv422": "yuyv",
}
_ELEMENT_BYTES = {"i420": (1, 1, 1), "nv12": (1, 2), "yuyv": (4,)}  # of each plane


class SourceError(PidnetError):
    """One input cannot be read or segmented. The others can still be finished."""


class _Orientation(NamedTuple):
    transposed: bool
    down: int  # the steps along each axis after that, 1 or -1
    across: int

    def apply(self, plane: Pixels) -> Pixels:
        turned = plane.swapaxes(0, 1) if self.transposed else plane
        return np.ascontiguousarray(turned[:: self.down, :: self.across])


class VideoFrame(NamedTuple):
    """One picture, as players show it."""

    number: int
    seconds: float  # since the first
    image: Frame
    aspect: Fraction  # the width of one pixel, over its height


class VideoReader:
    """A video file, a camera or a network stream."""

    def __init__(self, source: Source, threads: int = 1, bits: int | None = None) -> None:
        self._av, self._source, self._bits = require("av", "video"), source, bits
        self._converter = self._av.video.reformatter.VideoReformatter()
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

    def frames(self) -> Generator[VideoFrame, None, None]:
        """Yield every frame, and then close the source. This runs on one thread."""
        rotation = None
        source, previous, number, seconds = self._source, 0.0, 0, 0.0
        aspect = Fraction(self._stream.sample_aspect_ratio or 1)
        with self._container:
            try:
                for frame in self._decoded():
                    # Times can be missing, or start again where recordings were joined.
                    gap, previous = (frame.time or 0) - previous, frame.time or 0
                    if number > 0:
                        seconds += gap if gap > 2 / TICKS else float(1 / self.rate)
                    if frame.rotation != rotation:
                        rotation, turn = frame.rotation, _orientation(frame)
                    image = self._image(frame, turn)
                    yield VideoFrame(
                        number, seconds, image, 1 / aspect if turn.transposed else aspect
                    )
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

    def _image(self, frame: Any, turn: _Orientation) -> Frame:
        format, upright = _FORMATS.get(frame.format.name), turn == (False, 1, 1)
        is_yuv, wide = "yuv" in frame.format.name, frame.format.components[0].bits == 16
        full_range = frame.color_range == FULL_RANGE or frame.format.name == "yuvj420p"
        space = ColourSpace(MATRICES.get(frame.colorspace, "bt601"), full_range)
        size = (frame.width, frame.height) if turn.transposed else (frame.height, frame.width)
        if is_yuv and wide:
            frame = self._converter.reformat(frame, format="yuv420p16le", threads=1)
            planes = self._narrowed(_planes(frame, "i420", np.uint16))
            return Frame(planes, size, "i420", space).with_planes(turn.apply)
        if format and frame.colorspace in MATRICES and (upright or format != "yuyv"):
            image = Frame(_planes(frame, format, np.uint8), size, format, space)
            return image if upright else image.with_planes(turn.apply)
        rgb = self._converter.reformat(frame, format="rgb48le" if wide else "rgb24", threads=1)
        [pixels] = self._narrowed([rgb.to_ndarray()]) if wide else [rgb.to_ndarray()]
        return Frame.of(turn.apply(pixels))

    def _narrowed(self, planes: Sequence[Any]) -> tuple[Pixels, ...]:
        """One bright frame shows that a video has 16 bits, however dark its later ones are."""
        if self._bits is None and any(map(proves_16_bits, planes)):
            self._bits = 16
        try:
            return tuple(to_eight_bits(each, self._bits, str(self._source)) for each in planes)
        except PidnetError as error:
            raise SourceError(str(error)) from error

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


def _orientation(frame: Any) -> _Orientation:
    """Read the display matrix, by which phones record how they were held."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return _Orientation(False, 1, 1)
    a, b, _, c, d = np.frombuffer(matrix, np.int32, 5).tolist()  # x' = ax + cy and y' = bx + dy
    down, across = (b, c) if abs(b) > abs(a) else (d, a)
    return _Orientation(abs(b) > abs(a), -1 if down < 0 else 1, -1 if across < 0 else 1)


def _planes(frame: Any, format: Format, dtype: Any) -> tuple[Any, ...]:
    """Return views of the decoder's own memory."""
    planes, sample = [], np.dtype(dtype).itemsize
    for plane, (_, across), size in zip(
        frame.planes, LAYOUTS[format].planes, _ELEMENT_BYTES[format], strict=True
    ):
        shape = plane.height, -(-frame.width // 2**across), size
        planes.append(np.ndarray(shape, dtype, plane, 0, (plane.line_size, size * sample, sample)))
    return tuple(planes)
