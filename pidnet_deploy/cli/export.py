"""pidnet-export"""

from argparse import Namespace
from collections.abc import Sequence
from typing import get_args

from pidnet_deploy.card import Output
from pidnet_deploy.cli import shell
from pidnet_deploy.export import export_onnx


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = shell.Parser(
        prog="pidnet-export",
        description="Fuse a PIDNet checkpoint, check it against PyTorch, and write it as ONNX.",
    )
    add = parser.add_argument
    add("--weights", required=True, metavar="W", help="a checkpoint, or cityscapes or random")
    shell.add_model_options(parser)
    add("--onnx", action="store_true", help="write ONNX (the default)")
    add(
        "--size",
        type=shell.dimensions("HEIGHTxWIDTH", 2, dynamic=True),
        metavar="HxW|dynamic",
        help="default: the weights' own, or 1024x2048",
    )
    add(
        "--batch-size",
        type=shell.dimensions("a number", 1, dynamic=True),
        default=1,
        metavar="N|dynamic",
        help="default: 1",
    )
    shell.add_precision_options(parser, "FP32")
    add("--tensorrt", action="store_true", help="write INT8 in TensorRT's form, as trtexec needs")
    add(
        "--output",
        type=str.lower,
        choices=get_args(Output),
        default="mask",
        help="what the graph computes beside the logits (default: mask)",
    )
    add("-o", dest="file", metavar="FILE", help="default: pidnet_<variant>.onnx")
    return shell.run(parser, _export, argv)


def _export(arguments: Namespace) -> int:
    done = export_onnx(
        arguments.weights,
        arguments.file,
        variant=arguments.variant,
        classes=arguments.classes,
        size=arguments.size,
        batch_size=arguments.batch_size,
        precision=arguments.precision or "fp32",
        calib=arguments.calib,
        tensorrt=arguments.tensorrt,
        output=arguments.output,
        progress=True,
    )
    file = shell.quote(done.path)
    print(f"Wrote {done.path}: {done.card.describe()}")
    if done.card.calibration:
        print(done.card.calibration.describe())
        print(f"Next: pidnet-bench --engine {file} --data FOLDER")
        print(f"  or, with TensorRT on the target GPU: pidnet-build-engine {file}")
    else:
        print(f"Its logits differ from PyTorch's by {done.error:.1e} of their size.")
        print(f"Next: pidnet-build-engine {file} --fp16")
        print(f"  or: pidnet-bench --engine {file}")
    return 0
