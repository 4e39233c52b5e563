"""The card by which every checkpoint, ONNX file and plan describes itself."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from pidnet_deploy.artifacts.card_v1 import migrate
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import check_class_count, check_size

FORMAT_VERSION = 2
METADATA_KEY = "pidnet_card"
RANDOM, PACKAGED, PACKAGED_FAST = "random", "camvid", "camvid-fast"
PACKAGED_NAMES = PACKAGED, PACKAGED_FAST
FOREIGN = "foreign"  # the architecture of an ONNX file from other tools
NOT_ON_OPENVINO = "not_on_openvino"  # in its config, if OpenVINO gives other logits for it
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEFAULT_SIZE = (1024, 2048)
ORIGINAL: Final = "original"  # in place of a size: each image's own

Byte = Annotated[int, Meta(ge=0, le=255)]
Positive = Annotated[float, Meta(gt=0)]
Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][\w.-]{0,63}\Z")]  # safe in a file's name
Colour = tuple[Byte, Byte, Byte]
Size = tuple[int, int]  # height, width
SizeOption = Size | Literal["original"] | None
Shape = tuple[int, int, int]  # batch, height, width
Precision = Literal["fp32", "fp16", "bf16", "int8"]
TensorRt = Literal["tensorrt", "tensorrt_rtx"]
Output = Literal["mask", "logits", "probabilities"]


class Weights(Struct, frozen=True):
    """Where an artefact's weights came from."""

    name: str  # a file name, or a weights name such as "cityscapes"
    sha256: str
    # None for named weights, and otherwise the file's name again. Cards from before release 0.3
    # have the whole path, with the home folder written as ~.
    path: str | None = None

    def without_folders(self) -> "Weights":
        """Return the form that is written to files, which must not reveal a local path."""
        return replace(self, path=self.path and self.name)

    @property
    def random(self) -> bool:
        """Say whether these are the untrained weights that serve for timing."""
        return self.name == RANDOM and self.path is None

    @property
    def packaged(self) -> bool:
        """Say whether these are the demonstration weights that come with the package."""
        return self.name in PACKAGED_NAMES and self.path is None

    def describe(self) -> str:
        """Name the weights, with a warning on those that are not fit for use."""
        if self.packaged:
            return f"demonstration weights ({self.name})"
        return "RANDOM weights (for timing only)" if self.random else self.name


class Calibration(Struct, frozen=True):
    """How an INT8 graph was made, and how it did on the images that were held out."""

    images: int
    held_out: int  # 0 if there was one image; its mirror image is then used
    agreement: float
    miou_drop: float | None  # None without labels
    float_layers: tuple[str, ...]

    def describe(self) -> str:
        """Summarise the calibration in a few lines."""
        others = f"{self.held_out} held out" if self.held_out else "its mirror image"
        drop = "" if self.miou_drop is None else f", and mIoU changes by {-self.miou_drop:+.2f}"
        kept = f"\nNot quantised: {', '.join(self.float_layers)}." if self.float_layers else ""
        images = "1 image" if self.images == 1 else f"{self.images} images"
        agreement = f"{self.agreement:.2%} of pixels agree with FP32"
        return f"Calibrated on {images}. On {others}, {agreement}{drop}.{kept}"


class Plan(Struct, frozen=True):
    """What a TensorRT plan was built from, and for."""

    sha256: str
    module: TensorRt
    version: str
    target: str
    onnx: str  # the source file's name
    minimum: Shape
    usual: Shape
    maximum: Shape


