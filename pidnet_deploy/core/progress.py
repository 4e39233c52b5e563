"""Progress bars, on stderr."""

import sys
from typing import Any


def bar(description: str, show: bool, iterable: Any = None, **options: Any) -> Any:
    """Return a tqdm bar."""
    from tqdm import tqdm

    # A log file cannot redraw a line, so in one the bar appears late and updates rarely.
    terminal = sys.stderr and sys.stderr.isatty()
    options = ({"leave": False} if terminal else {"delay": 3, "mininterval": 10}) | options
    return tqdm(iterable, description, disable=not show, **options)
