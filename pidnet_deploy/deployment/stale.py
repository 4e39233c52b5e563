"""Removing the engines that an earlier run made from other weights."""

import logging
import re
from pathlib import Path

from pidnet_deploy.card import Card, parse_card
from pidnet_deploy.deployment.ledger import Ledger
from pidnet_deploy.engines.plan import card_path
from pidnet_deploy.errors import PidnetError
from pidnet_deploy.files import read_bytes, read_text

_log = logging.getLogger(__name__)
_OUR_NAME = re.compile(r"pidnet_[\w-]+_\d+x\d+_(fp32|fp16|int8)(_logits)?\.(onnx|plan)")


def remove_stale_engines(folder: Path, card: Card, ledger: Ledger) -> list[str]:
    """Remove them, and return notes on files that have such a name but that no run left so."""
    notes = []
    for path in sorted(folder.glob("pidnet_*")):
        if not _OUR_NAME.fullmatch(path.name) or not _is_of_another_model(path, card):
            continue
        files = [path, card_path(path)] if path.suffix == ".plan" else [path]
        if ledger.made(files):
            _log.info("Removing %s, which was made from other weights or classes", path)
            ledger.remove(files)
        else:
            notes.append(f"{path.name} holds other weights; it was kept, as it may be your own")
    return notes


def _is_of_another_model(path: Path, card: Card) -> bool:
    from pidnet_deploy.export.graph import parse_model

    try:
        if path.suffix == ".plan":
            found = parse_card(read_text(card_path(path)), path)
        else:
            found = parse_model(read_bytes(path), path)[1]
    except PidnetError:  # a damaged file is no engine, and is made again if it is needed
        return False
    same_classes = (found.classes, found.palette) == (card.classes, card.palette)
    return not (same_classes and found.weights.sha256 == card.weights.sha256)
