"""A foreign file as its owner wrote it: its interface, its results and its card."""

import copy
import re
import unicodedata
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple, get_args

import numpy as np
import onnx
from msgspec.structs import replace
from numpy.typing import NDArray
from onnx import TensorProto, helper

from pidnet_deploy.artifacts.card import FOREIGN, Card, Output, Size, format_size, stored_card
from pidnet_deploy.artifacts.classes import ClassList, as_binary, numbered, rename_classes
from pidnet_deploy.artifacts.onnx_file import (
    IMAGE,
    IR_VERSION,
    LOGITS,
    NORMALISED,
    PLANES,
    declare,
    load,
    prune,
)
from pidnet_deploy.conversion.builder import Builder
from pidnet_deploy.conversion.foreign.ending import find_ending
from pidnet_deploy.conversion.foreign.normalisation import Normalisation, Stated
from pidnet_deploy.conversion.graph import prepend
from pidnet_deploy.core.errors import PidnetError, require, summary
from pidnet_deploy.core.limits import check_class_count, check_size
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.architecture import CUSTOM
from pidnet_deploy.models.named import Source

_RESERVED = IMAGE, NORMALISED, PLANES, *get_args(Output)  # the names in our own interfaces
_PROBE_SIZE = (256, 256)
_SIDE_STEP = 32  # networks that halve and double their maps take multiples of this
_MAIN_OUTPUTS = "out", "output", "logits"
_QUANTISED = re.compile(r"QuantizeLinear|^QLinear|Integer$")


class _Logits(NamedTuple):
    """The tensor that our mask kernel starts from."""

    name: str
    channels: int
    stride: int
    align_corners: bool
    are_probabilities: bool


