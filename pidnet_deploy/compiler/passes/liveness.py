"""Liveness: when each buffer is last used, and which buffers can therefore share memory."""

from collections import defaultdict
from collections.abc import Sequence

from pidnet_deploy.compiler.steps import Buffer, Step


def last_uses(steps: Sequence[Step]) -> list[list[Buffer]]:
    """List, for each step, the computed buffers that no later step reads."""
    written = {step.output for step in steps}
    last = {buffer: index for index, step in enumerate(steps) for buffer in step.inputs}
    return [
        [buffer for buffer in step.inputs if last[buffer] == index and buffer in written]
        for index, step in enumerate(steps)
    ]


def share_memory(steps: Sequence[Step]) -> dict[Buffer, Buffer]:
    """Map each buffer to the first one that has its memory, for steps that run in order.

    Only buffers with the same shape and border share, so that borders are filled just once.
    """
    owners: dict[Buffer, Buffer] = {}
    free: dict[object, list[Buffer]] = defaultdict(list)
    for step, dead in zip(steps, last_uses(steps), strict=True):
        if (output := step.output) not in owners:
            # Writing over a residual keeps a second map out of the cache.
            in_place = [x for x in dead if x in step.overwritable and _form(x) == _form(output)]
            if in_place:
                dead.remove(in_place[0])
                owners[output] = owners[in_place[0]]
            else:
                spare = free[_form(output)]
                owners[output] = spare.pop() if spare else output
        for buffer in dead:
            free[_form(buffer)].append(owners[buffer])
    return owners


def _form(buffer: Buffer) -> object:
    return buffer.type.shape, buffer.itemsize, buffer.zero_point
