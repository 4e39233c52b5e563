import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pidnet_deploy.compiler.cuda.streams import assign_streams
from pidnet_deploy.imaging.ptx import PTX
from tests.support import ROOT, python

triton = pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [(80, "float16"), (87, "float16"), (90, "float16"), (90, "bfloat16"), (80, "float32")],
)
def test_each_kind_of_triton_kernel_compiles(small_onnx, architecture, precision):
    line = [
        sys.executable,
        "-m",
        "tests.compiler.cuda.compile_kernels",
        str(architecture),
        small_onnx,
        precision,
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        line, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[0]) >= 10


def test_the_operators_of_imported_networks_compile():
    code = """
import torch
from tests.compiler.cases import CASES, case_graph, u_net
from tests.compiler.cuda.compile_kernels import compile_network
names = [name for name in CASES if name.startswith(("depthwise", "dilated", "large"))]
for graph, card in [*map(case_graph, names), u_net((64, 64))]:
    compile_network(graph, card, 90, "float16")
"""
    done = python(code, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert (done.returncode, done.stdout.count("kernels")) == (0, 4), done.stderr


FINITE = """
import triton
from triton.backends.compiler import GPUTarget
from pidnet_deploy.compiler.cuda.finite import BLOCK, flag_not_finite

for kind in ("fp16", "bf16", "fp32"):
    types = {"values": f"*{kind}", "flag": "*fp32", "count": "i32", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(flag_not_finite, types, {"BLOCK": BLOCK})
    ptx = triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]
    assert "ld.global" in ptx and "st.global" in ptx and "setp.neu.f32" in ptx, ptx
"""


def test_the_compiler_keeps_the_check_for_overflow():
    done = python(FINITE, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("architecture", [80, 87, 90])
def test_the_shipped_ptx_assembles(architecture):
    line = [triton.knobs.nvidia.ptxas.path, f"-arch=sm_{architecture}", "-v", PTX, "-o", "k.cubin"]
    report = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    assert report.count("0 bytes spill stores") == 3


@given(st.data())
def test_a_stream_makes_no_step_wait_for_one_that_it_does_not_need(data):
    needs, ancestors = [[]], [set()]
    for step in range(1, 25):
        needs.append(data.draw(st.lists(st.integers(0, step - 1), min_size=1, max_size=3)))
        ancestors.append({*needs[-1]}.union(*(ancestors[other] for other in needs[-1])))
    streams = assign_streams(needs)
    assert sorted({*streams}) == list(range(max(streams) + 1))
    for step, stream in enumerate(streams):
        assert {other for other in range(step) if streams[other] == stream} <= ancestors[step]
