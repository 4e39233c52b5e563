"""The engines that earlier runs left in the output folder."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from pidnet_deploy.artifacts.card import Card, parse_card, stored_card
from pidnet_deploy.artifacts.plan import card_path
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, as_path, read_bytes, read_text
from pidnet_deploy.deployment.result_cache import ResultCache
from pidnet_deploy.deployment.weights import hashed_stem

_ENGINE_NAME = re.compile(r"(?P<stem>[\w-]+)_\d+x\d+_(fp32|fp16|int8)(_logits)?\.(onnx|plan)")


def check_against_is_safe(folder: Path, card: Card, against: PathLike) -> None:
    """Refuse a baseline file that this run could replace or remove."""
    if as_path(against, "--against").resolve() in map(Path.resolve, _engines(folder, card)):
        raise PidnetError(
            f"--against {against} is an engine in the output folder, which a run may replace;"
            " choose another -o, or copy the file elsewhere first"
        )


def note_unmeasured(folder: Path, card: Card, built: Collection[str]) -> list[str]:
    """Return a note that names the folder's engines which this run's report does not cover."""
    names = ", ".join(path.name for path in _engines(folder, card) if str(path) not in built)
    return [f"this report does not cover these files of earlier runs: {names}"] if names else []


def holds_results(folder: Path, card: Card, reports: Sequence[Path]) -> bool:
    """Say whether an earlier run has left a report or an engine."""
    return any(report.is_file() for report in reports) or any(_engines(folder, card))


def remove_outdated(folder: Path, cards: Sequence[Card], cache: ResultCache) -> list[str]:
    """Remove the engines that runs built from other weights or classes, and note any others."""
    notes, wanted = [], [(card.weights.sha256, card.classes, card.palette) for card in cards]
    for path in _engines(folder, cards[0]):
        stored = _read_card(path)  # a damaged file is left, and is built again if it is needed
        if not stored or (stored.weights.sha256, stored.classes, stored.palette) in wanted:
            continue
        files = [path, card_path(path)] if path.suffix == ".plan" else [path]
        if not cache.remove_outdated(files):
            notes.append(f"{path.name} holds other weights; it was kept, as it may be your own")
    return notes


def _engines(folder: Path, card: Card) -> Iterator[Path]:
    """Yield the files that are named as a run would name them, for this network or their own."""
    for path in sorted(folder.glob("*")):
        if not (name := _ENGINE_NAME.fullmatch(path.name)):
            continue
        owner = card if name["stem"] == card.file_stem else _read_card(path)
        if owner and (name["stem"] == owner.file_stem or name["stem"] == hashed_stem(owner)):
            yield path


def _read_card(path: Path) -> Card | None:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        if path.suffix == ".plan":
            return parse_card(read_text(card_path(path)), path)
        entries = onnx.load_model_from_string(read_bytes(path)).metadata_props
        return stored_card({entry.key: entry.value for entry in entries}, path)
    except (PidnetError, DecodeError):
        return None
