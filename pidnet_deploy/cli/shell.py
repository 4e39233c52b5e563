"""What the commands share: argument types, exit codes and error reporting."""

import io
import logging
import math
import os
import re
import signal
import sys
import time
import warnings
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, get_args

from pidnet_deploy.artifacts.card import ORIGINAL, PACKAGED, PACKAGED_FAST, Precision
from pidnet_deploy.core.addresses import redact
from pidnet_deploy.core.errors import CheckError, PidnetError
from pidnet_deploy.core.files import shell_path
from pidnet_deploy.core.version import VERSION
from pidnet_deploy.data.options import DataOptions, FormatName, Orientation
from pidnet_deploy.models.registry import preset_names
from pidnet_deploy.runtime.select import BACKENDS

VARIANT_NAMES = f"{{{','.join(preset_names())}}}"
_CLEAN_UP_SECONDS = 2


class Parser(ArgumentParser):
    """Reports a usage error in one line."""

    argv: Sequence[str] = ()  # so that any address among the arguments can be redacted

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {redact(message, self.argv)} (see --help)\n")

    def add_choice(self, flag: str, choices: Sequence[str], text: str) -> None:
        """Add an option that takes one of these words, in any letter case."""
        self.add_argument(flag, type=str.lower, choices=choices, help=text)

    def add_size(self, flag: str, text: str, **more: Any) -> None:
        """Add an option that takes HEIGHTxWIDTH."""
        self.add_argument(
            flag, type=dimensions("HEIGHTxWIDTH", 2), metavar="HxW", help=text, **more
        )


