"""Assigning steps to CUDA streams, so that each waits for what it reads and for nothing else."""

from collections.abc import Sequence


def assign_streams(needs: Sequence[Sequence[int]]) -> list[int]:
    """Return a stream's number for each step, given the earlier steps that each one reads.

    A step continues the stream of its first input if nothing else has, so each branch of the
    network stays on one. Otherwise it takes a stream whose last step it depends on, or a new one.
    """
    last: list[int] = []  # each stream's latest step
    ancestors: list[set[int]] = []
    streams = []
    for step, inputs in enumerate(needs):
        ancestors.append({*inputs}.union(*(ancestors[other] for other in inputs)))
        latest = next(
            (other for other in (*inputs, *sorted(ancestors[step])) if other in last), None
        )
        if latest is None:
            last.append(step)
        else:
            last[last.index(latest)] = step
        streams.append(last.index(step))
    return streams
