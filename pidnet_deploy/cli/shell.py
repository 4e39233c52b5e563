"""What the commands share: argument types, exit codes and error reporting."""

import io
import logging
import math
import os
import re
import shlex
import signal
import sys
import time
import warnings
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, get_args

from pidnet_deploy.artifacts.card import PACKAGED, Precision
from pidnet_deploy.core.addresses import redact
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.runtime.select import BACKENDS

_SECONDS_TO_TIDY_UP = 2


class Parser(ArgumentParser):
    """Reports a mistake in one line."""

    given: Sequence[str] = ()  # the command's arguments

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {redact(message, self.given)} (see --help)\n")


def run(parser: Parser, command: Callable[[Namespace], int], argv: Sequence[str] | None) -> int:
    """Run a command, and return its exit code."""
    parser.given = sys.argv[1:] if argv is None else argv
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # any name prints on any console
    warnings.filterwarnings("ignore", module="PIL")  # what matters of it comes as our own error
    try:
        with _interruptible():
            code = command(arguments)
        sys.stdout.flush()
        return code
    except PidnetError as error:
        print(f"{parser.prog}: error: {redact(str(error), parser.given)}", file=sys.stderr)
        return 1 if isinstance(error, CheckError) else 2
    except MemoryError:
        print(f"{parser.prog}: error: out of memory; use a smaller size or batch", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


@contextmanager
def _interruptible() -> Iterator[None]:
    """Tidy up after a request to end, or a closed terminal, as after Ctrl-C."""
    latest = -math.inf

    def interrupt(*unused: object) -> None:
        nonlocal latest
        if time.monotonic() - latest > _SECONDS_TO_TIDY_UP:  # signals often come in pairs
            latest = time.monotonic()
            raise KeyboardInterrupt

    numbers = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    wanted = [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN]  # as under nohup
    before = {number: signal.signal(number, interrupt) for number in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def showing_the_log() -> Iterator[None]:
    """Print the library's account of its steps on stderr."""
    logger, handler = logging.getLogger("pidnet_deploy"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def quote(path: object) -> str:
    """Write a path so that it can be pasted into a shell as an argument."""
    text = str(path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)


def counted(count: int, noun: str) -> str:
    """Write "1 image" or "2 images"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def dimensions(form: str, *counts: int, dynamic: bool = False) -> Callable[[str], object]:
    """Return an argument type for numbers joined by x."""

    def parse(text: str) -> object:
        if dynamic and text.lower() == "dynamic":
            return "dynamic"
        parts = re.split(r"\s*[xX\u00d7,]\s*", text.strip())
        if len(parts) not in counts or not all(re.fullmatch(r"[0-9]{1,9}", part) for part in parts):
            raise ArgumentTypeError(f"expected {form}{' or dynamic' * dynamic}, not {text!r}")
        return int(parts[0]) if counts == (1,) else tuple(map(int, parts))

    return parse


def add_model_options(parser: Parser) -> None:
    """Add the options that say more about the weights."""
    parser.add_argument(
        "--variant", metavar="{s,m,l}", help="chooses among named weights (default: s)"
    )
    parser.add_argument(
        "--classes",
        metavar="FILE",
        help="one class a line, as name or name,r,g,b; or cityscapes, camvid or camvid-authors",
    )


def add_weights_options(parser: Parser) -> None:
    """Add the options that choose the weights to start from."""
    parser.add_argument(
        "--weights",
        default=PACKAGED,
        metavar="W",
        help=f"a checkpoint, cityscapes, random or {PACKAGED} (the default: demonstration weights)",
    )
    add_model_options(parser)


def add_data_options(parser: Parser) -> None:
    """Add the options that name the images to score on."""
    parser.add_argument(
        "--data", metavar="D", help="a data set or a folder of images (default: a drawn scene)"
    )
    parser.add_argument("--split", help="default: val, or the only one")


def add_gate_options(parser: Parser, drop: str, agreement: str) -> None:
    """Add the options that set the baseline and the limits. The arguments describe defaults."""
    add = parser.add_argument
    add("--against", metavar="OLD", help="a model file to compare with, in place of PyTorch")
    add("--max-miou-drop", type=float, metavar="X", help=f"in points (default: {drop})")
    add(
        "--max-class-drop",
        type=_class_drop,
        action=_Merge,
        nargs="+",
        metavar="X|NAME=X",
        help="in points of IoU, for every class or for one (default: five times --max-miou-drop)",
    )
    add("--min-miou", type=float, metavar="X", help="a floor, in percent (default: none)")
    add("--min-agreement", type=float, metavar="X", help=f"from 0 to 1 (default: {agreement})")
    add(
        "--max-logit-error",
        type=float,
        metavar="X",
        help="for each class, as a share of the logits' size (default: follows --min-agreement)",
    )


def _class_drop(text: str) -> tuple[str | None, float]:
    name, equals, points = text.rpartition("=")
    try:
        return name.strip() if equals else None, float(points)
    except ValueError:
        raise ArgumentTypeError(f"expected a number or NAME=NUMBER, not {text!r}") from None


class _Merge(Action):
    """Collects (key, value) pairs in one dict, over every use of an option."""

    def __call__(self, parser: ArgumentParser, found: Namespace, pairs: Any, *unused: Any) -> None:
        setattr(found, self.dest, (getattr(found, self.dest) or {}) | dict(pairs))


def add_precision_options(parser: Parser, default: str) -> None:
    """Add the options that choose a graph's precision."""
    group = parser.add_mutually_exclusive_group()
    for name, text in (("fp16", f"FP16 (default: {default})"), ("int8", "INT8, with --calib")):
        group.add_argument(
            f"--{name}",
            dest="precision",
            action="store_const",
            const=name,
            help=f"compute in {text}",
        )
    parser.add_argument(
        "--calib", metavar="D", help="images like those that the model will see; no labels needed"
    )


def add_engine_options(parser: Parser) -> None:
    """Add the options of `Segmenter`."""
    parser.add_argument(
        "--engine",
        required=True,
        metavar="FILE",
        help="a plan, an ONNX file, a checkpoint or a weights name",
    )
    add_model_options(parser)
    parser.add_argument(
        "--backend",
        type=str.lower,
        choices=BACKENDS,
        help="default: the fastest one installed that keeps the file's precision",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument(
        "--precision", type=str.lower, choices=get_args(Precision), help="default: the file's"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="default: every core")
    parser.add_argument(
        "--size",
        type=dimensions("HEIGHTxWIDTH", 2),
        metavar="HxW",
        help="run a checkpoint or a dynamic file at this size (default: each image's own)",
    )


def engine_options(arguments: Namespace) -> dict[str, Any]:
    """Return `Segmenter`'s keyword arguments."""
    names = ("variant", "classes", "backend", "device", "precision", "threads", "size")
    return {name: getattr(arguments, name) for name in names}
