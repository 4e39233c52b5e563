"""The timer, for figures that are published."""

from collections.abc import Callable, Mapping

from pidnet_deploy.evaluation import timing


def measure(
    calls: Mapping[str, Callable[[], object]], seconds: float, least: int = 10
) -> dict[str, timing.Latency]:
    """Time the calls, and stop the benchmark rather than return a busy machine's figures."""
    latencies = timing.measure(calls, seconds, least)
    if any(latency.busy for latency in latencies.values()):
        raise SystemExit("other programs are using the cores; run this again on an idle machine")
    return latencies
