"""An outcome as it is stored: with inputs known by name, since users pass the folder on."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from pidnet_deploy.deployment.results import Outcome


def without_folders(outcome: Outcome, paths: Iterable[object]) -> Outcome:
    """Shorten these paths to their last part, wherever a note or a command mentions them."""
    names = {}
    for path in (Path(path) for path in paths if isinstance(path, str | os.PathLike)):
        name = os.path.basename(os.path.abspath(path))
        if path.parts[1:]:
            names[shlex.quote(str(path))], names[str(path)] = shlex.quote(name), name
    if not names:
        return outcome
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))

    def shorten(text: str) -> str:
        return re.sub(rf"(?<![\w./-])(?:{pattern})", lambda match: names[match[0]], text)

    return replace(
        outcome,
        candidates=[replace(one, note=shorten(one.note)) for one in outcome.candidates],
        notes=[*map(shorten, outcome.notes)],
        final=replace(outcome.final, notes=[*map(shorten, outcome.final.notes)]),
    )
