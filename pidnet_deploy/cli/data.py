"""pidnet-data"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from pidnet_deploy.cli import shell
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import output_path, write_bytes
from pidnet_deploy.data import plain_layout
from pidnet_deploy.data.options import DataOptions
from pidnet_deploy.data.summary import survey
from pidnet_deploy.report import result_files
from pidnet_deploy.report.data import data_page, format_data


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = shell.Parser(
        prog="pidnet-data",
        description="Read a whole data set as training would, and show what was understood.",
    )
    add = parser.add_argument
    add("data", metavar="DIR", help="a data set, or its annotation file; see docs/data.md")
    add(
        "--classes",
        metavar="FILE",
        help="a class file (default: the data's own, or its masks' ids)",
    )
    shell.add_label_options(parser)
    add("--json", metavar="FILE", help="also write the figures as JSON")
    add(
        "--report",
        nargs="?",
        const="data_report.html",
        metavar="FILE",
        help="also write a page with overlays (default: data_report.html)",
    )
    add("-o", dest="folder", metavar="OUT", help="convert to images, masks and classes.txt in OUT")
    return shell.run(parser, _show, argv)


def _show(arguments: Namespace) -> int:
    files = [*filter(None, (arguments.json, arguments.report))]
    for file in files:
        path = output_path(file, None, arguments.data, arguments.classes)
        result_files.check_replaceable(path, "pidnet-data", "choose another name")
    if len({Path(file).resolve() for file in files}) < len(files):
        raise PidnetError("--json and --report name the same file")
    out = None if arguments.folder is None else plain_layout.check_output(arguments.folder)
    options = shell.data_options(arguments)
    found = survey(arguments.data, options, progress=True)
    print(format_data(summary := found.summary()), flush=True)
    if out:
        plain_layout.write_plain(found, out, progress=True)
    if arguments.json:
        write_bytes(Path(arguments.json), result_files.to_json(summary))
    if arguments.report:
        write_bytes(Path(arguments.report), data_page(found, summary))
    for output in filter(None, (out, *files)):
        print(f"Wrote {output}")
    if found.reader:
        same = shell.data_arguments(arguments.data, options)
        converted = shell.data_arguments(out, DataOptions(bits=options.bits))
        print(f"Next: pidnet-train {converted if out else same} --weights camvid")
    return 0
