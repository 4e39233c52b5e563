"""Reading the cards of the files that are written for other runtimes."""

import io
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from pidnet_deploy.artifacts.card import Card, parse_card, stored_card
from pidnet_deploy.artifacts.plan import card_path
from pidnet_deploy.core.files import read_text, sniff

TORCHSCRIPT_CARD = "card.json"  # among its extra files
_NCNN_MAGIC = b"7767517"


class OtherFormat(NamedTuple):
    """What such a file is, and what runs it."""

    kind: str
    card: Card
    needs: str


def torchscript_card(data: bytes) -> str | None:
    """Return the text of the card, if this is TorchScript of ours."""
    with suppress(BadZipFile, UnicodeDecodeError), ZipFile(io.BytesIO(data)) as archive:
        for name in archive.namelist():
            if name.endswith(f"/extra/{TORCHSCRIPT_CARD}"):
                return archive.read(name).decode()
    return None


def other_format(data: bytes, path: Path) -> OtherFormat | None:
    """Describe a file, unless it is of a kind that our own runtime opens."""
    if data.startswith(_NCNN_MAGIC):
        card = parse_card(read_text(card_path(path)), path)
        return OtherFormat("ncnn file", card, f"ncnn, and {path.with_suffix('.bin').name}")
    if text := torchscript_card(data):
        return OtherFormat("TorchScript file", parse_card(text, path), "LibTorch")
    if sniff(data) != "ONNX file":
        return None
    from pidnet_deploy.artifacts.onnx_file import NORMALISED, PLANES, load

    model = load(data, path)
    stored = stored_card({entry.key: entry.value for entry in model.metadata_props}, path)
    kinds = {NORMALISED: "plain ONNX file", PLANES: "ONNX file for DeepStream"}
    if stored and model.graph.input and (kind := kinds.get(model.graph.input[0].name)):
        needs = f"any runtime for ONNX's opset {model.opset_import[0].version}"
        return OtherFormat(kind, stored, needs)
    return None
