"""Keeping stream URLs out of messages: their user, password, path and query may be secret."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath

from pidnet_deploy.core.errors import PidnetError

STREAM = re.compile(r"(rtsps?|rtmps?|rtp|srt|tcp|udp)://", re.IGNORECASE)
_HIDDEN = "(address not shown)"
# Even a mistyped address has a scheme and a slash, user:password@, host:port/, or a query.
_LIKE_AN_ADDRESS = re.compile(r"\w\w\s*[:;]\s*[/\\]|^\W*\w+//|:[^/]*@|:\d+[/?]|\?\w+=")
_HOST = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?", re.IGNORECASE)


def looks_like_an_address(text: str) -> bool:
    """Say whether an argument is an address, perhaps a mistyped one."""
    return _LIKE_AN_ADDRESS.search(text) is not None


def public_part(address: str) -> str:
    """Return the scheme, host and port, or a placeholder if they might be part of a password."""
    if parts := re.fullmatch(r"(?s)\s*([a-zA-Z]{2,5})://([^/?#]*)(.*)", address):
        scheme, authority, rest = parts.groups()
        host = authority.rpartition("@")[2].strip()
        # With an @ further on, the / or ? before it may be inside the password.
        if "@" not in rest and _HOST.fullmatch(host):
            return f"{scheme}://{host}"
    return _HIDDEN


def refuse_address(value: str | os.PathLike[str]) -> None:
    """Refuse an address where a file is expected, before any message can repeat it."""
    text = re.sub(r"^(\w\w+):/(?!/)", r"\1://", os.fsdecode(value))  # a Path turns // into /
    if re.search(r"\w://|:[^/]*@", text) and not os.path.lexists(value):
        raise PidnetError(f"{public_part(text)} is an address; pass a file")


def redact(message: str, arguments: Iterable[str]) -> str:
    """In a message, replace each address from a command's arguments with its public part."""
    values = {re.sub(r"^(--[\w-]+=|-o(?=.))", "", argument) for argument in arguments}
    for value in sorted(filter(looks_like_an_address, values), key=len, reverse=True):
        if not os.path.lexists(value) and public_part(value) != value.strip():
            forms = value, repr(value)[1:-1], str(PurePath(value)), value.lower()
            for form in forms:
                message = message.replace(form, public_part(value))
    return message
