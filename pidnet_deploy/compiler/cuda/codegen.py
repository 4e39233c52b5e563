"""One step as the source of one Triton kernel."""

import inspect
import linecache
from functools import cache
from typing import Any, NamedTuple, get_args

import triton

from pidnet_deploy.compiler.cuda import conv, sampling
from pidnet_deploy.compiler.steps import Step
from pidnet_deploy.compiler.terms import ROUNDER, Emitter, Sampling, Term
from pidnet_deploy.core.files import sha256

_MOST_POOLED_AT_ONCE = 128


def sized_slots(step: Step) -> list[int]:
    """List the maps whose height and width are arguments, after the operands and the batch size."""
    slots = {term.source.slot for term in step.terms if term.op in get_args(Sampling)}
    return sorted({0, *slots, *([step.conv.source.slot] if step.conv else [])})


def kernel_source(step: Step, mean_slot: int | None, classes: int | None) -> str:
    """Return a step's kernel. The source holds only numbers, and no text from a file.

    Args:
        step: What it computes.
        mean_slot: The slot of the image's mean, which is the last, if its conv reads the image.
        classes: For the logits, which are NCHW and have no padding, their number.
    """
    emitter, width = _TritonEmitter(step, mean_slot), classes or step.view(0).channels
    emitter.lines += [
        # Neighbouring programs share their pixels, which are then read from memory once.
        f"blocks: tl.constexpr = ({step.view(0).channels} + CHANNELS - 1) // CHANNELS",
        "p = tl.program_id(0) // blocks * PIXELS + tl.arange(0, PIXELS)[:, None]",
        "c = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]",
        "n, y, x, live = p // (h0 * w0), p // w0 % h0, p % w0, p < batch * h0 * w0",
        f"wanted = live & (c < {width})",
    ]
    for target, term in step.outputs:
        value = emitter.emit(term, _Channels("c", width, "wanted"))
        offset = f"p * {target.channels} + c"
        if classes:
            offset = f"(n * {classes} + c) * (h0 * w0) + y * w0 + x"
        emitter.lines.append(f"tl.store(t{target.slot} + ({offset}), {value}, wanted)")
    parameters = [f"t{slot}" for slot in range(len(step.operands) + (mean_slot is not None))]
    parameters += ["batch", *(f"h{slot}, w{slot}" for slot in sized_slots(step))]
    parameters += [f"{name}: tl.constexpr" for name in ("PIXELS", "CHANNELS", "DEPTH")]
    return f"def step({', '.join(parameters)}):\n" + "".join(f"    {x}\n" for x in emitter.lines)


class _Channels(NamedTuple):
    """A row of channels in the kernel."""

    indices: str  # the variable that holds them
    stop: int  # those from here on are past the end
    mask: str  # the variable that says which pixels and channels are real


