"""Channel groups, importance and surgery, on PIDNets of every form and on small odd graphs."""

import pytest
import torch
from torch import nn

from pidnet_deploy import load_model, save_model
from pidnet_deploy.compression import pruning
from pidnet_deploy.compression.channels import trace_channels
from pidnet_deploy.compression.importance import _GatedNetwork, channel_importance
from pidnet_deploy.compression.pruning import Plan
from pidnet_deploy.models.registry import find_variant
from tests.networks import random_model, untrained

SIZE = 64, 96


def images(seed=0):
    return torch.randn(2, 3, *SIZE, generator=torch.Generator().manual_seed(seed))


def random_scores(graph, seed):
    random = torch.Generator().manual_seed(seed)
    free = [group for group in graph.widths if group not in graph.fixed]
    return {group: torch.rand(graph.widths[group], generator=random) for group in free}


def group_of(graph, conv):
    return graph.axes[f"{conv}.conv.weight"][0][0]


@pytest.fixture(scope="module")
def packaged():
    model = load_model("camvid")
    return pruning.rebuild(model.card, model.state_dict())


@pytest.mark.parametrize("seed", range(10))
def test_removing_channels_is_the_same_as_not_reading_them(seed):
    model = random_model(seed)
    graph = trace_channels(model, SIZE)
    scores = random_scores(graph, seed)
    widths = graph.widths | {group: (graph.widths[group] + 1) // 2 for group in scores}
    smaller, _ = pruning.prune(model, graph, scores, Plan(widths))

    gates = {group: torch.ones(2, width, 1, 1) for group, width in graph.widths.items()}
    for group, score in scores.items():
        gates[group][:, score.argsort(descending=True)[widths[group] :]] = 0
    with torch.no_grad():
        expected = _GatedNetwork(graph, gates).run(images())
        torch.testing.assert_close(smaller(images()), expected, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(model(images()), expected, atol=1e-2)
    save_model(smaller, "w.safetensors")
    torch.testing.assert_close(load_model("w.safetensors").state_dict(), smaller.state_dict())


def test_pidnets_groups(packaged):
    graph = trace_channels(packaged, SIZE)
    stream = ["stem.3.0.conv2", "stem.3.0.shortcut", "detail4.1.conv2", "pag3.lateral"]
    assert len({group_of(graph, conv) for conv in stream}) == 1
    # Pag multiplies its embeddings and sums them, so they are tied only to each other.
    assert group_of(graph, "pag3.query") == group_of(graph, "pag3.key")
    assert group_of(graph, "pag3.query") != group_of(graph, "pag3.lateral")
    assert group_of(graph, "detail5.conv3") == group_of(graph, "pyramid.compress")
    assert sorted(graph.widths[group] for group in graph.fixed) == [1, 1, 3, 11]
    assert pruning.footprint(packaged, (256, 512)).multiply_adds * 16 == pytest.approx(47.2e9, 0.02)


def test_channels_that_an_unknown_operation_touches_are_kept():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 6, 1), nn.Conv2d(6, 4, 1)
            self.depthwise, self.grouped = (
                nn.Conv2d(6, 6, 1, groups=6),
                nn.Conv2d(4, 4, 1, groups=2),
            )
            self.out = nn.Conv2d(4, 2, 1)

        def forward(self, x):
            return self.out(self.grouped(self.c(self.depthwise(self.b(self.a(x).flip(1))))))

    graph = trace_channels(Odd().eval(), (4, 4))
    assert [width for group, width in graph.widths.items() if group not in graph.fixed] == [6]
    assert graph.axes["depthwise.weight"][0] == graph.axes["b.weight"][0]


@pytest.mark.parametrize("blocks", [["stem.2.0"], ["fork.detail"], ["context3.1", "stem.2.1"]])
def test_a_block_that_adds_nothing_can_go(packaged, blocks):
    model = pruning.rebuild(packaged.card, packaged.state_dict()).requires_grad_(False)
    for path in blocks:
        for tensor in model.get_submodule(f"{path}.conv2.bn").parameters():
            tensor.zero_()
    graph = trace_channels(model, SIZE)
    plan = Plan(graph.widths, frozenset(blocks))
    smaller, origins = pruning.prune(model, graph, {}, plan)
    assert pruning.cost(trace_channels(smaller, SIZE)) == pruning.cost(graph, plan)
    assert {*origins} == {*pruning.conv_widths(smaller)}
    if blocks == ["fork.detail"]:  # the next block takes its place, and with it a ReLU
        assert origins["fork.detail.conv1.conv"] == "detail3.0.conv1.conv"
    else:
        torch.testing.assert_close(smaller(images()), model(images()))


@pytest.mark.parametrize(("variant", "share"), [("s", 0.3), ("l", 0.6), ("s-simple", 0)])
def test_a_plan_meets_its_target_in_whole_vectors(variant, share):
    model = untrained(find_variant(variant), 0)
    graph = trace_channels(model, SIZE)
    scores, target = random_scores(graph, 0), share * pruning.cost(graph)
    plan = pruning.plan_pruning(model, graph, scores, target, target)
    smaller, _ = pruning.prune(model, graph, scores, plan)
    *hidden, classes = pruning.conv_widths(smaller).values()
    assert ({width % 16 for width in hidden}, classes) == ({0}, len(model.card.classes))
    assert smaller(images()).shape == model(images()).shape
    if share:
        assert 0.97 * target < pruning.cost(trace_channels(smaller, SIZE)) <= target
    else:  # every block that can go has gone
        assert max(hidden) == 4 * 16  # the four paths of PAPPM
        assert (smaller.card.config["detail3"], len(smaller.card.config["context4"])) == ([], 1)


def test_channels_that_nothing_reads_are_the_least_important(packaged):
    model = pruning.rebuild(packaged.card, packaged.state_dict()).requires_grad_(False)
    model.get_parameter("context3.1.conv2.conv.weight")[:, 5:21] = 0
    graph = trace_channels(model, SIZE)
    scores = channel_importance(graph, [images()], seed=0)
    inner = group_of(graph, "context3.1.conv1")
    assert (scores[inner] == 0).nonzero().ravel().tolist() == [*range(5, 21)]
    plan = pruning.plan_pruning(model, graph, scores, pruning.cost(graph) - 1, 0)
    assert plan == Plan(graph.widths | {inner: 112})
