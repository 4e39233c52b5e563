"""Opening whatever the user names: an engine, a checkpoint or a weights name."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Card, Precision
from pidnet_deploy.artifacts.plan import how_to_rebuild, read_plan_card
from pidnet_deploy.core import cache
from pidnet_deploy.core.errors import PidnetError, require
from pidnet_deploy.core.files import Kind, sniff
from pidnet_deploy.models import build_model
from pidnet_deploy.models.named import Source

if TYPE_CHECKING:
    import onnx

    from pidnet_deploy.compiler.cpu.engine_file import CpuEngine
    from pidnet_deploy.models.network import Network

_SUFFIXES: dict[str, Kind] = {
    ".onnx": "ONNX file",
    ".plan": "plan",
    ".engine": "plan",
    ".cpu": "CPU engine",
}


class ModelFile:
    """A model's file, converted on first use to whichever form a backend needs."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.path = source.file or Path(source.weights.name)
        # Only a damaged file is judged by its name, so that its error is about what it should be.
        self.kind = sniff(source.data) or _SUFFIXES.get(self.path.suffix.lower(), "checkpoint")
        if self.kind in ("image", "saved baseline"):
            raise PidnetError(f"{self.path} is not a plan, an ONNX file or a checkpoint")

    @cached_property
    def module(self) -> Network:
        """Return a checkpoint's torch module."""
        return build_model(self.source)

    @cached_property
    def plan_card(self) -> Card:
        """Return a plan's card, which matches the plan."""
        card = read_plan_card(self.path, self.source.weights.sha256)
        if len(card.classes) == 1:
            raise PidnetError(
                f"{self.path} has one class and no background, so its masks would be empty."
                f" {how_to_rebuild(self.path, card)}"
            )
        return card

    @cached_property
    def cpu_engine(self) -> CpuEngine:
        """Return a CPU engine, with its code loaded."""
        from pidnet_deploy.compiler.cpu.engine_file import CpuEngine

        return CpuEngine(self.source.data, self.path)

    @cached_property
    def network(self) -> tuple[onnx.ModelProto, Card]:
        """Return the graph from the image to the logits, and its card."""
        from pidnet_deploy.artifacts.onnx_file import cut_at_logits, parse_model

        if self.kind == "checkpoint":
            graph, card = parse_model(self._converted(), self.path)
            return graph, replace(card, weights=self.source.weights)
        graph, card = parse_model(self.source.data, self.path)
        cut_at_logits(graph)
        return graph, card

    @property
    def precision(self) -> Precision:
        """Return the file's precision. A checkpoint counts as FP32 however it is stored."""
        if self.kind == "checkpoint":
            return "fp32"
        if self.kind == "CPU engine":
            return self.cpu_engine.card.precision
        return (self.plan_card if self.kind == "plan" else self.network[1]).precision

    def _converted(self) -> bytes:
        """Export a checkpoint for any size. The result is cached, so later starts skip torch."""
        source = self.source
        entry = cache.entry("onnx", source.weights.sha256, source.variant, cache.source_hash())
        if (data := cache.load(entry)) is None:
            require("torch", "export")
            from pidnet_deploy.conversion.convert import network_graph
            from pidnet_deploy.runtime.torch_settings import plain_torch, settings_lock

            with settings_lock, plain_torch(None):
                card = replace(self.module.card.exported(None), batch=None)
                data = network_graph(self.module, card).SerializeToString()
            cache.save(entry, data)
        return data
