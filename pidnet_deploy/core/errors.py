"""The errors that the library raises, and the import of optional requirements."""

import importlib
import os
from collections.abc import Collection
from typing import Any

# ONNX Runtime, OpenVINO and NNCF send usage data unless these are set before they are imported.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}


class PidnetError(Exception):
    """Bad input or a missing requirement. Commands exit 2."""


class CheckError(PidnetError):
    """A model ran, and its result was wrong. Commands exit 1."""


class UnsupportedError(PidnetError):
    """One backend cannot run this model here, though another may."""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse an argument that is not one of its choices."""
    if value not in choices:
        raise PidnetError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def install_hint(extra: str) -> str:
    """Say how to install one of the package's extras."""
    return f'install pidnet-deploy\'s [{extra}] extra (in a checkout: pip install ".[{extra}]")'


def require(module: str, extra: str) -> Any:
    """Import an optional module with its telemetry off, or name the extra that brings it."""
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise PidnetError(f"this needs {module} ({error}): {install_hint(extra)}") from error


def summary(error: BaseException) -> str:
    """Return another library's error as one line of bounded length."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-240:]}"
