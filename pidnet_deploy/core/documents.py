"""Parsing JSON and YAML, with errors that name the file."""

from typing import Any

import msgspec

from pidnet_deploy.core.errors import PidnetError, summary

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def parse_json(data: bytes | str, source: object, kind: Any = Any) -> Any:
    """Parse JSON as this type. A `msgspec.Raw` in it is a view of `data`, and not a copy."""
    marked = isinstance(data, bytes) and data.startswith(_BYTE_ORDER_MARK)
    try:
        view = memoryview(data)[3:] if isinstance(data, bytes) and marked else data
        return msgspec.json.decode(view, type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PidnetError(f"cannot read {source}: {summary(error).replace('$.', '')}") from error


def parse_yaml(text: str, source: object) -> Any:
    """Parse YAML into lists, dicts and strings only, so that a class named `no` keeps its name."""
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise PidnetError(f"cannot read {source}: {' '.join(str(error).split())[:200]}") from error
