"""Finding weights: by path, by name, or from the card of an exported file."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pidnet_deploy.artifacts.card import (
    METADATA_KEY,
    PACKAGED,
    PACKAGED_FAST,
    RANDOM,
    Card,
    Weights,
)
from pidnet_deploy.core import cache, locations
from pidnet_deploy.core.errors import PidnetError, summary
from pidnet_deploy.core.files import (
    PathLike,
    as_path,
    atomic_writer,
    printable,
    read_bytes,
    sha256,
    sniff,
)
from pidnet_deploy.core.limits import MAX_MODEL_BYTES
from pidnet_deploy.core.progress import bar
from pidnet_deploy.models.architecture import CUSTOM, Download
from pidnet_deploy.models.registry import ARCHITECTURES, DEFAULT_VARIANT, find_variant

PACKAGED_FILES = {  # each with its variant
    PACKAGED: (Path(__file__).with_name("camvid_s.safetensors"), DEFAULT_VARIANT),
    PACKAGED_FAST: (Path(__file__).with_name("camvid_fast.safetensors"), CUSTOM),
}
DOWNLOADED = dict.fromkeys(name for each in ARCHITECTURES for name in each.downloads)
NAMES = (*PACKAGED_FILES, *DOWNLOADED, RANDOM)
IN_MEMORY = "a model in memory"


class Source(NamedTuple):
    """Weights that have been found and hashed, but not yet parsed."""

    weights: Weights
    variant: str | None  # what the user asked for
    file: Path | None  # None for random weights
    data: bytes
    part: str | None = None  # the network to take from a file that has several

    @property
    def is_onnx(self) -> bool:
        """Say whether the file is ONNX. Only a damaged one is judged by its name."""
        kind, suffix = sniff(self.data), self.file.suffix.lower() if self.file else ""
        return kind == "ONNX file" or (kind is None and suffix == ".onnx")


def locate(weights: PathLike, variant: str | None = None, *, progress: bool = False) -> Source:
    """Read a checkpoint, or fetch named weights."""
    if variant and variant != CUSTOM:
        variant = find_variant(variant).name
    name = weights.lower() if isinstance(weights, str) else None
    if name == RANDOM:
        variant = find_variant(variant or DEFAULT_VARIANT).name
        return Source(Weights(RANDOM, sha256(f"{RANDOM} {variant}".encode())), variant, None, b"")
    if name in PACKAGED_FILES:
        file, own = PACKAGED_FILES[name]
        if variant not in (None, own):
            kind = "a pruned network" if own == CUSTOM else f"{find_variant(own).title} only"
            has_download = variant == CUSTOM or bool(
                find_variant(str(variant)).architecture.downloads
            )
            raise PidnetError(
                f"the packaged weights {name} are {kind}; for the variant {variant}, pass --weights"
                f" with a checkpoint{', cityscapes' * has_download} or random"
            )
        data = read_bytes(file)
        return Source(Weights(name, sha256(data)), variant, file, data)
    if name in DOWNLOADED:
        preset = find_variant(variant or DEFAULT_VARIANT)
        if not (download := preset.architecture.downloads.get(name, {}).get(preset.name)):
            raise PidnetError(f"there are no {name} weights for the variant {variant}")
        file, data = _fetch(download, progress)
        return Source(Weights(name, sha256(data)), variant, file, data)
    file = as_path(weights, "the model")
    if not file.suffix and not file.exists():
        raise PidnetError(f"{file} is neither a file nor a weights name ({', '.join(NAMES)})")
    (whole, part), name = _split_part(file), printable(file.name)
    data = read_bytes(whole)
    hashed = [data, os.fsencode(part or "")]
    if sniff(data) == "ONNX file" and METADATA_KEY.encode() not in data:
        from pidnet_deploy.artifacts.onnx_file import with_external_weights

        data, outside = with_external_weights(data, whole)
        hashed += outside
    digest = sha256(b"".join(filter(None, hashed)))
    return Source(Weights(name, digest, name), variant, file, data, part)


def _split_part(path: Path) -> tuple[Path, str | None]:
    """Split `FILE#KEY`, which names a network in a checkpoint, or an ONNX file's output."""
    whole, _, part = path.name.rpartition("#")
    if whole and part and not path.exists() and path.with_name(whole).is_file():
        return path.with_name(whole), part
    return path, None


def find_original(card: Card, artefact: Path, weights: PathLike | None, progress: bool) -> Source:
    """Return the weights that an artefact was made from, verified by their hash."""
    wanted = card.weights
    if weights is not None:
        source = locate(weights, card.variant, progress=progress)
        if source.weights.sha256 != wanted.sha256:
            raise PidnetError(
                f"{artefact} was made from {wanted.name} (SHA-256 {wanted.sha256[:12]}), not from"
                f" {weights} ({source.weights.sha256[:12]}); pass its own weights, or export again"
            )
        return source
    if wanted.path is None and wanted.name not in NAMES:
        raise PidnetError(
            f"{artefact} was exported from {wanted.name}; save that model with save_model,"
            " and pass the file as --weights"
        )
    places: list[PathLike] = [wanted.name]
    if wanted.path is not None:
        beside = _expand(wanted.path), artefact.parent / wanted.name, Path(wanted.name)
        places = [*locations.lookup(wanted.sha256), *beside]
    state = f"were not found as {wanted.name}, here or beside it"
    for place in places:
        if isinstance(place, str) or _split_part(Path(place))[0].is_file():
            source = locate(place, card.variant, progress=progress)
            if source.weights.sha256 == wanted.sha256:
                return source
            state = f"have been replaced at {place}"
    raise PidnetError(
        f"the weights of {artefact} (SHA-256 {wanted.sha256[:12]}) {state}; pass --weights FILE, or"
        " a saved --baseline"
    )


def remember(weights: Weights, file: Path | None = None) -> None:
    """Record a checkpoint's path in the cache: `file`, or else the path in an older card."""
    if weights.path and (file or weights.path != weights.name):
        locations.record(weights.sha256, file or _expand(weights.path))


def _expand(path: str) -> Path:
    with suppress(RuntimeError):
        return Path(path).expanduser()
    return Path(path)


def _fetch(download: Download, progress: bool) -> tuple[Path, bytes]:
    path = cache.folder() / "weights" / download.url.rpartition("/")[2]
    with suppress(PidnetError):
        data = read_bytes(path)
        if sha256(data).startswith(download.sha256):
            return path, data
    _download(download, path, progress)
    return path, read_bytes(path)


def _download(download: Download, path: Path, progress: bool) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    advice = "fetch it another way, and pass the file as --weights"
    digest, received = hashlib.sha256(), 0
    with atomic_writer(path) as file:
        try:
            with urlopen(download.url, timeout=30) as response:
                style = {"unit": "B", "unit_scale": True, "leave": True, "delay": 0}
                with bar(path.name[:32], progress, total=response.length, **style) as progress_bar:
                    while received <= MAX_MODEL_BYTES and (chunk := response.read(2**18)):
                        received += file.write(chunk)
                        digest.update(chunk)
                        progress_bar.update(len(chunk))
        except (OSError, HTTPException) as error:
            raise PidnetError(
                f"cannot download {download.url} ({summary(error)}); {advice}"
            ) from error
        if not digest.hexdigest().startswith(download.sha256):
            raise PidnetError(
                f"the {received:,} bytes from {download.url} have the wrong SHA-256 hash, and were"
                f" discarded; try again, or {advice}"
            )