def run(parser: Parser, command: Callable[[Namespace], int], argv: Sequence[str] | None) -> int:
    """Run a command, and return its exit code."""
    parser.argv = sys.argv[1:] if argv is None else argv
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # any name prints on any console
    warnings.filterwarnings("ignore", module="PIL")  # we raise our own errors for bad images
    try:
        with _interruptible():
            code = command(arguments)
        sys.stdout.flush()
        return code
    except PidnetError as error:
        print(f"{parser.prog}: error: {redact(str(error), parser.argv)}", file=sys.stderr)
        return 1 if isinstance(error, CheckError) else 2
    except MemoryError:
        print(f"{parser.prog}: error: out of memory; use a smaller size or batch", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        discard_stdout()
        return 141


def discard_stdout() -> None:
    """Keep Python from failing again at exit, once stdout cannot be written."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _interruptible() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into KeyboardInterrupt, so that they clean up as Ctrl-C does."""
    latest = -math.inf

    def interrupt(*unused: object) -> None:
        nonlocal latest
        if time.monotonic() - latest > _CLEAN_UP_SECONDS:  # signals often come in pairs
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
def logging_to_stderr() -> Iterator[None]:
    """Print the library's INFO messages on stderr."""
    logger, handler = logging.getLogger("pidnet_deploy"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def dimensions(form: str, *counts: int, word: str | None = None) -> Callable[[str], object]:
    """Return an argument type for a size such as 360x480, which has any of `counts` numbers.

    It also takes `word`, if one is given.
    """

    def parse(text: str) -> object:
        if text.lower() == word:
            return word
        parts = re.split(r"\s*[xX\u00d7,]\s*", text.strip())
        if len(parts) not in counts or not all(re.fullmatch(r"[0-9]{1,9}", part) for part in parts):
            expected = f"{form} or {word}" if word else form
            raise ArgumentTypeError(f"expected {expected}, not {text!r}")
        return int(parts[0]) if counts == (1,) else tuple(map(int, parts))

    return parse


def add_model_options(parser: Parser) -> None:
    """Add the options that give the weights' variant and class names."""
    parser.add_argument(
        "--variant", metavar=VARIANT_NAMES, help="chooses among named weights (default: s)"
    )
    parser.add_argument(
        "--classes",
        metavar="FILE",
        help="one class a line, as name or name,r,g,b; or cityscapes, camvid or camvid-authors",
    )


def add_weights_options(parser: Parser, *, several: bool = False) -> None:
    """Add the options that choose the weights. With `several`, they are a list, or else None."""
    text = f"a checkpoint, cityscapes, random, {PACKAGED_FAST} or {PACKAGED} (the default)"
    text += "; the last two are demonstration weights"
    if several:
        text += ". Give several to choose among them"
        parser.add_argument("--weights", action="extend", nargs="+", metavar="W", help=text)
    else:
        parser.add_argument("--weights", default=PACKAGED, metavar="W", help=text)
    add_model_options(parser)


def add_foreign_options(parser: Parser) -> None:
    """Add the options that describe the input of an ONNX file from other tools."""
    group = parser.add_argument_group(
        "--weights can be an ONNX file from other tools, with float NCHW in and class scores out"
    )
    for name in ("mean", "std"):
        text = f"the {name} that it was trained with, for pixels from 0 to 1"
        group.add_argument(f"--{name}", type=float, nargs=3, metavar=("R", "G", "B"), help=text)
    group.add_argument("--bgr", action="store_true", help="it reads BGR")


def add_data_options(parser: Parser) -> None:
    """Add the options that name the images to score on."""
    parser.add_argument(
        "--data", metavar="D", help="a data set or a folder of images (default: a drawn scene)"
    )
    parser.add_argument("--split", help="default: val, or the only one")
    add_label_options(parser)


def add_label_options(parser: Parser) -> None:
    """Add the options that say how to read a data set's labels, apart from `--classes`."""
    parser.add_argument(
        "--void",
        action="extend",
        nargs="+",
        default=[],
        metavar="V",
        help="ids, r,g,b colours or class names that mean no label, as 255 does",
    )
    text = "whether masks fit photos with an EXIF orientation as they are shown, or as stored"
    parser.add_choice("--mask-orientation", get_args(Orientation), text)
    parser.add_choice("--data-format", get_args(FormatName), "where a folder holds two formats")
    add_bits_option(parser)


def add_bits_option(parser: Parser) -> None:
    """Add the option that gives a camera's bit depth."""
    text = "the depth of the data in 16-bit images, such as 10 or 12"
    parser.add_argument("--bits", type=int, metavar="N", help=text)


def data_arguments(data: object, options: DataOptions) -> str:
    """Write the arguments with which another command reads the same data in the same way."""
    classes = [] if options.classes is None else [("--classes", options.classes)]
    pairs = [("--data", data), *classes, *options.arguments()]
    return " ".join(f"{flag} {shell_path(value)}" for flag, value in pairs)


def data_options(arguments: Namespace) -> DataOptions:
    """Collect the options that `add_label_options` added, and `--classes`."""
    return DataOptions(
        arguments.classes,
        arguments.void,
        arguments.mask_orientation,
        arguments.data_format,
        arguments.bits,
    )


def add_gate_options(parser: Parser, drop: str, agreement: str, *, logits: bool = True) -> None:
    """Add the options that set the baseline and the limits. The arguments describe defaults."""
    add = parser.add_argument
    add(
        "--against",
        metavar="OLD",
        help="a model file to compare with, as the baseline for accuracy",
    )
    add("--max-miou-drop", type=float, metavar="X", help=f"in points (default: {drop})")
    add(
        "--max-class-drop",
        type=_class_drop,
        action=_MergePairs,
        nargs="+",
        metavar="X|NAME=X",
        help="in points of IoU, for every class or for one (default: five times --max-miou-drop)",
    )
    add("--min-miou", type=float, metavar="X", help="in percent (default: none)")
    add("--min-agreement", type=float, metavar="X", help=f"from 0 to 1 (default: {agreement})")
    if logits:
        add(
            "--max-logit-error",
            type=float,
            metavar="X",
            help="for each class, a share of the logits' size (default: follows --min-agreement)",
        )


def _class_drop(text: str) -> tuple[str | None, float]:
    name, equals, points = text.rpartition("=")
    try:
        return name.strip() if equals else None, float(points)
    except ValueError:
        raise ArgumentTypeError(f"expected a number or NAME=NUMBER, not {text!r}") from None


class _MergePairs(Action):
    """Collects (key, value) pairs in one dict, over every use of an option."""

    def __call__(self, parser: ArgumentParser, parsed: Namespace, pairs: Any, *unused: Any) -> None:
        setattr(parsed, self.dest, (getattr(parsed, self.dest) or {}) | dict(pairs))


def add_precision_options(parser: Parser, default: str) -> None:
    """Add the options that choose a graph's precision."""
    group = parser.add_mutually_exclusive_group()
    add = partial(group.add_argument, dest="precision", action="store_const")
    add("--fp16", const="fp16", help=f"compute in FP16 (default: {default})")
    add("--int8", const="int8", help="compute in INT8, with --calib")
    parser.add_argument(
        "--calib", metavar="D", help="images like those that the model will see; no labels needed"
    )
    add_bits_option(parser)


def add_engine_options(parser: Parser) -> None:
    """Add the options of `Segmenter`."""
    add = parser.add_argument
    add(
        "--engine",
        required=True,
        metavar="FILE",
        help="a plan, an ONNX file, a checkpoint or a weights name",
    )
    add_model_options(parser)
    parser.add_choice(
        "--backend", BACKENDS, "default: the fastest one installed that keeps the file's precision"
    )
    add("--device", help="cpu, cuda or cuda:N")
    parser.add_choice("--precision", get_args(Precision), "default: the file's")
    add("--threads", type=int, metavar="N", help="default: every core")
    add(
        "--size",
        type=dimensions("HEIGHTxWIDTH", 2, word=ORIGINAL),
        metavar=f"HxW|{ORIGINAL}",
        help="run a checkpoint or a dynamic file at this size, or at each image's own"
        " (default: the size that the weights were trained at, if it is known)",
    )
