"""Ways in which a conversion can go wrong, done to an exported file of any precision."""

import numpy as np
import onnx

from pidnet_deploy.artifacts.card import MEAN
from pidnet_deploy.artifacts.classes import CAMVID

PEDESTRIAN, BICYCLIST, SIGN = map([*CAMVID].index, ("pedestrian", "bicyclist", "sign"))


class Graph:
    def __init__(self, path):
        self.model = onnx.load(path)
        self.int8 = any(node.op_type == "QuantizeLinear" for node in self.model.graph.node)

    def tensors(self, start, end=""):
        return [
            tensor
            for tensor in self.model.graph.initializer
            if tensor.name.startswith(start) and tensor.name.endswith(end)
        ]

    def values(self, start, end):
        [tensor] = self.tensors(start, end)
        return onnx.numpy_helper.to_array(tensor)

    def change(self, start, end, change):
        tensors = self.tensors(start, end)
        assert tensors
        for tensor in tensors:
            values = onnx.numpy_helper.to_array(tensor)
            changed = np.ascontiguousarray(change(values)).astype(values.dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))

    def lower_bias(self, classes, amount):
        start, step = "head.scores.conv.bias", np.isin(range(len(CAMVID)), classes) * amount
        if self.int8:
            step = np.rint(step / self.values(start, "_scale"))
        self.change(start, "_quantized" if self.int8 else "bias", lambda bias: bias - step)

    def save(self, path):
        onnx.save(self.model, path)
        return path


def lost_class(graph, rng):
    graph.lower_bias([PEDESTRIAN], rng.uniform(20, 1000))


def swapped_classes(graph, rng):
    order, other = np.arange(len(CAMVID)), rng.choice([BICYCLIST, SIGN])
    order[[PEDESTRIAN, other]] = other, PEDESTRIAN
    graph.change("head.scores.conv.", "", lambda values: values[order])


def bgr(graph, rng):
    ending = "_quantized" if graph.int8 else "weight"
    graph.change("stem.0.conv.weight", ending, lambda weights: weights[:, ::-1])


def wrong_mean(graph, rng):
    """The mean of 0.5 that many other networks use, which is at most 24 grey levels away."""
    step = 255 * (0.5 - np.array(MEAN))
    if graph.int8:
        weights = graph.values("stem.0.conv.weight", "_quantized")
        sums = np.rint((weights * step[:, None, None]).sum((1, 2, 3)))
        graph.change("stem.0.conv.bias", "_quantized", lambda bias: bias - sums)
    else:
        graph.change("input.mean", "", lambda mean: mean + step)


def shift(graph, rng):
    [conv] = [node for node in graph.model.graph.node if node.name == "head.hidden"]
    [pads] = [attribute for attribute in conv.attribute if attribute.name == "pads"]
    axis, step = rng.integers(2), rng.choice([-1, 1])
    pads.ints[axis] += step
    pads.ints[axis + 2] -= step


def overflow(graph, rng):
    """Floats reach infinity after the first conv. Integers saturate there."""
    if graph.int8:
        graph.change("stem.0.conv.", "_scale", lambda scales: scales * 100)
    else:
        graph.change("stem.0.conv.weight", "", lambda w: w / abs(w).max() * np.finfo(w.dtype).max)


DAMAGES = [lost_class, swapped_classes, bgr, wrong_mean, shift, overflow]
