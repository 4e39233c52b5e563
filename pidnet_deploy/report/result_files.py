"""The JSON files and pages of results: what they may hold, and when they may be replaced."""

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import printable, read_bytes
from pidnet_deploy.core.limits import MAX_TEXT_BYTES
from pidnet_deploy.evaluation.results import DeployResult

Command = Literal["pidnet-bench", "pidnet-deploy", "pidnet-compress", "pidnet-data"]

# The pages of every release have the first, and the other commands' also have their own.
_IN_EVERY_PAGE, _IN_DEPLOY_PAGE = b"<h2>Machine, versions and method</h2>", b"<dt>Choosing</dt>"
_IN_COMPRESS_PAGE = b"<dt>Pruning</dt>"
_IN_DATA_PAGE = b'<meta name="generator" content="pidnet-data">'


def to_json(results: object) -> bytes:
    """Return the text of a results file."""
    return msgspec.json.format(msgspec.json.encode(results)) + b"\n"


def without_folders(result: DeployResult, paths: Iterable[object]) -> DeployResult:
    """Shorten these paths to their last part in notes and commands: users pass the files on."""
    names = {}
    for path in (Path(path) for path in paths if isinstance(path, str | os.PathLike)):
        name = os.path.basename(os.path.abspath(path))
        if len(path.parts) > 1:
            names[shlex.quote(str(path))], names[str(path)] = shlex.quote(name), name
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))

    def shorten(text: str) -> str:
        if names:
            text = re.sub(rf"(?<![\w./-])(?:{pattern})", lambda match: names[match[0]], text)
        return printable(text)

    advice = result.compress
    return replace(
        result,
        candidates=[replace(one, note=shorten(one.note)) for one in result.candidates],
        notes=[*map(shorten, result.notes)],
        final=replace(result.final, notes=[*map(shorten, result.final.notes)]),
        compress=advice and replace(advice, command=shorten(advice.command)),
    )


def written_by(path: Path) -> Command | None:
    """Name the command whose JSON or page this is, if it is one."""
    if not os.path.isfile(path):
        return None
    with suppress(PidnetError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        data = read_bytes(path, MAX_TEXT_BYTES)
        if _IN_DATA_PAGE in data:
            return "pidnet-data"
        if _IN_EVERY_PAGE in data and _IN_COMPRESS_PAGE in data:
            return "pidnet-compress"
        if _IN_EVERY_PAGE in data:
            return "pidnet-deploy" if _IN_DEPLOY_PAGE in data else "pidnet-bench"
        keys = msgspec.json.decode(data, type=dict[str, msgspec.Raw]).keys()
        if keys >= {"format_title", "splits"}:
            return "pidnet-data"
        if keys >= {"passed", "trials"}:
            return "pidnet-compress"
        if keys >= {"passed", "gate"}:
            return "pidnet-bench"
        if keys >= {"passed", "candidates"}:
            return "pidnet-deploy"
    return None


def check_replaceable(path: Path, command: Command, advice: str) -> None:
    """Refuse to write over a file that this command did not write."""
    if os.path.isfile(path) and path.stat().st_size and written_by(path) != command:
        raise PidnetError(
            f"writing would overwrite {path}, which {command} did not write; move it, or {advice}"
        )


def move_to_previous(paths: Iterable[Path]) -> None:
    """Rename the bench's earlier results, so that a run which fails leaves no verdict."""
    for path in paths:
        if written_by(path) != "pidnet-bench":
            continue
        check_replaceable(previous := _previous(path), "pidnet-bench", "choose another name")
        try:
            path.resolve().replace(previous)
        except OSError as error:
            raise PidnetError(f"cannot replace {path}: {error.strerror}") from error


def remove_previous(path: Path) -> None:
    """Remove what `move_to_previous` kept, once the new results have been written."""
    if written_by(previous := _previous(path)) == "pidnet-bench":
        with suppress(OSError):
            previous.unlink()


def _previous(path: Path) -> Path:
    return Path(f"{path.resolve()}.previous")
