"""pidnet-train"""

import os
from argparse import Namespace
from collections.abc import Sequence

from pidnet_deploy.cli import shell
from pidnet_deploy.core.files import shell_path
from pidnet_deploy.report.summaries import training_summary
from pidnet_deploy.training import train
from pidnet_deploy.training.recipe import NAMES, resolve_recipe


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = shell.Parser(prog="pidnet-train", description="Train a network on labelled images.")
    add = parser.add_argument
    add("--data", required=True, metavar="D", help="a data set; docs/data.md lists the formats")
    add("--variant", metavar=shell.VARIANT_NAMES, help="default: that of --weights, or s")
    add(
        "--recipe",
        metavar="FILE",
        help=f"a TOML file, or {', '.join(NAMES)}, or such as table2-row1",
    )
    add(
        "--weights",
        metavar="W",
        help="a checkpoint to start from, or cityscapes, imagenet, camvid, camvid-fast or random",
    )
    add(
        "--classes",
        metavar="FILE",
        help="a class file, or cityscapes or camvid (default: the data's own, or its masks' ids)",
    )
    shell.add_label_options(parser)
    add("--epochs", type=int, metavar="N", help="default: the recipe's, or 100")
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="over all processes (default: the recipe's, or 8)",
    )
    add("--seed", type=int, metavar="N")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if torch has one)")
    add("--resume", action="store_true", help="continue the run in DIR")
    add(
        "-o",
        dest="folder",
        metavar="DIR",
        help="default: the network's name in runs/, such as runs/pidnet_s",
    )
    return shell.run(parser, _train, argv)


def _train(arguments: Namespace) -> int:
    with shell.logging_to_stderr():
        done = train(**vars(arguments), progress=True)
    if os.environ.get("RANK", "0") == "0":
        weights = shell_path(done.best)
        classifier = resolve_recipe(arguments.recipe).task == "classification"
        print(training_summary(done.best, done.score, classifier))
        if classifier:
            print(f"Next: pidnet-train --weights {weights} --data D -o DIR")
        else:
            print(f"Next: pidnet-export --weights {weights}")
            data = shell.data_arguments(arguments.data, shell.data_options(arguments))
            print(f"  or: pidnet-deploy --weights {weights} {data}")
    return 0


if __name__ == "__main__":  # for `torchrun -m pidnet_deploy.cli.train`
    raise SystemExit(main())
