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
from pidnet_deploy.runtime.segmenter import Segmenter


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
    failures = 0

    def fail(error: PidnetError) -> None:
        nonlocal failures
        failures += 1
        print(f"pidnet-predict: error: {error}", file=sys.stderr)

    folder = output_folder(arguments.folder)
    if not (sources := find_sources(arguments.sources, is_output, fail)):
        return 2
    if any(source.kind != "image" for source in sources):
        require("av", "video")
    with Segmenter(arguments.engine, progress=True, **shell.engine_options(arguments)) as segmenter:
        outputs = Outputs(folder, segmenter)
        job = Job(
            segmenter,
            outputs,
            fail,
            masks=arguments.masks,
            overlay=arguments.overlay,
            progress=True,
        )
        try:
            job.run(sources)
        except KeyboardInterrupt:
            _summarise(job, segmenter, outputs, any(source.live for source in sources))
            raise
        _summarise(job, segmenter, outputs, any(source.live for source in sources))
    if failures and job.written:
        print(f"{shell.counted(failures, 'input')} failed; see above.")
    return 2 if failures else 0


def _summarise(job: Job, segmenter: Segmenter, outputs: Outputs, live: bool) -> None:
    if not job.written:
        return
    outputs.write_legend()
    counts = {"image": job.images, "frame": job.frames}
    done = " and ".join(shell.counted(count, noun) for noun, count in counts.items() if count)
    total = job.images + job.frames
    rate = f", {(total - 1) / job.seconds:.1f} a second" if total > 10 else ""
    print(
        f"Segmented {done}{rate}: {segmenter.backend} on {segmenter.device},"
        f" {segmenter.precision.upper()}, {segmenter.card.weights.describe()}"
    )
    if live:
        print(f"Dropped {shell.counted(job.dropped, 'frame')} to keep up.")
    files = ", ".join(map(str, job.written[:4])) + " and more" * (len(job.written) > 4)
    print(f"Wrote {files}, with {outputs.legend}")
