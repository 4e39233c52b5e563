"""pidnet-deploy"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from pidnet_deploy.artifacts.card import PACKAGED
from pidnet_deploy.cli import shell


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = shell.Parser(
        prog="pidnet-deploy",
        description="Build every engine that this machine can, measure each beside PyTorch, and"
        " pick the fastest inside an accuracy budget; or with --max-latency, the most accurate"
        " that fits your frame time. Exits 1 if nothing fits.",
    )
    shell.add_weights_options(parser, several=True)
    shell.add_data_options(parser)
    add = parser.add_argument
    add("--calib", metavar="D", help="images to calibrate INT8 on (default: some of --data)")
    text = "pick the most accurate engine whose median and p99 are at most this many milliseconds"
    add("--max-latency", type=float, metavar="MS", help=text)
    agreement = "0.98; 0 with --max-latency, --max-miou-drop, or labels and another model"
    shell.add_gate_options(parser, "0.5, or none with --max-latency", agreement)
    text = "one or more to try (default: the weights' own or the data's; smaller for --max-latency)"
    parser.add_size("--size", text, dest="sizes", action="extend", nargs="+", default=[])
    add("--device", help="cpu, cuda or cuda:N (default: the CPU and the first GPU)")
    add("--threads", type=int, metavar="N", help="default: every core")
    add("--seconds", type=float, default=1.0, help="how long to time each engine (default: 1)")
    add("--fresh", action="store_true", help="reuse nothing from an earlier run")
    add("-o", dest="folder", default="deploy", metavar="DIR", help="default: deploy")
    shell.add_foreign_options(parser)
    return shell.run(parser, _deploy, argv)


def _deploy(arguments: Namespace) -> int:
    from pidnet_deploy.deployment.folder import report_names
    from pidnet_deploy.deployment.run import deploy
    from pidnet_deploy.report.deploy import format_deploy

    arguments.weights = arguments.weights or PACKAGED
    with shell.logging_to_stderr():
        result = deploy(**vars(arguments), progress=True)
    page, results = report_names(result.kept_earlier)
    print(format_deploy(result, f"{Path(arguments.folder, page)} and {results}"))
    return 0 if result.passed else 1
