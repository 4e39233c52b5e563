"""The meaning of the compiler's operators, in plain torch, to check each pass against."""

import numpy as np
import torch
from torch.nn import functional

from pidnet_deploy.compiler import ops


def interpret(graph, images):
    values = {}
    for node in graph.nodes:
        shape = node.type.resolve(images.shape[:3])
        values[node] = _compute(node, [values[x] for x in node.inputs], shape, images)
        assert values[node].shape == shape, node
    return values[graph.output].numpy()


def _compute(node, inputs, shape, images):
    match node.op, inputs:
        case ops.Image(type=kind, mean=mean), _:
            scale, zero = kind.quant or (1, np.float32(mean))
            return torch.tensor((images.astype(np.float32) - zero) * scale).permute(0, 3, 1, 2)
        case ops.Input(), _:
            return torch.tensor(images)
        case ops.Constant(values), _:
            return torch.tensor(values)
        case ops.ToFloat(), [x]:
            return x.float()
        case ops.Transpose(axes), [x]:
            return x.permute(axes)
        case ops.QuantizeLinear(), [x, scale, zero]:
            limits = torch.iinfo(zero.dtype)
            return ((x / scale).round() + zero).clamp(limits.min, limits.max).to(zero.dtype)
        case ops.DequantizeLinear(), [x, scale, zero]:
            along = (-1, 1, 1, 1) if scale.ndim else ()
            return (x.float() - zero.reshape(along)) * scale.reshape(along)
        case ops.Quantize((scale, zero)), [x]:
            return (((x / scale).round() + zero).clamp(0, 255) - zero) * scale
        case ops.Elementwise("clip", bounds), [x]:
            return x.clamp(*bounds)
        case ops.Elementwise("hard_sigmoid" | "hard_swish" as kind, (alpha, beta)), [x]:
            return (alpha * x + beta).clamp(0, 1) * (x if kind == "hard_swish" else 1)
        case ops.Elementwise("leaky_relu" | "silu" as kind, parameters), [x]:
            return getattr(functional, kind)(x, *parameters)
        case ops.RowMean(), [x]:
            return x.mean(3, True)
        case ops.DepthToSpace(block), [x]:
            by_channel = x.unflatten(1, (block**2, -1)).transpose(1, 2).flatten(1, 2)
            return functional.pixel_shuffle(by_channel, block)
        case ops.Elementwise(kind), _:
            return getattr(torch, kind)(*inputs)
        case ops.Conv(stride, groups, dilation), [x, weights, bias, *scales]:
            weights = weights * scales[0].view(-1, 1, 1, 1) if scales else weights
            padding = weights.shape[2] // 2 * dilation
            return functional.conv2d(x, weights, bias, stride, padding, dilation, groups)
        case ops.Pool(0), [x]:
            return x.mean((2, 3), True)
        case ops.Pool(window, stride, maximum), [x]:
            return (functional.max_pool2d if maximum else functional.avg_pool2d)(
                x, window, stride, (window - 1) // 2
            )
        case ops.Resize(_, "nearest"), [x]:
            return functional.interpolate(x, shape[2:], mode="nearest")
        case ops.Resize(_, mode), [x]:
            aligned = mode == "align_corners"
            return functional.interpolate(x, shape[2:], mode="bilinear", align_corners=aligned)
        case ops.ChannelSum(), [x]:
            return x.sum(1, True)
        case ops.Slice(start, stop), [x]:
            return x[:, start:stop]
        case ops.Concat(), _:
            return torch.cat(inputs, 1)
