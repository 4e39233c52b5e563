"""Every GPU test and benchmark in one run: `python -m benchmarks.gpu DATA`, or `make test-gpu`.

DATA is laid out as for benchmarks.cpu. Each stage has a process and a time limit of its own, so a
failure or a crash costs only that stage. All results go to one JSON file, rewritten as they come.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec

from pidnet_deploy import PidnetError
from pidnet_deploy.evaluation.machine import this_machine
from pidnet_deploy.files import write_bytes

ROOT = Path(__file__).parent.parent
_MEASURE = [sys.executable, "-m", "benchmarks.gpu_stages"]
_TEST = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
_KERNEL_TESTS = "tests/gpu/test_triton.py"
STAGES = {  # by importance, each with its most seconds; kernels compiled by one serve the next
    "s": (150, [*_MEASURE, "ours", "s", "1024x2048"]),
    "kernel-tests": (90, [*_TEST, "-n", "logical", "--maxprocesses=8", _KERNEL_TESTS]),
    "tests": (150, [*_TEST, "tests/gpu", f"--ignore={_KERNEL_TESTS}"]),  # alone: some watch memory
    "peers": (300, [*_MEASURE, "peers", "s", "1024x2048"]),
    "m": (90, [*_MEASURE, "ours", "m", "1024x2048"]),
    "l": (90, [*_MEASURE, "ours", "l", "1024x2048"]),
    **{
        f"s-{size}": (60, [*_MEASURE, "ours", "s", size])
        for size in ("1080x1920", "720x960", "360x480")
    },
    "s-batch-8": (60, [*_MEASURE, "batch", "s", "1024x2048"]),
}


def run_stage(command: list[str], seconds: float, data: Path) -> dict[str, Any]:
    """Return how a command ended, the end of what it printed, and the figures that it wrote."""
    with tempfile.TemporaryDirectory() as folder:
        figures, log = Path(folder, "figures.json"), Path(folder, "log")
        settings = {"PIDNET_TEST_DATA": str(data.resolve()), "PIDNET_FIGURES": str(figures)}
        settings["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path[1:]])
        start = time.monotonic()
        with log.open("wb") as output:
            try:
                code = subprocess.run(
                    command,
                    cwd=ROOT,
                    env=os.environ | settings | {"PYTHONUNBUFFERED": "1"},
                    stdout=output,
                    stderr=output,
                    timeout=seconds,
                    check=False,
                ).returncode
                status = f"failed with exit code {code}" if code else "passed"
            except subprocess.TimeoutExpired:
                status = "ran out of time"
        return {
            "status": status,
            "seconds": round(time.monotonic() - start, 1),
            "figures": json.loads(figures.read_text()) if figures.exists() else None,
            "output": log.read_text(errors="replace")[-20_000:].splitlines(),
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("-o", type=Path, default=ROOT / "benchmarks" / "results" / "gpu.json")
    parser.add_argument("--only", nargs="+", choices=STAGES)
    parser.add_argument("--seconds", type=float, default=570, help="for the whole run")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    try:
        results: dict[str, Any] = {"machine": this_machine("cuda"), "stages": {}}
    except PidnetError as error:
        parser.exit(2, f"{error}\n")
    for name in arguments.only or STAGES:
        seconds, command = STAGES[name]
        left = deadline - time.monotonic()
        stage = run_stage(command, min(seconds, left), arguments.data) if left > 5 else {}
        results["stages"][name] = stage = stage or {"status": "not run: no time left"}
        if figures := stage.get("figures"):
            results["machine"].versions.update(figures.pop("versions"))
        write_bytes(arguments.o, msgspec.json.format(msgspec.json.encode(results), indent=1))
        brief = {key: value for key, value in (figures or {}).items() if key != "kernels_us"}
        print(f"{name}: {stage['status']}", json.dumps(brief), flush=True)
    print(f"Wrote {arguments.o}")
    return int(any(stage["status"] != "passed" for stage in results["stages"].values()))


if __name__ == "__main__":
    sys.exit(main())
