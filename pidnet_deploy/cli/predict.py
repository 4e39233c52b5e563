"""pidnet-predict"""

import sys
from argparse import Namespace
from collections.abc import Sequence

from pidnet_deploy.cli import shell
from pidnet_deploy.core.errors import PidnetError, require
from pidnet_deploy.core.files import output_folder
from pidnet_deploy.prediction.job import Job
from pidnet_deploy.prediction.outputs import Outputs, is_output
from pidnet_deploy.prediction.sources import find_sources
from pidnet_deploy.report.summaries import counted
from pidnet_deploy.runtime.segmenter import Segmenter

_SEGMENTER_OPTIONS = ("variant", "classes", "backend", "device", "precision", "threads", "size")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = shell.Parser(
        prog="pidnet-predict",
        description="Segment images, videos and cameras, and write their masks as palette PNGs."
        " An unreadable input is named, the others are finished, and the exit code is 2.",
    )
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="an image, a video, a folder, a quoted pattern, a camera's number or rtsp://...",
    )
    shell.add_engine_options(parser)
    add("-o", dest="folder", default="predictions", metavar="DIR", help="default: predictions")
    add("--overlay", action="store_true", help="also write overlays: JPEG, or MP4 for video")
    add("--no-masks", dest="masks", action="store_false", help="write only the overlays")
    return shell.run(parser, _predict, argv)


def _predict(arguments: Namespace) -> int:
    if not (arguments.masks or arguments.overlay):
        raise PidnetError("--no-masks leaves nothing to write; add --overlay")
    errors = []

    def on_error(error: PidnetError) -> None:
        errors.append(str(error))
        print(f"pidnet-predict: error: {error}", file=sys.stderr)

    folder = output_folder(arguments.folder)
    if not (sources := find_sources(arguments.sources, is_output, on_error)):
        return 2
    if any(source.kind != "image" for source in sources):
        require("av", "video")
    options = {name: getattr(arguments, name) for name in _SEGMENTER_OPTIONS}
    with Segmenter(arguments.engine, progress=True, **options) as segmenter:
        outputs = Outputs(folder, segmenter)
        job = Job(segmenter, outputs, on_error, arguments.masks, arguments.overlay, progress=True)
        try:
            job.run(sources)
        except KeyboardInterrupt:
            print(job.finish(), end="")
            raise
        print(job.finish(), end="")
    if errors and job.written:
        print(f"{counted(len(errors), 'input')} failed; see above.")
    return 2 if errors else 0
