"""Small rewrites of the graph, none of which changes what it computes.

`fusion` and `liveness` are analyses: they decide what is stored, and where.
"""

from functools import partial

from pidnet_deploy.compiler.ir import Graph
from pidnet_deploy.compiler.passes.activations import join_activations
from pidnet_deploy.compiler.passes.broadcasts import expand_broadcasts
from pidnet_deploy.compiler.passes.concats import sink_concats
from pidnet_deploy.compiler.passes.constants import fold_constants
from pidnet_deploy.compiler.passes.groups import split_grouped_convs
from pidnet_deploy.compiler.passes.image import fold_image
from pidnet_deploy.compiler.passes.padding import pad_channels
from pidnet_deploy.compiler.passes.pools import split_global_pools
from pidnet_deploy.compiler.passes.qdq import fold_qdq


def run_passes(graph: Graph, lanes: int) -> Graph:
    """Bring a graph from `from_onnx` to the form that `lower` takes, for vectors of `lanes`."""
    for run in (
        fold_image,
        fold_qdq,
        fold_constants,
        join_activations,
        split_global_pools,
        expand_broadcasts,
        partial(split_grouped_convs, lanes=lanes),
        sink_concats,
        partial(pad_channels, lanes=lanes),
    ):
        graph = run(graph)
    return graph
