"""Device names."""

import re

from pidnet_deploy.core.errors import PidnetError


def parse_device(device: object) -> int | None:
    """Return the GPU's number for "cuda", "cuda:1" or 1, and None for "cpu"."""
    text = str(device).lower()
    if text == "cpu":
        return None
    if match := re.fullmatch(r"(?:cuda|gpu)|(?:cuda:|gpu:)?([0-9]{1,4})", text):
        return int(match[1] or 0)
    raise PidnetError(f"unknown device {device!r}; use cpu, cuda or cuda:N")
