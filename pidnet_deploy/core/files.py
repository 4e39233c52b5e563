"""Reading and writing files, with errors that name the file."""

import glob
import hashlib
import os
import re
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from pidnet_deploy.core.addresses import refuse_address
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import MAX_MODEL_BYTES, MAX_TEXT_BYTES

PathLike = str | os.PathLike[str]
Kind = Literal["saved baseline", "checkpoint", "plan", "CPU engine", "ONNX file", "image"]

_MAGIC: dict[Kind, bytes] = {
    "saved baseline": rb"PK.{28}[0-9a-f]{64}\.png",
    "checkpoint": rb'PK|\x80[\x02-\x05]|.{8}\{"',
    "plan": rb".trt",
    "CPU engine": rb"PIDNETCP",
    "ONNX file": rb"\x08",
    "image": rb"\x89PNG|\xff\xd8\xff",
}


def read_bytes(path: Path, limit: int = MAX_MODEL_BYTES) -> bytes:
    """Return the whole of a file that is neither empty nor larger than `limit`."""
    try:
        size = path.stat().st_size
        if size > limit:
            raise PidnetError(f"{path} holds {size:,} bytes; the limit is {limit:,}")
        with path.open("rb") as file:
            data = file.read(size or limit)  # a pipe has no size
    except OSError as error:
        raise PidnetError(f"cannot read {path}: {error.strerror}") from error
    if not data:
        raise PidnetError(f"{path} is empty")
    return data


def read_text(path: Path) -> str:
    """Return a UTF-8 file, without its byte-order mark."""
    try:
        return read_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PidnetError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def printable(name: str) -> str:
    """Replace the bytes of a file name that are not valid UTF-8, so that JSON can hold it."""
    return name.encode(errors="replace").decode()


def sha256(data: bytes) -> str:
    """Return the hash that identifies a file in cards and caches."""
    return hashlib.sha256(data).hexdigest()


def as_path(value: object, what: str) -> Path:
    """Validate an argument that names a file."""
    if not isinstance(value, str | os.PathLike):
        raise PidnetError(f"{what} must be a path or a name, not {type(value).__name__}")
    refuse_address(value)
    return Path(value)


def sniff(data: bytes) -> Kind | None:
    """Detect a file's kind from its first bytes."""
    return next((kind for kind, start in _MAGIC.items() if re.match(start, data, re.DOTALL)), None)


def kind_of(path: Path) -> Kind | None:
    """Detect the kind of a file on disk. Return None if it is missing or of no known kind."""
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return sniff(file.read(128))
    return None


def output_path(value: object, kind: Kind | None, *inputs: object) -> Path:
    """Validate an output file's path, before the work starts.

    A command may overwrite a file of the same `kind`, but not an input or a file of another kind.
    """
    path = as_path(value, "the output")
    if os.path.isdir(path) or str(value).endswith(("/", os.sep)):
        raise PidnetError(f"cannot write {value}: it is a folder; name a file")
    if blocker := next(filter(os.path.isfile, path.parents), None):
        raise PidnetError(f"cannot write {path}: {blocker} is a file, not a folder")
    for source in inputs:
        with suppress(OSError):  # one of the two does not exist
            if isinstance(source, str | os.PathLike) and path.samefile(source):
                raise PidnetError(f"writing {path} would overwrite an input; choose another name")
    if (found := kind_of(path)) not in (None, kind):
        raise PidnetError(f"writing would overwrite the {found} {path}; choose another name")
    return path


def output_folder(value: object) -> Path:
    """Validate an output folder's path, before the work starts."""
    path = as_path(value, "the output")
    if blocker := next(filter(os.path.isfile, (path, *path.parents)), None):
        raise PidnetError(f"cannot write to {path}: {blocker} is a file, not a folder")
    return path


@contextmanager
def atomic_writer(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file, and rename it to `path` once the block has finished.

    Without `sync` this is atomic if the process is killed, but not in a power cut.
    """
    target = path.resolve()  # write through a link, as a plain open() would
    partial = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.partial")
    try:
        if path.exists() and not path.is_file():  # a pipe or device must not be replaced
            with path.open("wb") as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise PidnetError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_partial_files(path: Path) -> None:
    """Delete what killed runs left of their attempts to replace a file."""
    target = path.resolve()
    for file in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            file.unlink()


def write_bytes(path: Path, data: bytes, *, sync: bool = True) -> None:
    """Replace a file atomically."""
    with atomic_writer(path, sync=sync) as file:
        file.write(data)


def shell_path(path: object) -> str:
    """Write a path so that it can be pasted into a shell as an argument."""
    text = str(path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)