class Original:
    """`card` describes it as a checkpoint's would: its size is None if the file takes any."""

    def __init__(
        self, source: Source, stated: Stated, classes: ClassList | None, wanted: Size | None
    ) -> None:
        """`wanted` is a size that it must run at, if that is known yet."""
        assert source.file is not None
        self.path = source.file
        model = load(source.data, self.path)
        stored = stored_card({e.key: e.value for e in model.metadata_props}, self.path)
        if stored and model.graph.input[0].name != NORMALISED:
            raise PidnetError(
                f"{self.path} is exported already; pass the weights that it came from"
            )
        image, output = self._only_input(model.graph), self._main_output(model.graph, source.part)
        self.batch, size = self._input_shape(image)
        self.normalisation = normalisation = Normalisation.checked(*stated, self.path)
        for field, value in ((model.graph.input, image), (model.graph.output, output)):
            kept = copy.deepcopy(value)
            del field[:]
            field.append(kept)
        prune(model.graph)
        model.ir_version = IR_VERSION
        _rename(model.graph, {name: f"original/{name}" for name in _RESERVED})
        self._model = model
        self.input, self._output = model.graph.input[0].name, model.graph.output[0].name
        self._ending = find_ending(model.graph)
        self._found: dict[Size, tuple[_Logits, _Logits]] = {}
        self._stored_alignment = bool(stored and stored.align_corners)  # our own plain ONNX

        logits, _ = self._probe(size or wanted or _PROBE_SIZE)
        check_class_count(logits.channels, str(self.path))
        names = numbered(logits.channels)
        card = Card(
            architecture=FOREIGN,
            variant=CUSTOM,
            title=_title(source.weights.name),
            config={"bgr": normalisation.bgr},
            output_stride=logits.stride,
            align_corners=logits.align_corners,
            classes=stored.classes if stored else tuple(names),
            palette=stored.palette if stored else tuple(names.values()),
            classes_assumed=stored.classes_assumed if stored else True,
            mean=normalisation.mean,
            std=normalisation.std,
            size=size,
            weights=source.weights,
        )
        self.card = rename_classes(as_binary(card), classes)

    def card_at(self, size: Size) -> Card:
        """Return the card for one size, or say why the file cannot run at it."""
        if self.card.size not in (None, size):
            raise PidnetError(
                f"{self.path} is fixed at {format_size(self.card.size or size)}; leave --size out,"
                f" or export it again from its framework at {format_size(size)}"
            )
        logits, _ = self._probe(size)
        stride, aligned = logits.stride, logits.align_corners
        return replace(self.card, size=size, output_stride=stride, align_corners=aligned)

    def nearest_size(self, size: Size) -> Size:
        """Return a size that the file runs at: its own, this one, or else this one rounded up."""
        try:
            self._probe(self.card.size or size)
        except PidnetError:
            height, width = (side + -side % _SIDE_STEP for side in size)
            return height, width
        return self.card.size or size

    def mask(self, image: NDArray[np.uint8]) -> NDArray[np.intp]:
        """Return the classes that the file's own output gives for an RGB image."""
        output = self._run(image)[self._output]
        planes = output.reshape(self.batch or 1, -1, *output.shape[-2:])[0]
        if self._ending.gives_ids:
            return planes[0].astype(np.intp)
        if len(planes) == 1:
            return (planes[0] > self._ending.threshold).astype(np.intp)
        return planes.argmax(0)

    def up_to_logits(self, size: Size, *, upsampled: bool = False) -> onnx.ModelProto:
        """Return the file's own nodes, from its input to two or more classes' logits."""
        logits, model = self._probe(size)[upsampled], copy.deepcopy(self._model)
        builder, x = Builder(model.graph), logits.name
        if logits.are_probabilities:
            x = _log_odds(builder, x) if logits.channels == 1 else _log(builder, x)
        if logits.channels == 1:  # the background's logit is 0
            weights = builder.constant("output.weights", np.reshape([0, 1], (2, 1, 1, 1)))
            x = builder.op("Conv", "output.background", x, weights, kernel_shape=[1, 1])
        builder.op("Identity", LOGITS, x)
        shape = self.batch or 1, 3, *size
        model.graph.input[0].CopyFrom(_floats(self.input, shape))
        sides = (-(-side // logits.stride) for side in size)
        model.graph.output[0].CopyFrom(_floats(LOGITS, (shape[0], len(self.card.classes), *sides)))
        prune(model.graph)
        return model

    def wrapped(self, card: Card, *, upsampled: bool) -> onnx.ModelProto:
        """Return the file's own nodes behind our interface, with nothing folded or fused."""
        assert card.size is not None
        model = self.up_to_logits(card.size, upsampled=upsampled)
        mean, std, bgr = self.normalisation
        with prepend(model.graph) as builder:
            x = builder.op("Transpose", "input.planes", IMAGE, perm=[0, 3, 1, 2])
            x = builder.op("Cast", "input.float", x, to=TensorProto.FLOAT)
            for kind, values in (("Sub", mean), ("Div", std)):
                operand = builder.constant("input.values", 255 * np.reshape(values, (3, 1, 1)))
                x = builder.op(kind, f"input.{kind.lower()}", x, operand)
            if bgr:
                x = builder.op("Gather", "input.bgr", x, builder.integers("order", 2, 1, 0), axis=1)
            builder.op("Identity", self.input, x)
        stride = self._probe(card.size)[upsampled].stride
        plain = replace(card, precision="fp32", output="logits", calibration=None, plan=None)
        declare(model, replace(plain, output_stride=stride, batch=self.batch or 1))
        return model

    def _probe(self, size: Size) -> tuple[_Logits, _Logits]:
        """Run the file to learn its logits, before and after any last upsampling."""
        if size in self._found:
            return self._found[size]
        ending, values = self._ending, self._run(street_scene(size, 0))
        scores, small = values[ending.scores], values[ending.before_resize]
        output = values[self._output]
        is_map = scores.ndim == 4 and scores.dtype == np.float32
        is_map &= ending.gives_ids or output.size == scores.size
        if not is_map or not (stride := _stride(size, scores.shape[2:])):
            raise PidnetError(
                f"{self.path} must give float class scores as NCHW, at its input's size or a whole"
                f" fraction of it, but for {format_size(size)} it gives {output.dtype} of the shape"
                f" {format_size(output.shape)}; export it again so that it ends at such scores"
            )
        channels = scores.shape[1]
        if ending.meaning == "ids" or (ending.meaning, channels) == ("unknown", 1):
            raise PidnetError(
                f"the output of {self.path} is not plainly logits, probabilities or their argmax;"
                " export it again without the steps that follow its class scores"
            )
        sum_to_one = channels > 1 and scores.min() >= 0 and np.allclose(scores.sum(1), 1, 1e-4)
        early = ending.meaning == "probabilities" or bool(sum_to_one)
        whole = moved = _Logits(ending.scores, channels, stride, self._stored_alignment, early)
        # The mask kernel upsamples logits, and upsampling probabilities gives other edges.
        if stride == 1 and not early and (inner := _stride(size, small.shape[2:])):
            moved = _Logits(ending.before_resize, channels, inner, ending.align_corners, False)
        self._found[size] = moved, whole
        return moved, whole

    @cached_property
    def _session(self) -> Any:
        runtime, model = require("onnxruntime", "cpu"), copy.deepcopy(self._model)
        for name in {self._ending.scores, self._ending.before_resize} - {self._output}:
            model.graph.output.add(name=name)
        options = runtime.SessionOptions()
        options.log_severity_level, options.enable_cpu_mem_arena = 4, False
        try:
            data = model.SerializeToString()
            return runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise PidnetError(f"ONNX Runtime cannot load {self.path}: {summary(error)}") from error

    def _run(self, image: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        session, x = self._session, self.normalisation.apply(image[None])
        names = [output.name for output in session.get_outputs()]
        try:
            values = session.run(names, {self.input: x.repeat(self.batch or 1, 0)})
        except Exception as error:
            raise PidnetError(
                f"{self.path} does not run at {format_size(image.shape[:2])} ({summary(error)});"
                f" many networks need a --size whose sides are multiples of {_SIDE_STEP}"
            ) from error
        return dict(zip(names, values, strict=True))

    def _only_input(self, graph: onnx.GraphProto) -> onnx.ValueInfoProto:
        constants = {tensor.name for tensor in graph.initializer}  # older files list them too
        inputs = [value for value in graph.input if value.name not in constants]
        if len(inputs) != 1:
            raise PidnetError(f"{self.path} has {len(inputs)} inputs, and must have only the image")
        if any(_QUANTISED.search(node.op_type) for node in graph.node):
            raise PidnetError(f"{self.path} is quantised already; pass its FP32 form, with --int8")
        return inputs[0]

    def _main_output(self, graph: onnx.GraphProto, wanted: str | None) -> onnx.ValueInfoProto:
        outputs = {value.name: value for value in graph.output}
        names = [name for name in outputs if name in ((wanted,) if wanted else _MAIN_OUTPUTS)]
        if len(outputs) == 1 and not wanted:
            names = [*outputs]
        if len(names) != 1:
            file = self.path.name.removesuffix(f"#{wanted}")
            raise PidnetError(
                f"{file} has the outputs {', '.join(outputs)}; name the one with the class scores,"
                f" as in --weights '{file}#{next(iter(outputs), 'NAME')}'"
            )
        return outputs[names[0]]

    def _input_shape(self, image: onnx.ValueInfoProto) -> tuple[int | None, Size | None]:
        tensor = image.type.tensor_type
        dims = [max(dim.dim_value, 0) for dim in tensor.shape.dim]
        if tensor.elem_type != TensorProto.FLOAT or len(dims) != 4 or dims[1] not in (0, 3):
            kind = TensorProto.DataType.Name(tensor.elem_type).lower()
            raise PidnetError(
                f"{self.path} must take FP32 NCHW images with 3 channels, but takes {kind} of the"
                f" shape {'x'.join(str(dim or '?') for dim in dims)}"
            )
        batch, _, height, width = dims
        check_size(height or 1, width or 1, f"the input of {self.path}", batch or 1)
        if bool(height) != bool(width):
            raise PidnetError(f"{self.path} must fix both its height and its width, or neither")
        return batch or None, (height, width) if height else None


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    """Rename tensors wherever they are, in branches too."""
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for field in (node.input, node.output):
            field[:] = [names.get(name, name) for name in field]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def _stride(size: Size, small: tuple[int, ...]) -> int | None:
    """Return the whole number that divides an input's sides into these, rounding up."""
    fitting = [n for n in range(1, 257) if small == tuple(-(-side // n) for side in size)]
    return min(fitting, key=lambda n: (n & (n - 1) != 0, n), default=None)  # best a power of 2


def _title(file_name: str) -> str:
    stem = unicodedata.normalize("NFKD", PurePath(file_name.partition("#")[0]).stem)
    stem = stem.encode("ascii", "ignore").decode()
    return f"{re.sub('[^A-Za-z0-9]+', '_', stem).strip('_')[:48] or 'model'}-imported"


def _floats(name: str, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _log(builder: Builder, x: str) -> str:
    least = builder.constant("output.least", 1e-7)  # which FP16 can hold too
    return builder.op("Log", "output.log", builder.op("Max", "output.positive", x, least))


def _log_odds(builder: Builder, x: str) -> str:
    rest = builder.op("Sub", "output.rest", builder.constant("output.one", 1), x)
    return builder.op("Sub", "output.odds", _log(builder, x), _log(builder, rest))
