"""pidnet-export"""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import get_args

from pidnet_deploy.artifacts.card import Output
from pidnet_deploy.cli import shell
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import shell_path
from pidnet_deploy.export import Exported, Format, export_onnx
from pidnet_deploy.report.summaries import export_summary, plain_interface

_TRITON_BATCH = 8


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = shell.Parser(
        prog="pidnet-export",
        description="Fuse a checkpoint, check it against PyTorch, and write it as ONNX.",
    )
    shell.add_weights_options(parser)
    add = parser.add_argument
    add("--onnx", action="store_true", help="write ONNX (the default)")
    text = "all but the default, onnx, take normalised float NCHW and give the logits"
    parser.add_choice("--format", get_args(Format), text)
    add(
        "--size",
        type=shell.dimensions("HEIGHTxWIDTH", 2, word="dynamic"),
        metavar="HxW|dynamic",
        help="default: the weights' own, or for a checkpoint 1024x2048",
    )
    add(
        "--batch-size",
        type=shell.dimensions("a number", 1, word="dynamic"),
        metavar="N|dynamic",
        help=f"default: 1. For --triton it is the largest batch (default: {_TRITON_BATCH})",
    )
    shell.add_precision_options(parser, "FP32")
    add("--tensorrt", action="store_true", help="write INT8 in TensorRT's form, as trtexec needs")
    parser.add_choice(
        "--output", get_args(Output), "what the graph computes beside the logits (default: mask)"
    )
    place = parser.add_mutually_exclusive_group().add_argument
    place(
        "-o", dest="file", metavar="FILE", help="default: the network's name, such as pidnet_s.onnx"
    )
    place("--triton", metavar="DIR", help="write a Triton Inference Server model repository")
    place("--deepstream", metavar="DIR", help="write a model and a config for DeepStream's nvinfer")
    shell.add_foreign_options(parser)
    return shell.run(parser, _export, argv)


def _export(arguments: Namespace) -> int:
    names = "variant classes size precision calib bits tensorrt output format mean std bgr".split()
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    export = partial(export_onnx, arguments.weights, **given, progress=True)
    batch = 1 if arguments.batch_size is None else arguments.batch_size
    if arguments.format not in (None, "onnx"):
        if arguments.triton is not None or arguments.deepstream is not None:
            raise PidnetError(
                "--triton and --deepstream have their own formats; leave --format out"
            )
        done = export(path=arguments.file, batch_size=batch)
        hints = [plain_interface(done.path, done.card)]
    elif arguments.triton is not None:
        done, hints = _for_triton(export, arguments)
    elif arguments.deepstream is not None:
        done, hints = _for_deepstream(export, arguments, batch)
    else:
        done = export(path=arguments.file, batch_size=batch)
        file = shell_path(done.path)
        hints = [f"Next: pidnet-build-engine {file} --fp16", f"  or: pidnet-bench --engine {file}"]
        if done.card.calibration:
            hints = [
                f"Next: pidnet-bench --engine {file} --data FOLDER",
                f"  or, with TensorRT on the target GPU: pidnet-build-engine {file}",
            ]
    print(export_summary(done.path, done.card, done.error), *hints, sep="\n")
    return 0


def _for_triton(export: "partial[Exported]", arguments: Namespace) -> tuple[Exported, list[str]]:
    from pidnet_deploy.export.serving import write_triton

    max_batch = _TRITON_BATCH if arguments.batch_size in (None, "dynamic") else arguments.batch_size
    done = write_triton(export, arguments.triton, max_batch)
    serve = f"tritonserver --model-repository {shell_path(arguments.triton)}"
    height, width = done.card.size or (1088, 2048)
    options = f"--output {done.card.output} --max-shape {max_batch}x{height}x{width}"
    build = f"pidnet-build-engine {shell_path(done.path)} {options}"
    return done, [
        f"Next: {serve}",
        f"  or, for TensorRT, with the server's own release: {build}",
        f"  and then: {serve} --model-config-name tensorrt",
    ]


def _for_deepstream(
    export: "partial[Exported]", arguments: Namespace, batch: int
) -> tuple[Exported, list[str]]:
    from pidnet_deploy.export.serving import write_deepstream

    if "dynamic" in (arguments.size, arguments.batch_size) or arguments.precision == "int8":
        raise PidnetError("--deepstream needs a fixed size and batch size, and FP32 or FP16")
    if arguments.output not in (None, "probabilities"):
        raise PidnetError("DeepStream's parser reads probabilities; leave --output out")
    done = write_deepstream(export, arguments.deepstream, batch)
    config = shell_path(done.path.with_name("config_infer.txt"))
    return done, [f"Next, in a pipeline: nvinfer config-file-path={config}"]
