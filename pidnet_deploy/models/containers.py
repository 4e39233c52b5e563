"""Getting tensors out of a checkpoint file without running any code from it."""

import io
import json
import re
import threading
import warnings
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import safetensors.torch
import torch
from torch import Tensor

from pidnet_deploy.core.errors import PidnetError, summary
from pidnet_deploy.core.limits import MAX_MODEL_BYTES
from pidnet_deploy.models import legacy_files

RUN_KEY = "pidnet_run"  # in the metadata of a training run's saved state
# What training checkpoints pickle beside their tensors. None of it is ever imported or called.
_IGNORED_GLOBALS = (
    *(
        f"numpy.{core}.multiarray.{name}"
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
    *(
        f"builtins.{name}"
        for name in "getattr int float str bool list dict tuple range slice".split()
    ),
    *(f"datetime.{name}" for name in ("datetime", "date", "timedelta", "timezone")),
    *(f"pathlib{module}.{name}Path" for module in ("", "._local") for name in ("Posix", "Windows")),
    "numpy.dtype",
    "numpy.ndarray",
    "functools.partial",
    "mmengine.logging.history_buffer.HistoryBuffer",
)
# Any other class stands in as a dict, which may hold the weights. A function is refused.
_CLASS = re.compile(r"(?!subprocess\.)[\w.]*\._?[A-Z]\w*|collections\.defaultdict")
_MAX_CLASSES = 200
_MAX_DEPTH = 16
_MODULE_PARTS = "_parameters", "_buffers", "_modules"
_GLOBALS_LOCK = threading.Lock()  # torch keeps one list of allowed names for the process


class _Placeholder:
    """Takes the place of a pickled object, and discards its contents."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _AsDict:
    """Takes the place of a pickled class, and keeps its items and attributes."""

    def __new__(cls, *args: object) -> Any:
        return OrderedDict(args[0] if args and isinstance(args[0], dict) else {})


class _AsList:
    """Takes the place of `deque`."""

    def __new__(cls, *args: object) -> Any:
        return []


class Contents(NamedTuple):
    """The parts of a checkpoint that are used."""

    tensors: dict[str, Tensor]  # by their path through the file's dicts, joined with dots
    metadata: dict[str, str]  # safetensors'
    dataset_meta: dict[str, Any]  # mmsegmentation's


def unpack(data: bytes, source: object) -> Contents:
    """Parse safetensors, or either of PyTorch's formats."""
    if data[8:9] == b"{":
        return _unpack_safetensors(data, source)
    if not data.startswith((b"PK", b"\x80")):
        what = "not a checkpoint"
        if data[:256].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            what = "a web page, not a checkpoint; download it again"
        elif data.startswith(b"version https://git-lfs"):
            what = "a Git LFS pointer, not a checkpoint; run `git lfs pull`"
        raise PidnetError(f"{source} is {what}")

    if data.startswith(b"PK"):
        _check_sums(data, source)
    else:
        try:
            data = legacy_files.as_zip(data)
        except (ValueError, LookupError) as error:
            raise _damaged(source, error) from error
    top = _unpickle(data, source)
    if not (tensors := dict(_find_tensors(top, "", {}))):
        raise PidnetError(f"{source} is not a checkpoint: it holds no state dict")
    meta = top.get("meta") if isinstance(top, dict) else None
    dataset_meta = meta.get("dataset_meta") if isinstance(meta, dict) else None
    return Contents(tensors, {}, dataset_meta if isinstance(dataset_meta, dict) else {})


def pack(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> bytes:
    """Return a safetensors file."""
    plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    return safetensors.torch.save(plain, metadata or None)


def _unpack_safetensors(data: bytes, source: object) -> Contents:
    try:
        tensors = safetensors.torch.load(data)
    except (safetensors.SafetensorError, KeyError) as error:
        raise _damaged(source, error) from error
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return Contents(tensors, header.get("__metadata__") or {}, {})


def _check_sums(data: bytes, source: object) -> None:
    """torch ignores its zip's checksums, and damaged weights would pass every later check."""
    try:
        with ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_MODEL_BYTES:
                raise PidnetError(f"{source} unpacks to more than {MAX_MODEL_BYTES:,} bytes")
            for member in archive.infolist():
                if member.CRC:  # 0 where they were turned off on saving
                    archive.read(member)
    except (BadZipFile, ValueError, RuntimeError, EOFError, OSError, zlib.error) as error:
        raise _damaged(source, error) from error


def _find_tensors(
    value: object, path: str, seen: dict[int, object]
) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor in dicts, lists and pickled modules. A container is entered once."""
    if isinstance(value, Tensor):
        yield path.removesuffix("."), value
    if (
        not isinstance(value, dict | list | tuple)
        or id(value) in seen
        or path.count(".") > _MAX_DEPTH
    ):
        return
    seen[id(value)] = value
    attributes = getattr(value, "__dict__", {})
    if "_modules" in attributes:
        parts = [part for name in _MODULE_PARTS if isinstance(part := attributes.get(name), dict)]
    else:
        parts = [value or attributes] if isinstance(value, dict) else [dict(enumerate(value))]
    for key, item in (pair for part in parts for pair in part.items()):
        if isinstance(key, str | int) and isinstance(item, Tensor | dict | list | tuple):
            yield from _find_tensors(item, f"{path}{key}.", seen)


def _unpickle(data: bytes, source: object) -> Any:
    """Load with torch's restricted unpickler, and a stand-in for each class that it refuses."""
    stand_ins: dict[str, type] = dict.fromkeys(_IGNORED_GLOBALS, _Placeholder)
    stand_ins["collections.deque"] = _AsList
    while True:
        # torch keeps allowed objects in a set, so each name needs a class of its own.
        allowed: list[Any] = [(type("StandIn", (kind,), {}), k) for k, kind in stand_ins.items()]
        try:
            with (
                _GLOBALS_LOCK,
                torch.serialization.safe_globals(allowed),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise anything
            if "TorchScript" in str(error):
                raise PidnetError(f"{source} is TorchScript; pass a saved state dict") from error
            if not (refused := re.search(r"GLOBAL ([\w.]+)", str(error))):
                raise _damaged(source, error) from error
            name = refused[1]
            if name in stand_ins or not _CLASS.fullmatch(name) or len(stand_ins) > _MAX_CLASSES:
                raise PidnetError(
                    f"{source} would run code ({name}) if it were loaded, and is refused;"
                    " save model.state_dict() instead"
                ) from error
            stand_ins[name] = _AsDict


def _damaged(source: object, error: Exception) -> PidnetError:
    reason = summary(error).split(". ")[0]
    return PidnetError(f"{source} is not a checkpoint, or is cut off or damaged ({reason})")
