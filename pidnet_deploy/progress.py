"""Progress bars, on stderr."""

import sys
from typing import Any


def bar(description: str, show: bool, iterable: Any = None, **options: Any) -> Any:
    """Return a tqdm bar. In a log file it is redrawn only now and then."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr and sys.stderr.isatty() else 10
    options = {"leave": False, "mininterval": interval, **options}
    return tqdm(iterable, description, disable=not show, **options)
