"""What a model's file is, without running it."""

from importlib.util import find_spec

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, Card, Size
from pidnet_deploy.artifacts.other_formats import other_format
from pidnet_deploy.core.files import PathLike, printable
from pidnet_deploy.evaluation.results import FileInfo
from pidnet_deploy.models.named import locate
from pidnet_deploy.models.registry import variant_of
from pidnet_deploy.runtime.model_file import ModelFile


def file_info(model: PathLike, variant: str | None = None, progress: bool = False) -> FileInfo:
    """Read named weights, a checkpoint, or any model file that we write. No GPU is needed."""
    file = ModelFile(locate(model, variant, progress=progress))
    other = other_format(file.source.data, file.path)
    kind, card, needs = other or (file.kind, *_card_and_needs(file))
    size = card.size or card.trained_size or (card.plan.usual[1:] if card.plan else DEFAULT_SIZE)
    parameters, multiply_adds = _counts(card, size, file)
    return FileInfo(
        file=printable(file.path.name),
        kind=kind,
        bytes=len(file.source.data),
        sha256=file.source.weights.sha256,
        needs=needs,
        parameters=parameters,
        multiply_adds=multiply_adds,
        counted_at=size,
        card=card.without_folders(),
    )


def _card_and_needs(file: ModelFile) -> tuple[Card, str]:
    if file.kind == "plan":
        plan = file.plan_card.plan
        assert plan
        return file.plan_card, f"{plan.module} {plan.version} and {plan.target}, with its card file"
    if file.kind == "CPU engine":
        from pidnet_deploy.compiler.cpu.engine_file import unpack

        header, card, _ = unpack(file.source.data, file.path)
        return card, f"x86-64 Linux, and a processor with {', '.join(header.needs)}"
    if file.kind == "ONNX file":
        graph, card = file.network
        opset = graph.opset_import[0].version
        return card, f"x86-64 Linux with AVX2, or any runtime for ONNX's opset {opset}"
    return file.module.card, "torch, to convert it on its first use"


def _counts(card: Card, size: Size, file: ModelFile) -> tuple[int | None, int | None]:
    """Count the network as it is trained, with BN and without its auxiliary heads."""
    if card.foreign:  # which was counted when it was imported
        return card.config.get("parameters"), card.config.get("multiply_adds")
    if not find_spec("torch"):
        return None, None
    from pidnet_deploy.compression.pruning import variant_footprint

    footprint = variant_footprint(variant_of(card, file.path), len(card.classes), size)
    return footprint.parameters, footprint.multiply_adds
