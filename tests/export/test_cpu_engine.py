"""Building `.cpu` files, and proving them with the bench."""

from pathlib import Path

import pytest

from pidnet_deploy.codegen.target import Target
from pidnet_deploy.compiler.cpu import aot, engine_file
from pidnet_deploy.core.files import sha256
from tests.support import AVX2, command, needs_native, refused


def test_a_cpu_engine_needs_one_size_and_no_other_option(capsys, dynamic_onnx, small_onnx):
    assert "--size" in refused(capsys, "build_engine", dynamic_onnx, "--cpu", "-o", "a.cpu")
    assert "only -o" in refused(capsys, "build_engine", small_onnx, "--cpu", "--fp16")


@needs_native
@pytest.mark.usefixtures("untimed")
def test_the_bench_proves_a_cpu_engine_for_an_older_processor(capsys, small_onnx, monkeypatch):
    for target in ("Haswell", "znver4"):
        assert (
            command("build_engine", small_onnx, "--cpu-target", target, "-o", f"{target}.cpu") == 0
        )
    assert b'"needs":["avx2","fma","f16c","bmi2"]' in Path("Haswell.cpu").read_bytes()
    assert command("bench", "--engine", "Haswell.cpu") == 0

    header, _, body = Path("Haswell.cpu").read_bytes()[72:].partition(b"\n")
    rest = header + b"\n" + body[:-200_000] + bytes(200_000)  # its last weights are lost
    Path("wrong.cpu").write_bytes(engine_file.MAGIC + sha256(rest).encode() + rest)
    assert command("bench", "--engine", "wrong.cpu") == 1
    Path("cut.cpu").write_bytes(Path("Haswell.cpu").read_bytes()[:-1])
    assert "cut off" in refused(capsys, "bench", "--engine", "cut.cpu")
    assert "x86-64-v3" in refused(capsys, "build_engine", small_onnx, "--cpu-target", "atom")
    monkeypatch.setattr(engine_file, "host", lambda: AVX2)
    assert "avx512f, which this one lacks" in refused(capsys, "bench", "--engine", "znver4.cpu")


def test_an_engine_asks_only_for_what_it_uses():
    zen = Target("znver5", "+avx2,+fma,+sse4a,+avx512bw,+avx512vnni,+avxvnni,+gfni")
    used = [
        {f for f in aot._narrowed(zen, q).features.split(",") if "+" in f} for q in (False, True)
    ]
    assert used[0] == {"+avx2", "+fma", "+avx512bw"}
    assert used[1] == used[0] | {"+avx512vnni"}
