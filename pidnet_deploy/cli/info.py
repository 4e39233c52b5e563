"""pidnet-info"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from pidnet_deploy.artifacts.plan import card_path
from pidnet_deploy.cli import shell
from pidnet_deploy.core.files import output_path, write_bytes


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = shell.Parser(
        prog="pidnet-info",
        description="Say what a model's file is, what it needs and how large its network is.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="a checkpoint, a weights name, an ONNX file or an engine")
    add("--variant", metavar=shell.VARIANT_NAMES, help="chooses among named weights (default: s)")
    add("--json", metavar="FILE", help="also write it all as JSON")
    return shell.run(parser, _show, argv)


def _show(arguments: Namespace) -> int:
    from pidnet_deploy.deployment.info import file_info
    from pidnet_deploy.report.result_files import to_json
    from pidnet_deploy.report.summaries import info_summary

    info = file_info(arguments.file, arguments.variant, progress=True)
    if arguments.json:
        path = output_path(arguments.json, None, arguments.file, card_path(Path(arguments.file)))
        write_bytes(path, to_json(info))
    print(info_summary(info))
    return 0
