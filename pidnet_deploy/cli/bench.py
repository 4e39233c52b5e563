"""pidnet-bench"""

from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.artifacts.plan import card_path
from pidnet_deploy.cli import shell
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import output_path, printable, shell_path, write_bytes
from pidnet_deploy.imaging.images import Pixels, to_pixels
from pidnet_deploy.models import build_model
from pidnet_deploy.models.named import find_original
from pidnet_deploy.report import result_files
from pidnet_deploy.runtime.select import PlanNeedsGpuError

_INPUTS = ("engine", "weights", "against", "baseline", "classes", "data", "attention")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = shell.Parser(
        prog="pidnet-bench",
        description="Measure an engine's latency and accuracy beside PyTorch FP32."
        " Exits 1 if the engine is outside its gate.",
    )
    shell.add_engine_options(parser)
    shell.add_data_options(parser)
    add = parser.add_argument
    add("--weights", metavar="W", help="the engine's checkpoint, if it has moved")
    shell.add_gate_options(parser, "by precision", "by precision")
    add("--scales", type=float, nargs="+", default=[1.0], metavar="S", help="scales to average")
    parser.add_size("--baseline-size", "run PyTorch at this size (default: the engine's)")
    add("--flip", action="store_true", help="average in the prediction on the mirror image")
    add("--submission", metavar="DIR", help="write masks for Cityscapes' test server")
    add("--seconds", type=float, default=2.0, help="how long to time each model (default: 2)")
    add("--network-alone", action="store_true", help="also time the network alone, as papers do")
    _add_result_options(parser)
    add("--attention", metavar="IMAGE", help="as --report, with Pag's and Bag's maps for an image")
    add("--save-baseline", metavar="FILE", help="save PyTorch's masks, for a target without torch")
    add("--baseline", metavar="FILE", help="compare with a saved baseline in place of PyTorch")
    try:
        return shell.run(parser, _bench, argv)
    except SystemExit as stop:
        if stop.code:  # a mistyped option must not leave an earlier verdict either
            _move_old_results(argv)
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


def _move_old_results(argv: Sequence[str] | None) -> None:
    parser = ArgumentParser(add_help=False, exit_on_error=False)
    _add_result_options(parser)
    with suppress(ArgumentError, PidnetError):
        paths = vars(parser.parse_known_args(argv)[0]).values()
        result_files.move_to_previous(map(Path, filter(None, paths)))


def _bench(arguments: Namespace) -> int:
    if arguments.attention:
        arguments.report = arguments.report or "report.html"
    results = [*map(Path, filter(None, (arguments.json, arguments.report)))]
    result_files.move_to_previous(results)
    from pidnet_deploy.evaluation.bench import bench
    from pidnet_deploy.report.differences import WorstImages
    from pidnet_deploy.report.page import bench_page
    from pidnet_deploy.report.wording import format_report

    _check_outputs(arguments)
    options = {k: v for k, v in vars(arguments).items() if k not in ("json", "report", "attention")}
    image = to_pixels(arguments.attention, arguments.bits) if arguments.attention else None
    pictures = WorstImages() if arguments.report else None
    try:
        report = bench(**options, gallery=pictures, progress=True)
    except PlanNeedsGpuError as error:  # it ends with a command, which needs these options too
        names = ("data", "split", "weights", "against", "classes", "baseline", "save_baseline")
        given = {name.replace("_", "-"): options[name] for name in names if options[name]}
        rest = "".join(f" --{name} {shell_path(value)}" for name, value in given.items())
        rest += "".join(
            f" {k} {shell_path(v)}" for k, v in shell.data_options(arguments).arguments()
        )
        raise PidnetError(f"{error}{rest}") from error
    print(format_report(report))
    if arguments.json:
        write_bytes(Path(arguments.json), result_files.to_json(report))
    if pictures:
        more = [] if image is None else [_attention(arguments, report.card, image)]
        write_bytes(Path(arguments.report), bench_page(report, pictures.worst, *more))
    for path in results:
        result_files.remove_previous(path)
    for output in (arguments.json, arguments.report, arguments.save_baseline, arguments.submission):
        if output:
            print(f"Wrote {output}")
    return 0 if report.passed else 1


def _attention(arguments: Namespace, card: Card, image: Pixels) -> Any:
    """Return the report's section on attention, from the engine's own weights."""
    if card.foreign:
        print("Note: an imported ONNX file has no attention maps to show.")
        return None
    model = build_model(find_original(card, Path(arguments.engine), arguments.weights, False))
    from pidnet_deploy.report.attention import attention_section

    name = printable(Path(arguments.attention).name)
    return attention_section(model, image, name, card.size or card.trained_size)


def _check_outputs(arguments: Namespace) -> None:
    """Refuse outputs that would overwrite an input, a file of the user's or each other."""
    inputs = [getattr(arguments, name) for name in _INPUTS]
    models = map(Path, filter(None, (arguments.engine, arguments.against)))
    inputs += [card_path(model) for model in models if model.name]
    for output in filter(None, (arguments.json, arguments.report)):
        output_path(output, None, *inputs)
    if arguments.report:
        advice = "give --report another name"
        result_files.check_replaceable(Path(arguments.report), "pidnet-bench", advice)
    outputs = [*filter(None, (arguments.json, arguments.report, arguments.save_baseline))]
    if len({Path(output).resolve() for output in outputs}) < len(outputs):
        raise PidnetError("two of --json, --report and --save-baseline name the same file")
