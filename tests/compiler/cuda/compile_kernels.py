"""Compiles the `cuda` backend's kernels for a GPU that need not be here.

python -m tests.compiler.cuda.compile_kernels SM FILE.onnx PRECISION [every]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from pidnet_deploy.artifacts.onnx_file import cut_at_logits, parse_model
from pidnet_deploy.compiler.cuda.network import Network

SHARED_KIB = {80: 163, 87: 163, 90: 227}  # the most for one block


def main(architecture, file, precision, every=False):
    model, card = parse_model(Path(file).read_bytes(), file)
    cut_at_logits(model)
    compile_network(model.graph, card, architecture, precision, every)


def compile_network(graph, card, architecture, precision, every=False):
    """Compile one step of each kind, or every option of every step."""
    target = GPUTarget("cuda", int(architecture), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    network = Network(graph, card, "cpu", getattr(torch, precision))
    jobs = {}
    for step in network.steps:
        tiles = [tile for tile in step.options((1, 1024, 2048), network.dtype) if tile]
        terms = {(x.op, x.size > 0) for x in step.step.terms if not x.args or x.size}
        conv = step.step.conv
        terms.add(conv and (conv.dilation > 1, conv.depthwise))
        kind = frozenset(terms), step is network.steps[0], step is network.steps[-1]
        jobs |= (
            {(step.source, tile): (step, tile) for tile in tiles}
            if every
            else {kind: (step, tiles[0])}
        )

    def check(step, tile):
        compiled = step.compile(tile, network.dtypes)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= 1024 * SHARED_KIB[target.arch]
        if step.step.conv and not step.step.conv.depthwise:
            assert ("mma" in compiled.asm["ptx"]) == (precision != "float32")  # and so no TF32

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, *zip(*jobs.values(), strict=True)))
    sys.stdout.write(f"{len(jobs)} kernels\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
