"""The output folder: its reports, and when a run may replace what an earlier one left."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, output_folder, output_path, printable, write_bytes
from pidnet_deploy.evaluation.results import DeployResult
from pidnet_deploy.report.deploy import loading_code
from pidnet_deploy.report.deploy_page import deploy_page
from pidnet_deploy.report.differences import Difference
from pidnet_deploy.report.result_files import (
    check_replaceable,
    to_json,
    without_folders,
    written_by,
)

REPORT, RESULTS = "report.html", "results.json"
_FAILED_NAMES = "failed_report.html", "failed_results.json"


def report_names(kept_earlier: bool) -> tuple[str, str]:
    """Name a run's page and its JSON. A failed run that kept earlier results has other names."""
    return _FAILED_NAMES if kept_earlier else (REPORT, RESULTS)


def open_folder(folder: PathLike) -> Path:
    """Validate the folder's path, and shorten it where it is inside the current one."""
    out = output_folder(folder)
    if out.is_relative_to(Path.cwd()):  # results.json holds the engines' paths
        out = out.relative_to(Path.cwd())
    if printable(str(out)) != str(out):
        raise PidnetError("the output folder's name is not UTF-8; choose another")
    return out


def check_reports(out: Path, names: Sequence[str], inputs: Sequence[object]) -> None:
    """Refuse to write a report over an input, or over a file that is the user's own."""
    for name in names:
        file = output_path(out / name, None, *inputs)
        check_replaceable(file, "pidnet-deploy", "choose another folder with -o")


def write_reports(
    out: Path,
    result: DeployResult,
    worst: Sequence[Difference],
    inputs: Sequence[object],
    threads: int | None,
) -> None:
    """Write the page and the JSON, without the folders of `inputs`."""
    page, results = (out / name for name in report_names(result.kept_earlier))
    write_bytes(results, to_json(without_folders(result, inputs)))
    # The page is in the engines' folder, so it gives only their names.
    shown = without_folders(result, (*inputs, *(each.file for each in result.candidates)))
    if chosen := result.chosen:
        shown = replace(
            shown, code=loading_code(replace(chosen, file=result.final.engine), threads)
        )
    write_bytes(page, deploy_page(shown, worst))
    for name in () if result.kept_earlier else _FAILED_NAMES:
        if written_by(out / name) == "pidnet-deploy":  # it is older than what was just written
            with suppress(OSError):
                (out / name).unlink()
