"""Helpers that append ONNX nodes and constants to a graph."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.artifacts.onnx_file import IMAGE


class Builder:
    """Appends to a graph. Every node is named after its first output."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self._taken = {name for node in graph.node for name in node.output}
        self._taken.update(tensor.name for tensor in graph.initializer)

    def unique(self, name: str) -> str:
        """Reserve `name`, or a numbered form of it."""
        result, count = name, 1
        while result in self._taken:
            count += 1
            result = f"{name}_{count}"
        self._taken.add(result)
        return result

    def constant(self, name: str, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        """Add an initializer."""
        name = self.unique(name)
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def integers(self, name: str, *values: int) -> str:
        """Add a list of axes or sizes."""
        return self.constant(name, values, np.int64)

    def op(self, kind: str, name: str, *inputs: str, **attributes: Any) -> str:
        """Add a node with one output."""
        name = self.unique(name)
        self.graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def split(self, name: str, x: str, widths: list[int]) -> list[str]:
        """Split a tensor along its channels."""
        outputs = [self.unique(f"{name}.{index}") for index in range(len(widths))]
        inputs = [x, self.integers(f"{name}.widths", *widths)]
        self.graph.node.append(helper.make_node("Split", inputs, outputs, outputs[0], axis=1))
        return outputs

    def with_size(self, name: str, x: str, size: str) -> str:
        """Return the shape of the NCHW `x`, with the height and width in `size`."""
        leading = self.op("Shape", f"{name}.leading", x, end=2)
        return self.op("Concat", f"{name}.sizes", leading, size, axis=0)

    def resize(self, name: str, x: str, sizes: str, *, align_corners: bool) -> str:
        """Resize NCHW bilinearly, as PyTorch does, to the shape in `sizes`."""
        mode = "align_corners" if align_corners else "half_pixel"
        return self.op(
            "Resize", name, x, "", "", sizes, mode="linear", coordinate_transformation_mode=mode
        )


def centred_planes(builder: Builder, mean: ArrayLike, size: Size | None) -> str:
    """Start a graph: the image as NCHW floats, less a mean from 0 to 255."""
    x = builder.op("Cast", "input.float", IMAGE, to=onnx.TensorProto.FLOAT)
    # The mean is subtracted in NHWC, so that runtimes fold the transpose into the first conv.
    # A whole row of means lets them subtract in long runs.
    means = np.tile(mean, (size[1] if size else 1, 1))
    x = builder.op("Sub", "input.centred", x, builder.constant("input.mean", means))
    return builder.op("Transpose", "input.planes", x, perm=[0, 3, 1, 2])
