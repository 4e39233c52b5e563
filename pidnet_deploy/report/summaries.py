"""What the commands that write models and masks print about them."""

from collections.abc import Sequence
from pathlib import Path

from pidnet_deploy.artifacts.card import Card, format_size
from pidnet_deploy.artifacts.plan import card_path
from pidnet_deploy.core.errors import install_hint
from pidnet_deploy.evaluation.results import FileInfo
from pidnet_deploy.runtime.segmenter import Segmenter

_MAX_FILES_NAMED = 4


def export_summary(path: Path, card: Card, logit_error: float | None) -> str:
    """Describe an ONNX file, and how close it is to the model that it came from."""
    lines = [f"Wrote {path}: {card.describe()}"]
    if card.calibration:
        lines.append(card.calibration.describe())
    else:
        lines.append(f"Its logits differ from {card.origin}'s by {logit_error:.1e} of their size.")
    return "\n".join(filter(None, [*lines, card.notice()]))


def plain_interface(path: Path, card: Card) -> str:
    """Say what a program must do around a file for another runtime."""
    weights = f"Its weights are in {path.with_suffix('.bin')}.\n" if path.suffix == ".param" else ""
    mean, std = (", ".join(f"{value:g}" for value in each) for each in (card.mean, card.std))
    return (
        f"{weights}In: RGB as float NCHW from 0 to 1, normalised by mean {mean} and std {std}.\n"
        f"Out: logits at 1/{card.output_stride} size. Upsample them bilinearly with"
        f" align_corners={card.align_corners}, and take the argmax."
    )


def info_summary(info: FileInfo) -> str:
    """Describe a model's file."""
    card, size = info.card, f"the counts need torch: {install_hint('export')}"
    if info.parameters and info.multiply_adds:
        work = f"{info.multiply_adds / 1e9:.2f} GMAC at {format_size(info.counted_at)}"
        size = f"{info.parameters / 1e6:.2f}M parameters, {work}"
    rows = {
        "File": f"{info.file}: {info.kind}, {info.bytes:,} bytes",
        "SHA-256": info.sha256,
        "Model": card.describe(),
        "Weights": f"{card.weights.name}, SHA-256 {card.weights.sha256}",
        "Network": size,
        "Classes": ", ".join(card.classes),
        "Needs": info.needs,
    }
    lines = [f"{name + ':':9}{text}" for name, text in rows.items()]
    calibration = card.calibration.describe() if card.calibration else None
    return "\n".join(filter(None, [*lines, calibration, card.notice()]))


def engine_summary(path: Path, card: Card, *, calibrated: bool, cpu: str | None = None) -> str:
    """Describe a CPU engine or a plan. `calibrated` says whether its build calibrated INT8."""
    if (plan := card.plan) is None:
        return f"Wrote {path}, for processors like {cpu or 'this one'}: {card.describe()}"
    lines = [
        f"Wrote {path} and {card_path(path).name}: {card.describe()}",
        f"Built by {plan.module} {plan.version} for {plan.target}.",
        "It ends at the logits, and Segmenter makes the mask. For other programs: --output mask"
        if card.output == "logits"
        else f"It outputs the {card.output} and the logits.",
    ]
    if plan.module == "tensorrt_rtx" and path.name == "model.plan":
        lines.append("Triton Inference Server does not load it; build in the server's container.")
    if calibrated and card.calibration:
        lines.append(card.calibration.describe())
    if plan.minimum != plan.maximum:
        smallest, usual, largest = map(format_size, (plan.minimum, plan.usual, plan.maximum))
        lines.append(f"It takes {smallest} to {largest}, and is tuned for {usual}.")
    return "\n".join(lines)


def prediction_summary(
    segmenter: Segmenter,
    counts: dict[str, int],
    seconds: float,
    dropped: int | None,
    files: Sequence[Path],
    legend: Path,
) -> str:
    """Describe the masks that were written. `dropped` is None if no source was live."""
    done = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    total = sum(counts.values())
    rate = f", {(total - 1) / seconds:.1f} a second" if total > 10 else ""
    lines = [
        f"Segmented {done}{rate}: {segmenter.backend} on {segmenter.device},"
        f" {segmenter.precision.upper()}, {segmenter.card.weights.describe()}"
    ]
    if dropped is not None:
        lines.append(f"Dropped {counted(dropped, 'frame')} to keep up.")
    more = " and more" if len(files) > _MAX_FILES_NAMED else ""
    lines.append(f"Wrote {', '.join(map(str, files[:_MAX_FILES_NAMED]))}{more}, with {legend}\n")
    return "\n".join(lines)


def training_summary(best: Path, score: float | None, classifier: bool) -> str:
    """Describe a run's best checkpoint."""
    if classifier:
        return f"Wrote {best}: validation accuracy {score:.2f}"
    pictures = f"Look at curves.svg and samples.png in {best.parent}"
    return f"Wrote {best}: validation mIoU {score:.2f}\n{pictures}"


def counted(count: int, noun: str) -> str:
    """Write "1 image" or "2 images"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
