"""pidnet-build-engine"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from pidnet_deploy.artifacts.card import Output, format_size
from pidnet_deploy.artifacts.plan import card_path, details
from pidnet_deploy.cli import shell
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.export.engines import build_cpu_engine, build_engine


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = shell.Parser(
        prog="pidnet-build-engine",
        description="Build a TensorRT plan from an ONNX file, and write its card beside it.",
    )
    add = parser.add_argument
    add("onnx", nargs="?", metavar="FILE.onnx", help="default: the only one in this folder")
    shell.add_precision_options(parser, "as the ONNX file does")
    add(
        "--output",
        type=str.lower,
        choices=get_args(Output),
        help="what the plan computes beside the logits, for programs that do not use Segmenter"
        " (default: logits; in a Triton repository, what its config lists)",
    )
    add("-o", dest="file", metavar="FILE", help="default: the ONNX file's name, with .plan")
    for flag, meaning in (("min", "smallest"), ("opt", "usual"), ("max", "largest")):
        add(
            f"--{flag}-shape",
            type=shell.dimensions("HEIGHTxWIDTH or BATCHxHEIGHTxWIDTH", 2, 3),
            metavar="[Nx]HxW",
            help=f"the {meaning} input of a dynamic file",
        )
    add("--workspace", type=int, metavar="MIB", help="the most scratch memory for one layer")
    add("--device", metavar="N", help="the GPU to build for (default: 0)")
    add("--timing-cache", metavar="FILE", help="default: one in the cache folder")
    add("--rtx", action="store_true", help="use TensorRT-RTX although TensorRT is installed too")
    add(
        "--sm",
        type=int,
        action="append",
        metavar="N",
        help="an architecture for TensorRT-RTX, such as 86, 89 or 120; may be repeated",
    )
    add("--cpu", action="store_true", help="build FILE.cpu, the C++ library's fastest CPU engine")
    return shell.run(parser, _build, argv)


def _only_onnx_file() -> Path:
    files = sorted(Path().glob("[!.]*.[oO][nN][nN][xX]"))
    files = [file for file in files if file.name.startswith("pidnet_")] or files
    if not files:
        raise PidnetError("there is no ONNX file in this folder; name one, or run pidnet-export")
    if len(files) > 1:
        raise PidnetError(f"name the ONNX file to build: {', '.join(map(str, files))}")
    return files[0]


def _build_for_cpu(arguments: Namespace) -> int:
    if any(value for name, value in vars(arguments).items() if name not in ("onnx", "file", "cpu")):
        raise PidnetError(
            "--cpu takes only -o: a CPU engine gives masks, at its ONNX file's size and precision"
        )
    source = arguments.onnx or _only_onnx_file()
    done = build_cpu_engine(source, arguments.file)
    print(f"Wrote {done.path}, for processors like this one: {done.card.describe()}")
    print("Next: open it with pidnet::Segmenter in C++")
    print(f"  or measure its kernels: pidnet-bench --engine {shell.quote(source)} --backend native")
    return 0


def _build(arguments: Namespace) -> int:
    if arguments.cpu:
        return _build_for_cpu(arguments)
    done = build_engine(
        arguments.onnx or _only_onnx_file(),
        arguments.file,
        precision=arguments.precision,
        calib=arguments.calib,
        output=arguments.output,
        min_shape=arguments.min_shape,
        opt_shape=arguments.opt_shape,
        max_shape=arguments.max_shape,
        workspace_mib=arguments.workspace,
        device=arguments.device,
        timing_cache=arguments.timing_cache,
        rtx=arguments.rtx,
        sm=arguments.sm or (),
        progress=True,
    )
    plan = details(done.card)
    print(f"Wrote {done.path} and {card_path(done.path).name}: {done.card.describe()}")
    print(f"Built by {plan.module} {plan.version} for {plan.target}.")
    if done.card.output == "logits":
        print(
            "It ends at the logits, and Segmenter makes the mask. For other programs: --output mask"
        )
    else:
        print(f"It outputs the {done.card.output} and the logits.")
    if plan.module == "tensorrt_rtx" and done.path.name == "model.plan":
        print("Triton Inference Server does not load it; build in the server's own container.")
    if arguments.calib and done.card.calibration:
        print(done.card.calibration.describe())
    if plan.minimum != plan.maximum:
        least, usual, most = map(format_size, (plan.minimum, plan.usual, plan.maximum))
        print(f"It takes {least} to {most}, and is tuned for {usual}.")
    print(f"Next, on that GPU: pidnet-bench --engine {shell.quote(done.path)}")
    return 0