class Card(Struct, frozen=True, kw_only=True):
    """All that is needed to run an artefact and to read its output."""

    format_version: int = FORMAT_VERSION
    architecture: Name
    variant: Name  # a preset of the architecture, or "custom"
    title: Name  # the two together, for people
    config: Annotated[dict[str, Any], Meta(min_length=1)]  # only `models` interprets it
    output_stride: Annotated[int, Meta(ge=1, le=256)]  # input pixels for each logit, along a side
    align_corners: bool  # in the bilinear upsampling from the logits to the mask
    classes: tuple[str, ...]
    palette: tuple[Colour, ...]
    classes_assumed: bool | None = None  # the weights named none; None where that was not recorded
    mean: tuple[float, float, float] = MEAN
    std: tuple[Positive, Positive, Positive] = STD
    size: Size | None = None  # None is dynamic; in a checkpoint, the size it was trained for
    trained_size: Size | None = None  # in a dynamic file: what it runs at unless a size is given
    batch: int | None = None
    precision: Precision = "fp32"
    output: Output = "logits"  # what the graph computes beside the logits
    weights: Weights
    network: dict[str, Any] = {}  # the ablation in its recipe, which `config` already reflects
    recipe: dict[str, Any] | None = None  # of the run that trained it
    calibration: Calibration | None = None
    plan: Plan | None = None

    def __post_init__(self) -> None:
        check_class_count(len(self.classes), "the model")
        if len(self.palette) != len(self.classes):
            raise PidnetError(f"{len(self.classes)} classes have {len(self.palette)} colours")
        check_size(
            *(self.size or (1, 1)), "the model's size", 1 if self.batch is None else self.batch
        )

        check_size(*(self.trained_size or (1, 1)), "the size that the model was trained at")

    def logits_size(self, size: Size) -> Size:
        """Return the size of the network's output for an input size. It is rounded up."""
        return -(-size[0] // self.output_stride), -(-size[1] // self.output_stride)

    def exported(self, size: Size | None) -> "Card":
        """Return a checkpoint's card for a graph of this size, or of any."""
        return replace(self, size=size, trained_size=None if size else self.size)

    @property
    def foreign(self) -> bool:
        """Say whether the weights came as an ONNX file from other tools."""
        return self.architecture == FOREIGN

    @property
    def origin(self) -> str:
        """Name what runs the weights as they came, which is an engine's baseline."""
        return "the original file" if self.foreign else "PyTorch"

    @property
    def file_stem(self) -> str:
        """Name the network in a file's name."""
        return file_stem(self.title)

    def to_json(self) -> str:
        """Return the text that is stored."""
        return msgspec.json.encode(self.without_folders()).decode()

    def without_folders(self) -> "Card":
        """Return the card with only names and hashes for its files, and no folders."""
        plan = self.plan and replace(self.plan, onnx=PurePath(self.plan.onnx).name)
        return replace(self, weights=self.weights.without_folders(), plan=plan)

    def lineage(self) -> dict[str, bool]:
        """Return what the recipe of weights that are made from these must record, for `notice`."""
        recipe = self.recipe or {}
        started = str(recipe.get("weights")).lower() in PACKAGED_NAMES or recipe.get(
            "from_packaged"
        )
        return {"from_packaged": True} if self.weights.packaged or started else {}

    def notice(self) -> str | None:
        """Return what a user must know before shipping these weights."""
        if self.weights.packaged:
            return (
                "These are demonstration weights, trained on CamVid, which is non-commercial data"
                " (CC BY-NC 4.0).\nPass --weights cityscapes to download the authors' Cityscapes"
                " weights, or train your own with pidnet-train."
            )
        if self.lineage():
            return "These weights started from the packaged ones, whose data is non-commercial."
        return None

    def describe(self) -> str:
        """Summarise the card in one line."""
        size = format_size(self.size) if self.size else "any size"
        if self.trained_size:
            size += f" ({format_size(self.trained_size)} unless one is given)"
        batch = {1: "", None: ", any batch"}.get(self.batch, f", batch {self.batch}")
        return (
            f"{self.title}, {len(self.classes)} classes, {size}{batch},"
            f" {self.precision.upper()}, {self.weights.describe()}"
        )


class _Versioned(Struct):
    format_version: int


def parse_card(text: str, source: object) -> Card:
    """Read a stored card. `source` names its file in errors."""
    try:
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version < 1:
            raise PidnetError(f"there is no format version {version}")
        if version == 1:
            return msgspec.convert(migrate(msgspec.json.decode(text)), Card)
        if version == FORMAT_VERSION:
            return msgspec.json.decode(text, type=Card)
    except (msgspec.DecodeError, RecursionError, PidnetError) as error:
        raise PidnetError(f"the card of {source} is damaged: {error}") from error
    raise PidnetError(
        f"the card of {source} has format version {version}, and this release reads versions"
        f" 1 to {FORMAT_VERSION}; upgrade pidnet-deploy"
    )


def stored_card(metadata: Mapping[str, str], source: object) -> Card | None:
    """Return the card in ONNX or safetensors metadata, if there is one."""
    return parse_card(metadata[METADATA_KEY], source) if METADATA_KEY in metadata else None


def file_stem(title: str) -> str:
    """Turn a network's title into the start of a file's name: Net-S gives net_s."""
    return title.lower().replace("-", "_", 1)


def format_size(size: tuple[int, ...]) -> str:
    """Write a size as the commands take it."""
    return "x".join(map(str, size))
