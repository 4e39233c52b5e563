"""The largest inputs that are accepted. docs/reference.md lists them for users."""

from numbers import Integral

from pidnet_deploy.core.errors import PidnetError

MAX_SIDE = 16_384
MAX_PIXELS = 2**26  # an image, or a whole batch; twice an 8K frame
MAX_BATCH = 256
MAX_THREADS = 1024
MAX_CLASSES = 256  # masks are uint8
MAX_MODEL_BYTES = 2**31 - 1  # also the most that one ONNX file can hold
MAX_TEXT_BYTES = 2**26
MAX_ANNOTATION_BYTES = 2**32  # of one JSON file
MAX_MASK_VALUE = 2**16 - 1


def check_size(height: int, width: int, what: str, batch: int = 1) -> None:
    """Refuse an empty or oversized image or batch."""
    if not 1 <= batch <= MAX_BATCH:
        raise PidnetError(f"the batch size must be from 1 to {MAX_BATCH}, not {batch}")
    if min(height, width) < 1:
        raise PidnetError(f"{what} is {height}x{width}: it has no pixels")
    if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
        raise PidnetError(
            f"{what} is {height}x{width}; the limit is {MAX_SIDE:,} pixels a side"
            f" and {MAX_PIXELS:,} in all"
        )
    if batch * height * width > MAX_PIXELS:
        raise PidnetError(
            f"a batch of {batch} at {height}x{width} is past the limit of {MAX_PIXELS:,} pixels"
        )


def checked_size(size: object) -> tuple[int, int]:
    """Validate a `size` argument."""
    match size:
        case (Integral() as height, Integral() as width):
            check_size(int(height), int(width), "the size")
            return int(height), int(width)
    raise PidnetError(f"size must be (height, width), not {size!r}")


def check_class_count(count: int, what: str) -> None:
    """Refuse a class count that a uint8 mask cannot hold."""
    if not 1 <= count <= MAX_CLASSES:
        raise PidnetError(f"{what} has {count} classes; a uint8 mask holds 1 to {MAX_CLASSES}")


def check_threads(threads: object) -> None:
    """Validate a `threads` argument, which may be None."""
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise PidnetError(f"threads must be from 1 to {MAX_THREADS}, not {threads!r}")
