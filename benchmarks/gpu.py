"""Every GPU test and benchmark: `python -m benchmarks.gpu [DATA]`, or `make test-gpu`.

It checks our masks against PyTorch's, prints the headline rows, and goes on to the slower stages.
Each stage has a process and a time limit of its own, so a crash or a hang costs only that stage.
All results go to one JSON file, which is replaced after each stage.

DATA is laid out as for benchmarks.cpu. Without it, the packaged weights run on a drawn street.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# First, because a checkout that is not installed may lack any of them.
_REQUIRED = "PIL cuda msgspec numba numpy onnx platformdirs safetensors torch tqdm triton".split()
if _missing := [name for name in _REQUIRED if not find_spec(name)]:
    sys.exit(f'The GPU benchmarks need {", ".join(_missing)}: pip install ".[cuda]"')

import msgspec  # noqa: E402

from benchmarks.gpu_headline import headline_rows, was_busy  # noqa: E402
from pidnet_deploy import PidnetError  # noqa: E402
from pidnet_deploy.artifacts.card import PACKAGED_FAST  # noqa: E402
from pidnet_deploy.core import cache  # noqa: E402
from pidnet_deploy.core.files import read_text, sha256, write_bytes  # noqa: E402
from pidnet_deploy.evaluation.machine import this_machine  # noqa: E402

ROOT = Path(__file__).parent.parent
_MEASURE = [sys.executable, "-m", "benchmarks.gpu_stages"]
_TEST = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
_PARALLEL = ["-n", "logical", "--maxprocesses=8"] if find_spec("xdist") else []
_KERNEL_TESTS = "tests/compiler/cuda"
_S = "s", "1024x2048"
STAGES = {  # in order, each with its most seconds; kernels compiled by one serve the next
    "check": (240, [*_MEASURE, "check", *_S]),
    "headline": (60, [*_MEASURE, "headline", *_S]),
    "torch-compile": (150, [*_MEASURE, "torch_compile", *_S]),
    "kernel-tests": (120, [*_TEST, *_PARALLEL, _KERNEL_TESTS]),
    "tests": (400, [*_TEST, "tests/runtime/gpu"]),  # in one process, as some watch memory
    "compressed": (150, [*_MEASURE, "headline", PACKAGED_FAST, "1024x2048"]),
    "profile": (60, [*_MEASURE, "profile", *_S]),
    "max-autotune": (500, [*_MEASURE, "max_autotune", *_S]),
    "runtimes": (400, [*_MEASURE, "runtimes", *_S]),
    "m": (180, [*_MEASURE, "headline", "m", "1024x2048"]),
    "l": (180, [*_MEASURE, "headline", "l", "1024x2048"]),
    **{
        f"s-{size}": (90, [*_MEASURE, "headline", "s", size])
        for size in ("1080x1920", "720x960", "360x480")
    },
    "compressed-360x480": (90, [*_MEASURE, "headline", PACKAGED_FAST, "360x480"]),
    "compressed-profile": (60, [*_MEASURE, "profile", PACKAGED_FAST, "1024x2048"]),
    "s-batch-8": (90, [*_MEASURE, "batch", *_S]),
}
_TESTS = "kernel-tests", "tests"
_TEST_MODULES = "pytest", "hypothesis", "onnxsim"


def run_stage(command: list[str], seconds: float, data: Path | None) -> dict[str, Any]:
    """Return how a command ended, the end of what it printed, and the figures that it wrote."""
    with tempfile.TemporaryDirectory() as folder:
        figures, log = Path(folder, "figures.json"), Path(folder, "log")
        settings = {
            "PIDNET_TEST_DATA": str(data.resolve()) if data else "",
            "PIDNET_FIGURES": str(figures),
            "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]]),
            "PYTHONUNBUFFERED": "1",
        }
        start = time.monotonic()
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | settings,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                code = process.wait(seconds)
                status = f"failed with exit code {code}" if code else "passed"
            except subprocess.TimeoutExpired:
                status = "ran out of time"
            finally:  # its compile workers too, which would slow the next stage
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        return {
            "status": status,
            "seconds": round(time.monotonic() - start, 1),
            "figures": json.loads(figures.read_text()) if figures.exists() else None,
            "output": log.read_text(errors="replace")[-20_000:].splitlines(),
        }


def why_not(name: str, check: dict[str, Any] | None, seconds_left: float) -> str | None:
    """Return the status of a stage that is not to be run."""
    if name in _TESTS:  # which run after a failed check too, to say what is wrong
        if missing := [module for module in _TEST_MODULES if not find_spec(module)]:
            return f"skipped: needs {', '.join(missing)}"
    elif name != "check" and check and check["status"] != "passed":
        return "not run: the check has not passed"
    return "not run: no time left" if seconds_left <= 5 else None


def show(name: str, stage: dict[str, Any]) -> None:
    brief = {
        key: value for key, value in (stage.get("figures") or {}).items() if key != "kernels_us"
    }
    print(f"{name}: {stage['status']}", json.dumps(brief) if brief else "", flush=True)
    if stage["status"] != "passed":
        for line in stage.get("output", [])[-20:]:
            print(f"    {line}", flush=True)


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path, nargs="?", metavar="DATA")
    add("-o", type=Path, default=ROOT / "benchmarks" / "results" / "gpu.json", metavar="FILE")
    add("--only", nargs="+", choices=STAGES, help="run these, and keep the file's other stages")
    add("--resume", action="store_true", help="run the stages that have not passed yet")
    add("--seconds", type=float, default=570, help="for the whole run (default: 570)")
    arguments = parser.parse_args()
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder; leave DATA out to use a drawn street")
    return parser, arguments


def main() -> int:
    parser, arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    stages: dict[str, Any] = {}
    try:
        machine = this_machine("cuda")
        if (arguments.only or arguments.resume) and arguments.o.exists():
            earlier = json.loads(read_text(arguments.o))
            stages = earlier["stages"]
            machine.versions.update(earlier["machine"]["versions"] | machine.versions)
    except (PidnetError, ValueError, KeyError) as error:
        parser.exit(2, f"{error}\n")
    # A stage that ran on another GPU, other code or other data stays in the file, and is not used.
    setup = sha256(repr((machine.gpu, cache.source_hash(), bool(arguments.data))).encode())[:12]

    def current() -> dict[str, Any]:
        return {name: stage for name, stage in stages.items() if stage.get("setup") == setup}

    names, rows = arguments.only or list(STAGES), headline_rows(current())
    for name in names:
        if arguments.resume and current().get(name, {}).get("status") == "passed":
            continue
        seconds, command = STAGES[name]
        left = deadline - time.monotonic()
        if status := why_not(name, current().get("check"), left):
            if current().get(name, {}).get("figures"):
                continue  # what an earlier run measured is worth more than this status
            stage = {"status": status}
        else:
            stage = run_stage(command, min(seconds, left), arguments.data)
        machine.versions.update((stage.get("figures") or {}).pop("versions", {}))
        if stage["status"] == "passed" and was_busy(stage):
            stage["status"] = "disturbed: other programs used the CPU, so it gives no headline"
        stages[name] = stage | {"setup": setup}
        before, rows = rows, headline_rows(current())
        results = {"machine": machine, "headline": rows, "stages": stages}
        write_bytes(arguments.o, msgspec.json.format(msgspec.json.encode(results), indent=1))
        show(name, stage)
        for row in rows:
            if row not in before:
                print(f"  {row}", flush=True)

    print(f"\nPIDNet-S at 1024x2048 in FP16, on {machine.gpu}:" if rows else "", *rows, sep="\n  ")
    unfinished = [n for n in names if not stages[n]["status"].startswith(("passed", "skipped"))]
    print(f"Wrote {arguments.o}")
    if unfinished:
        print(f"Not passed: {', '.join(unfinished)}. Add --resume to run just those.")
    return int(bool(unfinished))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the stage is ended too
    sys.exit(main())
