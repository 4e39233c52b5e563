"""Reading and writing files, with errors that name the file."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pidnet_deploy.errors import PidnetError
from pidnet_deploy.limits import MAX_MODEL_BYTES, MAX_TEXT_BYTES

PathLike = str | os.PathLike[str]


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
    """Make a file name fit for JSON, whatever bytes it holds."""
    return name.encode(errors="replace").decode()


def sha256(data: bytes) -> str:
    """Return the hash by which cards and caches know a file."""
    return hashlib.sha256(data).hexdigest()


def check_output(path: Path, *inputs: object) -> None:
    """Refuse, before the work starts, an output that is a folder or one of the inputs."""
    if path.is_dir():
        raise PidnetError(f"cannot write {path}: it is a folder; name a file")
    for source in inputs:
        with suppress(OSError):  # one of the two does not exist
            if isinstance(source, str | os.PathLike) and path.samefile(source):
                raise PidnetError(f"writing {path} would overwrite an input; choose another name")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once the block has finished."""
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
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise PidnetError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    """Replace a file atomically."""
    with replacing(path) as file:
        file.write(data)
