"""Folders for NVIDIA's servers: a Triton Inference Server repository, and DeepStream's nvinfer."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from google.protobuf.message import DecodeError

from pidnet_deploy.artifacts.card import Card
from pidnet_deploy.artifacts.onnx_file import IMAGE, PLANES, cut_at_logits, parse_model
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.graph import UseDef, sort
from pidnet_deploy.conversion.outputs import add_outputs
from pidnet_deploy.conversion.splits import separate_convs
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import (
    PathLike,
    output_folder,
    output_path,
    read_bytes,
    sha256,
    write_bytes,
)
from pidnet_deploy.core.limits import check_size
from pidnet_deploy.export import Exported
from pidnet_deploy.export.triton_config import DEFAULT_CONFIG, PLAN, TENSORRT_CONFIG, config_text

# `export_onnx` with its weights and options bound. It still takes `path`, `batch_size`, `output`.
Export = Callable[..., Exported]
_HASHES_KEY = "pidnet_serving"  # in the model's metadata: the hash of each text file beside it
_log = logging.getLogger(__name__)


def write_triton(export: Export, folder: PathLike, max_batch: int) -> Exported:
    """Write a repository with one model, which the server batches up to `max_batch` images."""
    root = output_folder(folder)
    check_size(1, 1, "", max_batch)
    model, done = _export_for_serving(export)
    name = done.card.file_stem
    path = root / name / "1" / "model.onnx"
    texts = {
        root / name / DEFAULT_CONFIG: config_text(name, "onnxruntime", done.card, max_batch),
        root / name / TENSORRT_CONFIG: config_text(name, "tensorrt", done.card, max_batch),
        root / name / "labels.txt": _labels(done.card),
    }
    others = [v for v in (root / name).glob("[0-9]*") if v.name.isdecimal() and v != path.parent]
    if others and _interface_changes(path, done.card):
        raise PidnetError(
            f"{others[0]} is another version of this model, and would be served under the new"
            " config, whose classes, size or output differ; remove it, or choose another folder"
        )
    _write(model, path, texts, f"{PLAN}*")
    return Exported(path, done.card, done.error)


def write_deepstream(export: Export, folder: PathLike, batch: int) -> Exported:
    """Write a model from planar floats to probabilities, with nvinfer's config for it."""
    root = output_folder(folder)
    check_size(1, 1, "", batch)
    model, done = _export_for_serving(export, output="probabilities")
    graph, card = model.graph, done.card
    assert card.size is not None
    separate_convs(graph)  # nvinfer builds this file as it is
    [cast] = UseDef(graph).users[IMAGE]
    cast.input[0] = Builder(graph).op("Transpose", "input.pixels", PLANES, perm=[0, 2, 3, 1])
    sort(graph)
    graph.input[0].CopyFrom(
        onnx.helper.make_tensor_value_info(PLANES, onnx.TensorProto.FLOAT, ["batch", 3, *card.size])
    )
    del graph.output[1:]  # the parser reads whichever output comes first
    onnx.checker.check_model(model)

    path = root / f"{card.file_stem}.onnx"
    settings = {
        "gie-unique-id": 1,
        "onnx-file": path.name,
        "model-engine-file": f"{path.name}_b{batch}_gpu0_{card.precision}.engine",
        "labelfile-path": "labels.txt",
        "batch-size": batch,
        "network-mode": {"fp32": 0, "fp16": 2}[card.precision],
        "net-scale-factor": 1.0,  # the graph normalises
        "model-color-format": 0,  # RGB
        "infer-dims": "3;{};{}".format(*card.size),
        "maintain-aspect-ratio": 0,
        "scaling-filter": 1,  # bilinear
        "process-mode": 1,
        "network-type": 2,  # segmentation
        "num-detected-classes": len(card.classes),
        "output-blob-names": "probabilities",
        "segmentation-output-order": 0,  # NCHW
        "segmentation-threshold": 0.0,
    }
    texts = {
        root / "config_infer.txt": "[property]\n"
        + "".join(f"{k}={v}\n" for k, v in settings.items()),
        root / "labels.txt": _labels(card).replace(";", ","),  # nvinfer splits lines there
    }
    _write(model, path, texts, f"{path.name}_b*.engine")
    return Exported(path, card, done.error)


def _export_for_serving(export: Export, **options: str) -> tuple[onnx.ModelProto, Exported]:
    """Export for any batch size, with the mask computed whole, which takes the fewest nodes."""
    with TemporaryDirectory() as scratch:
        done = export(path=Path(scratch, "model.onnx"), batch_size="dynamic", **options)
        model = onnx.load(done.path)
    cut_at_logits(model)
    add_outputs(model, done.card, strips=False)
    return model, done


def _write(model: onnx.ModelProto, path: Path, texts: dict[Path, str], engines: str) -> None:
    """Write the model and its text files. The model stores their hashes, to detect later edits."""
    output_path(path, "ONNX file")
    before = _recorded_hashes(path)
    wanted = {file: sha256(text.encode()) for file, text in texts.items()}
    for file in filter(Path.exists, wanted):
        if sha256(read_bytes(file)) not in (wanted[file], before.get(file.name)):
            if before.get(file.name) != wanted[file]:
                raise PidnetError(
                    f"writing would overwrite your own {file}; move it, or choose another folder"
                )
            del texts[file]  # it has been edited, and still suits the model
    hashes = {file.name: digest for file, digest in wanted.items()}
    model.metadata_props.add(key=_HASHES_KEY, value=json.dumps(hashes))
    data = model.SerializeToString()
    if before and read_bytes(path) != data:  # a server would go on using the old model's engines
        for stale in path.parent.glob(engines):
            _log.warning("Removing %s, which was built from the earlier model", stale)
            stale.unlink()
    write_bytes(path, data)
    for file, text in texts.items():
        write_bytes(file, text.encode())


def _interface_changes(path: Path, card: Card) -> bool:
    if not path.exists():
        return False
    before = parse_model(read_bytes(path), path)[1]
    return (before.classes, before.size, before.output) != (card.classes, card.size, card.output)


def _recorded_hashes(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    with suppress(DecodeError):
        for entry in onnx.load_model_from_string(read_bytes(path)).metadata_props:
            if entry.key == _HASHES_KEY:
                return json.loads(entry.value)
    raise PidnetError(
        f"writing would overwrite {path}, which is not a server's model; choose another folder"
    )


def _labels(card: Card) -> str:
    return "".join(f"{' '.join(name.split())}\n" for name in card.classes)
