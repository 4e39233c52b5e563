"""Loading TensorRT or TensorRT-RTX, and collecting its error messages."""

import logging
from collections import deque
from functools import cache
from importlib.util import find_spec
from typing import Any

from pidnet_deploy.artifacts.card import TensorRt
from pidnet_deploy.core.errors import PidnetError, install_hint, require, summary
from pidnet_deploy.runtime.gpu.driver import cuda_version

EXTRAS: dict[TensorRt, str] = {"tensorrt": "tensorrt", "tensorrt_rtx": "rtx"}
_STRONG_TYPING_COMPLETE = (10, 12)
_log = logging.getLogger(__name__)


class Library:
    """One TensorRT module, with the one logger that it keeps for the whole process."""

    def __init__(self, name: TensorRt) -> None:
        self.name = name
        self.module = trt = require(name, EXTRAS[name])
        self.rtx = name == "tensorrt_rtx"
        self.version: str = trt.__version__
        self.release = tuple(int(part) for part in self.version.split(".")[:2])
        if not self.rtx and self.release < (10, 3):
            raise PidnetError(f"TensorRT {self.version} is too old; 10.3 or later is needed")
        self._errors = errors = deque[str](maxlen=3)

        class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message)
                _log.debug("%s", message)

        self.logger = Logger()

    @property
    def strongly_typed(self) -> bool:
        """Say whether precision comes from the graph's types, and not from the builder's flags."""
        return self.rtx or self.release >= _STRONG_TYPING_COMPLETE

    def check_driver(self) -> None:
        """Refuse a driver that is too old for the installed wheels. TensorRT can crash on one."""
        supported, minor = cuda_version()
        wheels = [major for major in (12, 13) if _has_wheel(f"{self.name}_cu{major}")]
        if wheels and min(wheels) > supported:
            advice = "upgrade the driver"
            if supported == 12:
                advice += f", or in a new environment {install_hint(f'{EXTRAS[self.name]}-cu12')}"
            raise PidnetError(
                f"{self.name} {self.version} is built for CUDA {min(wheels)}, and the NVIDIA driver"
                f" supports CUDA {supported}.{minor}; {advice}"
            )

    def start(self, kind: Any) -> Any:
        """Return a new `Builder` or `Runtime` of the module."""
        try:
            return kind(self.logger)
        except TypeError as error:  # how the bindings report a null pointer
            advice = "Check with nvidia-smi that the driver supports its CUDA release"
            raise self.failure(f"{self.name} {self.version} cannot start", advice) from error

    def forget_errors(self) -> None:
        """Clear the logged errors, so that `failure` reports only what follows."""
        self._errors.clear()

    def failure(self, what: str, advice: str = "") -> PidnetError:
        """Turn a None or False from TensorRT into an error with its own reasons."""
        reasons = summary(RuntimeError("; ".join(self._errors) or "it gave no reason"))
        self._errors.clear()
        return PidnetError(f"{what}: {reasons}{advice and '. '}{advice}")


def _has_wheel(name: str) -> bool:
    from importlib import metadata  # which is slow to import

    return any(metadata.distributions(name=name))


@cache
def library(name: TensorRt) -> Library:
    """Return the process's one handle to a module."""
    return Library(name)


def installed() -> list[TensorRt]:
    """List the TensorRT modules that can be imported, or say how to get one."""
    names = [name for name in EXTRAS if find_spec(name)]
    if not names:
        raise PidnetError(
            f"TensorRT is not installed: {install_hint('tensorrt')},"
            " or [rtx] for TensorRT-RTX, which builds with no GPU"
        )
    return names
