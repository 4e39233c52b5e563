"""pidnet-build-engine"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from pidnet_deploy.artifacts.card import Output, file_stem
from pidnet_deploy.cli import shell
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import shell_path
from pidnet_deploy.export.engines import build_cpu_engine, build_engine
from pidnet_deploy.models.registry import ARCHITECTURES
from pidnet_deploy.report.summaries import engine_summary


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = shell.Parser(
        prog="pidnet-build-engine",
        description="Build a TensorRT plan from an ONNX file, and write its card beside it.",
    )
    add = parser.add_argument
    add("onnx", nargs="?", metavar="FILE.onnx", help="default: the only one in this folder")
    shell.add_precision_options(parser, "as the ONNX file does")
    parser.add_choice(
        "--output",
        get_args(Output),
        "what the plan computes beside the logits, for programs that do not use Segmenter"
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
        default=[],
        metavar="N",
        help="an architecture for TensorRT-RTX, such as 86, 89 or 120; may be repeated",
    )
    add("--cpu", action="store_true", help="build FILE.cpu, the C++ library's fastest CPU engine")
    add(
        "--cpu-target",
        metavar="NAME",
        help="as --cpu, for another processor: x86-64-v3 (any with AVX2), znver4 and so on",
    )
    return shell.run(parser, _build, argv)


def _only_onnx_file() -> Path:
    files = sorted(Path().glob("[!.]*.[oO][nN][nN][xX]"))
    files = [file for file in files if not file.name.endswith(".plain.onnx")]
    default_names = tuple(file_stem(f"{each.label}-") for each in ARCHITECTURES)
    files = [file for file in files if file.name.startswith(default_names)] or files
    if not files:
        raise PidnetError("there is no ONNX file in this folder; name one, or run pidnet-export")
    if len(files) > 1:
        raise PidnetError(f"name the ONNX file to build: {', '.join(map(str, files))}")
    return files[0]


def _build(arguments: Namespace) -> int:
    options = dict(vars(arguments))
    options["workspace_mib"] = options.pop("workspace")
    source, file, cpu, target = map(options.pop, ("onnx", "file", "cpu", "cpu_target"))
    cpu = cpu or target is not None
    if cpu and any(options.values()):
        raise PidnetError(
            "--cpu takes only -o and --cpu-target; the ONNX file sets the size and the precision"
        )
    source = source or _only_onnx_file()
    if cpu:
        done = build_cpu_engine(source, file, cpu_target="native" if target is None else target)
        print(engine_summary(done.path, done.card, calibrated=False, cpu=target))
        print("Next: open it with pidnet::Segmenter in C++; see docs/embed.md")
        print(f"  or: pidnet-bench --engine {shell_path(done.path)}")
    else:
        done = build_engine(source, file, **options, progress=True)
        print(engine_summary(done.path, done.card, calibrated=bool(arguments.calib)))
        print(f"Next, on that GPU: pidnet-bench --engine {shell_path(done.path)}")
    return 0
