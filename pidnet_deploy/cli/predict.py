"""pidnet-predict"""

import sys
from argparse import Namespace
from collections.abc import Sequence

from pidnet_deploy.cli import shell
from pidnet_deploy.core.errors import PidnetError, require
from pidnet_deploy.core.files import output_folder
from pidnet_deploy.imaging.frames import checked_roi
from pidnet_deploy.prediction.job import Job
from pidnet_deploy.prediction.outputs import Outputs, is_output
from pidnet_deploy.prediction.records import RecordFormat
from pidnet_deploy.prediction.sources import find_sources
from pidnet_deploy.report.summaries import counted
from pidnet_deploy.runtime.segmenter import Segmenter
from pidnet_deploy.runtime.smoothing import DEFAULT_STRENGTH, Smoother

_SEGMENTER_OPTIONS = (
    "variant",
    "classes",
    "backend",
    "device",
    "precision",
    "threads",
    "size",
    "tile",
    "bits",
)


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
    add("--legend", action="store_true", help="as --overlay, with the classes' names in a corner")
    add("--no-masks", dest="masks", action="store_false", help="write only overlays or JSON")
    add("--json", action="store_true", help="print a line of JSON for each frame, with its areas")
    add("--polygons", action="store_true", help="as --json, with each class's outlines")
    add("--confidence", action="store_true", help="as --json, with each class's mean confidence")
    add("--tile", action="store_true", help="keep a large image's scale, with overlapping tiles")
    add("--roi", type=int, nargs=4, metavar=("X", "Y", "W", "H"), help="segment only this region")
    shell.add_bits_option(parser)
    add(
        "--smooth",
        action="store_true",
        help="lessen flicker in video, or in a folder of its frames",
    )
    add(
        "--smooth-strength",
        type=float,
        metavar="X",
        help=f"as --smooth, by up to X in a logit (default: {DEFAULT_STRENGTH})",
    )
    return shell.run(parser, _predict, argv)


def _predict(arguments: Namespace) -> int:
    overlay, roi = (
        arguments.overlay or arguments.legend,
        arguments.roi and checked_roi(arguments.roi),
    )
    records = None
    if arguments.json or arguments.polygons or arguments.confidence:
        records = RecordFormat(roi, arguments.polygons, arguments.confidence)
    if not (arguments.masks or overlay or records):
        raise PidnetError("--no-masks leaves nothing to write; add --overlay or --json")
    smooth = arguments.smooth if arguments.smooth_strength is None else arguments.smooth_strength
    Smoother(smooth)  # which validates it
    messages = sys.stderr if records else sys.stdout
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
        job = Job(
            segmenter,
            Outputs(folder, segmenter, (roi, smooth, arguments.legend)),
            on_error,
            masks=arguments.masks,
            overlay=overlay,
            progress=True,
            legend=arguments.legend,
            roi=roi,
            smooth=smooth,
            records=records,
            on_record=_print_line,
        )
        try:
            job.run(sources)
        except KeyboardInterrupt:
            print(job.finish(), end="", file=messages)
            raise
        print(job.finish(), end="", file=messages)
    if errors and job.written:
        print(f"{counted(len(errors), 'input')} failed; see above.", file=messages)
    return 2 if errors else 0


def _print_line(line: bytes) -> None:
    try:
        sys.stdout.buffer.write(line)  # JSON is UTF-8 on any console
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        shell.discard_stdout()
        raise PidnetError(f"cannot write the JSON: {error.strerror}") from error
