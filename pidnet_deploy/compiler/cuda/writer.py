"""One step's terms as the source of one Triton kernel."""

import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import triton

from pidnet_deploy.compiler.cuda import conv, pixels
from pidnet_deploy.compiler.terms import Access, Output, Term
from pidnet_deploy.core.files import sha256

_SIGNS = {"add": "+", "sub": "-", "mul": "*"}
_MOST_POOLED_AT_ONCE = 128


class ConvForm(NamedTuple):
    """The conv whose sums a step starts from."""

    source: Access
    weights: int  # their slot
    inputs: int
    size: int
    stride: int
    means: int | None = None  # their slot, if the source is the image


@dataclass(frozen=True)
class Form:
    """All that a kernel's source depends on."""

    operands: int
    strides: Mapping[int, int]  # of the maps, by slot: each is the image's size divided by this
    outputs: Sequence[Output]
    width: int  # channels in each output
    conv: ConvForm | None = None

    @property
    def pools(self) -> bool:
        """Say whether the kernel pools, and so takes one pixel in each program."""
        return any(leaf.op == "pool" for _, term in self.outputs for leaf in term.leaves())

    def source(self, *, planar: bool) -> str:
        """Return the kernel. With `planar` its output is NCHW."""
        writer = _Writer(self)
        for target, term in self.outputs:
            value = writer.value(term, "c", "wanted")
            offset = f"p * {target.channels} + c"
            if planar:
                offset = f"(n * {self.width} + c) * (h * w) + y * w + x"
            writer.lines.append(f"tl.store(t{target.slot} + ({offset}), {value}, wanted)")
        head = [
            "h, w = {}, {}".format(*writer.size(0)),
            # Neighbouring programs share their pixels, which are then read from memory once.
            f"blocks: tl.constexpr = ({self.width} + CHANNELS - 1) // CHANNELS",
            "p = tl.program_id(0) // blocks * PIXELS + tl.arange(0, PIXELS)[:, None]",
            "c = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]",
            "n, y, x, live = p // (h * w), p // w % h, p % w, p < batch * h * w",
            f"wanted = live & (c < {self.width})",
        ]
        tensors = ", ".join(f"t{slot}" for slot in range(self.operands))
        tile = ", ".join(f"{name}: tl.constexpr" for name in ("PIXELS", "CHANNELS", "DEPTH"))
        body = "".join(f"    {line}\n" for line in head + writer.lines)
        return f"def step({tensors}, batch, height, width, {tile}):\n{body}"


class _Writer:
    def __init__(self, form: Form) -> None:
        self._form = form
        self.lines: list[str] = []
        self._widths = {"c": form.width}  # of each row of channels
        self._names: dict[tuple[Term, str], str] = {}

    def size(self, slot: int) -> tuple[str, str]:
        stride = self._form.strides[slot]
        return f"tl.cdiv(height, {stride})", f"tl.cdiv(width, {stride})"

    def value(self, term: Term, channels: str, wanted: str) -> str:
        """Return the variable that holds a term, in FP32, for a row of channels."""
        key = term, "" if term.uniform else channels
        if key not in self._names:
            self._names[key] = self._assign(self._expression(term, channels, wanted))
        return self._names[key]

    def _assign(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def _expression(self, term: Term, channels: str, wanted: str) -> str:
        slot, pitch = term.source.slot, term.source.channels
        if term.op == "sum":
            every = self._assign(f"tl.arange(0, {triton.next_power_of_2(term.span)})[None, :]")
            self._widths[every] = term.span
            real = self._assign(f"live & ({every} < {term.span})")
            addends = self.value(term.args[0], every, real)
            return f"tl.sum(tl.where({real}, {addends}, 0.0), 1, keep_dims=True)"
        args = [self.value(argument, channels, wanted) for argument in term.args]
        match term.op:
            case "conv":
                return self._sums()
            case "scalar":
                return f"tl.load(t{slot})"
            case "channels":
                return f"tl.load(t{slot} + {channels}, {channels} < {self._widths[channels]}, 0.0)"
            case "load":
                return (
                    f"tl.load(t{slot} + (p * {pitch} + {channels}), {wanted}, 0.0).to(tl.float32)"
                )
            case "up" | "pool":
                place = f"t{slot} + {channels}, {wanted}, n, y, x, {', '.join(self.size(slot))}"
                if term.op == "up":
                    return f"upsample({place}, h, w, {pitch})"
                at_once = min(triton.next_power_of_2(term.span**2 or 2**10), _MOST_POOLED_AT_ONCE)
                return f"pool({place}, {pitch}, {term.span}, {at_once})"
            case "relu":  # unlike tl.maximum, this keeps NaN for the mask kernel to report
                return f"tl.where({args[0]} < 0, 0.0, {args[0]})"
            case "sigmoid":
                return f"tl.sigmoid({args[0]})"
        return f" {_SIGNS[term.op]} ".join(args)

    def _sums(self) -> str:
        form = self._form.conv
        assert form is not None
        tensors = f"t{form.source.slot}, t{form.weights}"
        place = f"n, y, x, live, c, {', '.join(self.size(form.source.slot))}"
        if form.means is not None:
            return f"stem({tensors}, t{form.means}, {place}, {self._form.width})"
        numbers = form.source.channels, form.inputs, self._form.width, form.size, form.stride
        return f"conv({tensors}, {place}, {', '.join(map(str, numbers))}, DEPTH)"


@cache
def kernel(source: str) -> Any:
    """Return the Triton function for a source. It holds numbers only, and no text from a file."""
    name = f"pidnet_step_{sha256(source.encode())[:16]}.py"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # Triton reads it back
    scope: dict[str, Any] = {
        "__name__": __name__,
        "tl": triton.language,
        "conv": conv.conv,
        "stem": conv.stem,
        "upsample": pixels.upsample,
        "pool": pixels.pool,
    }
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["step"], do_not_specialize=["batch", "height", "width"])
