"""TensorRT's optimisation profile: the range of input shapes that a plan is built for."""

from collections.abc import Sequence

from pidnet_deploy.artifacts.card import DEFAULT_SIZE, Card, Shape, format_size
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.limits import check_size

_DEFAULT_MIN: Shape = (1, 64, 64)
_DEFAULT_MAX: Shape = (8, 1088, 2048)  # holds both Cityscapes' frames and 1080p

ShapeOption = Sequence[int] | None  # (height, width), or (batch, height, width)


def resolve_profile(
    card: Card, minimum: ShapeOption, usual: ShapeOption, maximum: ShapeOption
) -> tuple[Shape, Shape, Shape]:
    """Fill in the shapes that the user left out, so that they agree with those given."""
    fixed = (card.batch, *(card.size or (None, None)))
    given = [_axes(shape, fixed) for shape in (minimum, usual, maximum)]
    columns, default = [], (1, *(card.trained_size or DEFAULT_SIZE))
    for axis, (low, middle, high) in enumerate(zip(*given, strict=True)):
        if length := fixed[axis]:
            columns.append((length, length, length))
            continue
        middle = middle or min(max(default[axis], low or 1), high or 2**31)
        columns.append(
            (
                low or min(_DEFAULT_MIN[axis], middle),
                middle,
                high or max(_DEFAULT_MAX[axis], middle),
            )
        )
    least, normal, most = zip(*columns, strict=True)
    if not all(low <= middle <= high for low, middle, high in columns):
        shapes = ", ".join(format_size(shape) for shape in (least, normal, most))
        raise PidnetError(f"the minimum, usual and maximum shapes ({shapes}) are not in order")
    check_size(most[1], most[2], "the maximum shape", most[0])
    return least, normal, most


def _axes(shape: ShapeOption, fixed: tuple[int | None, ...]) -> tuple[int | None, ...]:
    if shape is None:
        return None, None, None
    if len(shape) not in (2, 3) or not all(type(n) is int and n > 0 for n in shape):
        raise PidnetError(f"a shape is (height, width) or (batch, height, width), not {shape!r}")
    axes = (None, *shape)[-3:]
    for name, asked, length in zip(("batch size", "height", "width"), axes, fixed, strict=True):
        if asked and length and asked != length:
            flag = "--batch-size" if name == "batch size" else "--size"
            raise PidnetError(
                f"the ONNX file's {name} is fixed at {length}, not {asked};"
                f" export it with {flag} dynamic"
            )
    return axes
