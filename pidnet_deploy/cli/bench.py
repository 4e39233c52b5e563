"""pidnet-bench"""

from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pidnet_deploy.artifacts.plan import card_path
from pidnet_deploy.cli import shell
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import output_path, write_bytes
from pidnet_deploy.report.verdict_files import (
    check_replaceable,
    drop_previous,
    set_aside,
    to_json,
)
from pidnet_deploy.runtime.select import PlanNeedsGpuError

_INPUTS = ("engine", "weights", "against", "baseline", "classes", "data")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = shell.Parser(
        prog="pidnet-bench",
        description="Measure an engine's latency and accuracy beside PyTorch FP32."
        " Exits 1 if the engine is outside its gate.",
    )
    shell.add_engine_options(parser)
    add = parser.add_argument
    shell.add_data_options(parser)
    add("--weights", metavar="W", help="the engine's checkpoint, if it has moved")
    shell.add_gate_options(parser, "by precision", "by precision")
    add(
        "--scales",
        type=float,
        nargs="+",
        default=[1.0],
        metavar="S",
        help="score with these sizes averaged",
    )
    add(
        "--baseline-size",
        type=shell.dimensions("HEIGHTxWIDTH", 2),
        metavar="HxW",
        help="run PyTorch at this size (default: the engine's)",
    )
    add("--flip", action="store_true", help="score with the mirror image averaged in")
    add("--submission", metavar="DIR", help="write masks for Cityscapes' test server")
    add("--seconds", type=float, default=2.0, help="of timing for each side (default: 2)")
    _add_result_options(parser)
    add("--save-baseline", metavar="FILE", help="save PyTorch's masks, for a target without torch")
    add("--baseline", metavar="FILE", help="compare with a saved baseline in place of PyTorch")
    try:
        return shell.run(parser, _bench, argv)
    except SystemExit as stop:
        if stop.code:  # a mistyped option must not leave an earlier verdict either
            _set_aside_results(argv)
        raise


def _add_result_options(parser: ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", help="also write the results as JSON")
    parser.add_argument(
        "--report",
        nargs="?",
        const="report.html",
        metavar="FILE",
        help="also write a page with charts and pictures (default: report.html)",
    )


def _set_aside_results(argv: Sequence[str] | None) -> None:
    parser = ArgumentParser(add_help=False, exit_on_error=False)
    _add_result_options(parser)
    with suppress(ArgumentError, PidnetError):
        set_aside(map(Path, filter(None, vars(parser.parse_known_args(argv)[0]).values())))


def _bench(arguments: Namespace) -> int:
    results = [*map(Path, filter(None, (arguments.json, arguments.report)))]
    set_aside(results)
    from pidnet_deploy.evaluation.bench import bench
    from pidnet_deploy.evaluation.gallery import Gallery
    from pidnet_deploy.report.page import bench_page
    from pidnet_deploy.report.table import format_report

    inputs = [getattr(arguments, name) for name in _INPUTS]
    models = map(Path, filter(None, (arguments.engine, arguments.against)))
    inputs += [card_path(model) for model in models if model.name]
    outputs = [*filter(None, (arguments.json, arguments.report, arguments.save_baseline))]
    for output in filter(None, (arguments.json, arguments.report)):
        output_path(output, None, *inputs)
    if arguments.report:
        check_replaceable(Path(arguments.report), "pidnet-bench", "give --report another name")
    if len({Path(output).resolve() for output in outputs}) < len(outputs):
        raise PidnetError("two of --json, --report and --save-baseline name the same file")
    gallery = Gallery() if arguments.report else None
    try:
        report = bench(
            arguments.engine,
            arguments.data,
            split=arguments.split,
            weights=arguments.weights,
            baseline=arguments.baseline,
            save_baseline=arguments.save_baseline,
            against=arguments.against,
            max_miou_drop=arguments.max_miou_drop,
            max_class_drop=arguments.max_class_drop,
            min_miou=arguments.min_miou,
            min_agreement=arguments.min_agreement,
            max_logit_error=arguments.max_logit_error,
            scales=arguments.scales,
            flip=arguments.flip,
            submission=arguments.submission,
            seconds=arguments.seconds,
            baseline_size=arguments.baseline_size,
            gallery=gallery,
            progress=True,
            **shell.engine_options(arguments),
        )
    except PlanNeedsGpuError as error:
        names = ("data", "split", "weights", "against", "classes", "baseline", "save_baseline")
        given = {name.replace("_", "-"): getattr(arguments, name) for name in names}
        rest = "".join(f" --{name} {shell.quote(value)}" for name, value in given.items() if value)
        raise PidnetError(f"{error}{rest}") from error
    print(format_report(report))
    if arguments.json:
        write_bytes(Path(arguments.json), to_json(report))
    if gallery:
        write_bytes(Path(arguments.report), bench_page(report, gallery.worst))
    for path in results:
        drop_previous(path)
    for output in filter(None, (*outputs, arguments.submission)):
        print(f"Wrote {output}")
    return 0 if report.passed else 1
