"""Expanding files, folders, patterns, cameras and stream addresses into a list of inputs."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Literal

from pidnet_deploy.core.addresses import STREAM, looks_like_an_address, public_part
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import kind_of
from pidnet_deploy.data.folders import files_in
from pidnet_deploy.imaging.images import SUFFIXES, open_image

VIDEO_SUFFIXES = {
    f".{suffix}"
    for suffix in "3gp avi flv gif h264 h265 m2ts m4v mkv mov mp4 mpeg mpg mts ts webm wmv".split()
}
# The last three cannot be decoded, and are listed so that they give an error and are not skipped.
_IMAGE_SUFFIXES = SUFFIXES | {".avif", ".heic", ".heif"}


@dataclass(frozen=True)
class Source:
    """One input."""

    kind: Literal["image", "video", "camera", "stream"]
    location: str  # a path, a device or an address
    relative: Path  # to the folder that was named; its outputs are named after this

    @property
    def live(self) -> bool:
        """Say whether frames arrive in real time, and are lost if they are not read."""
        return self.kind in ("camera", "stream")

    def __str__(self) -> str:
        return public_part(self.location) if self.kind == "stream" else self.location


def find_sources(
    arguments: Iterable[str], skip: Callable[[Path], bool], on_error: Callable[[PidnetError], None]
) -> list[Source]:
    """List each input once. Folders and patterns leave out the files for which `skip` is true."""
    found: dict[str, Source] = {}
    for argument in arguments:
        try:
            for source in _expand(argument, skip):
                key = source.location if source.live else os.path.abspath(source.location)
                found.setdefault(key, source)
        except PidnetError as error:
            on_error(error)

    def is_unreadable(source: Source) -> bool:
        try:
            if source.kind == "image":
                with open_image(Path(source.location)):
                    pass
        except PidnetError as error:
            on_error(error)
            return True
        return False

    # Check only until one input opens. If none does, the caller need not load a model.
    return [*dropwhile(is_unreadable, found.values())]


def _expand(argument: str, skip: Callable[[Path], bool]) -> list[Source]:
    path, wanted = Path(argument), _IMAGE_SUFFIXES | VIDEO_SUFFIXES
    if STREAM.match(argument.strip()):
        scheme, _, rest = argument.strip().partition(":")
        return [Source("stream", f"{scheme.lower()}:{rest}", Path("stream"))]
    if re.match(r"\s*https?://", argument, re.IGNORECASE):
        raise PidnetError("HTTP is not read; download the file, or pass the camera's rtsp address")
    if camera := re.fullmatch(r"(?:/dev/video)?([0-9]{1,3})", argument):
        if not (os.path.isfile(argument) or os.path.isdir(argument)):
            return [Source("camera", f"/dev/video{camera[1]}", Path(f"camera{camera[1]}"))]
    elif argument.startswith("/dev/v4l/"):
        return [Source("camera", argument, Path("camera"))]
    if os.path.isdir(argument):
        files = [(file, file.relative_to(path)) for file in files_in(path, wanted)]
    elif os.path.exists(argument):
        return [_file(path, Path(path.name))]
    elif looks_like_an_address(argument) and not glob.glob(argument, recursive=True):
        raise PidnetError(
            f"{public_part(argument)} is neither a file nor a stream; a stream's address starts"
            " with rtsp://, rtmp://, rtp://, srt://, tcp:// or udp://"
        )
    elif glob.has_magic(argument):  # type: ignore[attr-defined, unused-ignore]
        matches = [*map(Path, sorted(glob.glob(argument, recursive=True)))]
        files = [(f, Path(f.name)) for f in matches if f.suffix.lower() in wanted and f.is_file()]
        for folder in filter(Path.is_dir, matches):  # as if the shell had expanded it
            files += [(file, file.relative_to(folder)) for file in files_in(folder, wanted)]
    else:
        raise PidnetError(f"{argument or 'an empty name'} does not exist")
    if sources := [_file(file, relative) for file, relative in files if not skip(file)]:
        return sources
    raise PidnetError(f"there are no images or videos in {argument}")


def _file(path: Path, relative: Path) -> Source:
    suffix = path.suffix.lower()
    image = suffix in _IMAGE_SUFFIXES or (suffix not in VIDEO_SUFFIXES and kind_of(path) == "image")
    return Source("image" if image else "video", str(path), relative)