class _TritonEmitter(Emitter[str, _Channels]):
    """Appends a line for each term. A value is the name of a variable."""

    def __init__(self, step: Step, mean_slot: int | None) -> None:
        super().__init__()
        self._step, self._mean_slot = step, mean_slot
        self.lines: list[str] = []

    def conv(self, term: Term, channels: _Channels) -> str:
        assert self._step.conv is not None
        (slot, pitch, _), weights, inputs, size, stride, dilation, depthwise = self._step.conv
        place = f"n, y, x, live, c, h{slot}, w{slot}"
        form = f"{channels.stop}, {size}, {stride}, {dilation}"
        if depthwise:
            return self._assign(f"depthwise(t{slot}, t{weights}, {place}, {pitch}, {form})")
        if self._mean_slot is not None:
            return self._assign(
                f"image_conv(t{slot}, t{weights}, t{self._mean_slot}, {place}, {form})"
            )
        return self._assign(f"conv(t{slot}, t{weights}, {place}, {pitch}, {inputs}, {form}, DEPTH)")

    def scalar(self, term: Term, channels: _Channels) -> str:
        return self._assign(f"tl.load(t{term.source.slot})")

    def per_channel(self, term: Term, channels: _Channels) -> str:
        indices, stop, _ = channels
        return self._assign(f"tl.load(t{term.source.slot} + {indices}, {indices} < {stop}, 0.0)")

    def load(self, term: Term, channels: _Channels) -> str:
        address = f"t{term.source.slot} + (p * {term.source.channels} + {channels.indices})"
        return self._assign(f"tl.load({address}, {channels.mask}, 0.0).to(tl.float32)")

    def resize(self, term: Term, channels: _Channels) -> str:
        mode = f"{term.mode == 'nearest'}, {term.mode == 'align_corners'}"
        return self._sample("resize", term, channels, f"h0, w0, {term.source.channels}, {mode}")

    def pool(self, term: Term, channels: _Channels) -> str:
        at_once = min(triton.next_power_of_2(term.size**2 or 2**10), _MOST_POOLED_AT_ONCE)
        form = f"{term.source.channels}, {term.size}, {term.stride}, {at_once}"
        return self._sample("pool", term, channels, form)

    def max_pool(self, term: Term, channels: _Channels) -> str:
        form = f"{term.source.channels}, {term.size}, {term.stride}"
        return self._sample("max_pool", term, channels, form)

    def row_mean(self, term: Term, channels: _Channels) -> str:
        slot = term.source.slot  # each row is pooled as a map of its own
        place = f"t{slot} + {channels.indices}, {channels.mask}, n * h{slot} + y, y, x, 1, w{slot}"
        return self._assign(f"pool({place}, {term.source.channels}, 0, 0, {_MOST_POOLED_AT_ONCE})")

    def depth_to_space(self, term: Term, channels: _Channels) -> str:
        form = f"{term.source.channels}, {term.stride}, {term.size}"
        return self._sample("depth_to_space", term, channels, form)

    def channel_sum(self, term: Term, channels: _Channels) -> str:
        indices = self._assign(f"tl.arange(0, {triton.next_power_of_2(term.size)})[None, :]")
        mask = self._assign(f"live & ({indices} < {term.size})")
        addends = self.emit(term.args[0], _Channels(indices, term.size, mask))
        return self._assign(f"tl.sum(tl.where({mask}, {addends}, 0.0), 1, keep_dims=True)")

    def add(self, a: str, b: str) -> str:
        return self._assign(f"{a} + {b}")

    def sub(self, a: str, b: str) -> str:
        return self._assign(f"{a} - {b}")

    def mul(self, a: str, b: str) -> str:
        return self._assign(f"{a} * {b}")

    def sigmoid(self, x: str) -> str:
        return self._assign(f"tl.sigmoid({x})")

    def round(self, x: str) -> str:
        return self._assign(f"({x} + {ROUNDER}) - {ROUNDER}")

    def relu(self, x: str) -> str:
        return self._assign(f"tl.where({x} < 0, 0.0, {x})")  # tl.maximum would drop NaN

    def clamp(self, x: str, low: str, high: str) -> str:
        return self._assign(f"tl.where({x} < {low}, {low}, tl.where({x} > {high}, {high}, {x}))")

    def _sample(self, function: str, term: Term, channels: _Channels, form: str) -> str:
        slot = term.source.slot
        place = f"t{slot} + {channels.indices}, {channels.mask}, n, y, x, h{slot}, w{slot}"
        return self._assign(f"{function}({place}, {form})")

    def _assign(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name


@cache
def triton_kernel(source: str) -> Any:
    """Return the Triton function for a source."""
    name = f"pidnet_step_{sha256(source.encode())[:16]}.py"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # Triton reads it back
    parts = [conv.conv, conv.image_conv, conv.depthwise]
    parts += [sampling.resize, sampling.pool, sampling.max_pool, sampling.depth_to_space]
    scope = {"__name__": __name__, "tl": triton.language} | {f.__name__: f for f in parts}
    exec(compile(source, name, "exec"), scope)
    sizes = [p for p in inspect.signature(scope["step"]).parameters if p[0] in "bhw"]
    return triton.jit(scope["step"], do_not_specialize=sizes)
