"""pidnet-compress"""

import math
import os
from argparse import Namespace
from collections.abc import Sequence
from typing import get_args

from pidnet_deploy.artifacts.card import Precision
from pidnet_deploy.cli import shell
from pidnet_deploy.compression import compress
from pidnet_deploy.compression.settings import (
    DEFAULT_AGREEMENT,
    DEFAULT_MINUTES,
    DEFAULT_MIOU_DROP,
)
from pidnet_deploy.core.files import shell_path
from pidnet_deploy.report.compress import format_compress
from pidnet_deploy.runtime.select import BACKENDS


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = shell.Parser(
        prog="pidnet-compress",
        description="Make a network faster: prune channels and blocks, and recover by distillation"
        " on your own images. Exits 1 if its best network misses the speed-up or the budget.",
    )
    add = parser.add_argument
    add("--weights", required=True, metavar="W", help="a checkpoint or a weights name")
    shell.add_model_options(parser)
    add("--data", required=True, metavar="D", help="a folder of images, or a data set with labels")
    shell.add_label_options(parser)
    add(
        "--speedup",
        type=float,
        metavar="X",
        help="the measured gain in latency to reach (default: the most that the budget allows)",
    )
    agreement = f"{DEFAULT_AGREEMENT:g}, or 0 with labels"
    shell.add_gate_options(parser, f"{DEFAULT_MIOU_DROP:g}", agreement, logits=False)
    add(
        "--minutes",
        type=float,
        metavar="N",
        help=f"how long the whole run takes (default: {DEFAULT_MINUTES:g}, or the resumed run's)",
    )
    add("--resume", action="store_true", help="continue the run in DIR; more --minutes extend it")
    add("--start-from", metavar="W", help="a pruned form of --weights, to train or prune further")
    parser.add_size("--size", "the size it will run at (default: the weights' own, or the data's)")
    parser.add_choice("--backend", BACKENDS, "to time on (default: the fastest one installed)")
    parser.add_choice("--precision", get_args(Precision), "to time and score in (default: fp32)")
    add(
        "--device",
        help="cpu, cuda or cuda:N, to train and time on (default: a GPU if there is one)",
    )
    add("--threads", type=int, metavar="N", help="to time with (default: every core)")
    add("--seed", type=int, default=0, metavar="N")
    add("-o", dest="folder", metavar="DIR", help="default: such as runs/pidnet_s_compressed")
    return shell.run(parser, _compress, argv)


def _compress(arguments: Namespace) -> int:
    with shell.logging_to_stderr():
        result = compress(**vars(arguments), progress=True)
    if os.environ.get("RANK", "0") != "0":
        return 0  # torchrun would stop the first process before it has printed
    print(format_compress(result))
    if result.passed:
        data = shell.data_arguments(arguments.data, shell.data_options(arguments))
        print(f"Next: pidnet-deploy --weights {shell_path(result.file)} {data}")
    else:
        longer = f"add --resume --minutes {math.ceil(3 * result.minutes)} to train for longer"
        lower = "ask for a lower --speedup with another -o"
        if result.wanted_speedup is None:
            print(f"Next: {longer}, or also allow a larger loss")
        elif (
            result.speedup < result.wanted_speedup and result.best.recovered and result.images_seen
        ):
            print(f"Next: {lower}")
        else:
            print(f"Next: {longer}, or {lower}")
    return 0 if result.passed else 1


if __name__ == "__main__":  # for `torchrun -m pidnet_deploy.cli.compress`
    raise SystemExit(main())
