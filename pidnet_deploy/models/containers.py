"""Getting tensors out of a checkpoint file without running any code from it."""

import io
import json
import re
import threading
import warnings
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import safetensors.torch
import torch
from torch import Tensor

from pidnet_deploy.core.errors import PidnetError, summary
from pidnet_deploy.core.limits import MAX_MODEL_BYTES

RUN_KEY = "pidnet_run"  # in the metadata of a training run's saved state
# What training checkpoints pickle beside their tensors. None of it is ever imported or called.
_IGNORED_GLOBALS = (
    *(
        f"numpy.{core}.multiarray.{name}"
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
    "numpy.dtype",
    "numpy.ndarray",
    "builtins.getattr",
    "mmengine.logging.history_buffer.HistoryBuffer",
    "argparse.Namespace",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
)
_GLOBALS_LOCK = threading.Lock()  # torch keeps one list of allowed names for the process


class _Placeholder:
    """Takes the place of a pickled object, and discards its contents."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class Contents(NamedTuple):
    """The parts of a checkpoint that are used."""

    tensors: dict[str, Tensor]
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

    _check_sums(data, source)
    top = _unpickle(data, source)
    state = top
    for key in ("model", "state_dict", "model_state_dict"):
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    items = state.items() if isinstance(state, dict) else ()
    tensors = {k: v for k, v in items if isinstance(k, str) and isinstance(v, Tensor)}
    if not tensors:
        raise PidnetError(f"{source} is not a checkpoint: it holds no state dict")
    meta = top.get("meta")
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
    if data.startswith(b"PK"):
        try:
            with ZipFile(io.BytesIO(data)) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_MODEL_BYTES:
                    raise PidnetError(f"{source} unpacks to more than {MAX_MODEL_BYTES:,} bytes")
                for member in archive.infolist():
                    if member.CRC:  # 0 where they were turned off on saving
                        archive.read(member)
        except (BadZipFile, ValueError, RuntimeError, EOFError, OSError, zlib.error) as error:
            raise _damaged(source, error) from error


def _unpickle(data: bytes, source: object) -> Any:
    # torch keeps allowed objects in a set, so each name needs a class of its own.
    allowed: list[Any] = [(type("Ignored", (_Placeholder,), {}), name) for name in _IGNORED_GLOBALS]
    try:
        with _GLOBALS_LOCK, torch.serialization.safe_globals(allowed), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        if refused := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise PidnetError(
                f"{source} would run code ({refused[1]}) if it were loaded, and is refused;"
                " save model.state_dict() instead"
            ) from error
        if "TorchScript" in str(error):
            raise PidnetError(f"{source} is TorchScript; pass a saved state dict") from error
        raise _damaged(source, error) from error


def _damaged(source: object, error: Exception) -> PidnetError:
    reason = summary(error).split(". ")[0]
    return PidnetError(f"{source} is not a checkpoint, or is cut off or damaged ({reason})")
