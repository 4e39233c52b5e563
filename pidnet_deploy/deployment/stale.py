"""The engines that earlier runs left in the folder."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from pidnet_deploy.artifacts.card import METADATA_KEY, Card, parse_card
from pidnet_deploy.artifacts.plan import card_path
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, as_path, read_bytes, read_text
from pidnet_deploy.deployment.result_cache import ResultCache

_log = logging.getLogger(__name__)
_OUR_NAME = re.compile(r"pidnet_[\w-]+_\d+x\d+_(fp32|fp16|int8)(_logits)?\.(onnx|plan)")


def check_not_an_engine_of(folder: Path, against: PathLike | None) -> None:
    """Refuse a baseline that this run could replace or remove."""
    if against is None:
        return
    for path in _engines(folder):
        if path.resolve() == as_path(against, "--against").resolve():
            raise PidnetError(
                f"--against {against} is an engine in the output folder, which a run may replace;"
                " choose another -o, or copy the file elsewhere first"
            )


def note_unmeasured(folder: Path, made: Collection[str]) -> list[str]:
    """Name the engines in the folder that this run's report does not cover."""
    names = ", ".join(path.name for path in _engines(folder) if str(path) not in made)
    return [f"this report does not cover these files of earlier runs: {names}"] * bool(names)


def remove_stale_engines(folder: Path, card: Card, ledger: ResultCache) -> list[str]:
    """Remove them, and return notes on files that have such a name but that no run left so."""
    notes = []
    for path in _engines(folder):
        if not _is_of_another_model(path, card):
            continue
        files = [path, card_path(path)] if path.suffix == ".plan" else [path]
        if ledger.made(files):
            _log.info("Removing %s, which was made from other weights or classes", path)
            ledger.remove(files)
        else:
            notes.append(f"{path.name} holds other weights; it was kept, as it may be your own")
    return notes


def _engines(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("pidnet_*")) if _OUR_NAME.fullmatch(path.name)]


def _is_of_another_model(path: Path, card: Card) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        if path.suffix == ".plan":
            found = parse_card(read_text(card_path(path)), path)
        else:
            entries = onnx.load_model_from_string(read_bytes(path)).metadata_props
            found = parse_card({e.key: e.value for e in entries}.get(METADATA_KEY, ""), path)
    except (
        PidnetError,
        DecodeError,
    ):  # a damaged file is no engine, and is made again if it is needed
        return False
    same_classes = (found.classes, found.palette) == (card.classes, card.palette)
    return not (same_classes and found.weights.sha256 == card.weights.sha256)
