"""PIDNets of seeded random widths, depths, shortcuts and ablations, as pruning would leave them."""

import random
from unittest import mock

import torch
from torch import nn

from pidnet_deploy import export_onnx
from pidnet_deploy.artifacts.card import Weights
from pidnet_deploy.artifacts.classes import numbered
from pidnet_deploy.compression import pruning
from pidnet_deploy.compression.channels import trace_channels
from pidnet_deploy.export import int8
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.checkpoints import estimate_bn_statistics
from pidnet_deploy.models.config import Block, width_after
from pidnet_deploy.models.pidnet import PIDNetArchitecture
from pidnet_deploy.models.pidnet.config import PIDNetConfig
from pidnet_deploy.models.registry import find_variant
from tests.support import save

WIDTHS = (3, 5, 8, 12, 16, 20, 24, 37)


def random_config(seed):
    """Any six seeds in a row cover every lateral, fusion and pyramid."""
    rng = random.Random(seed)

    def width():
        return rng.choice(WIDTHS)

    def block(inputs, convs, outputs=None):
        """`inputs` is None for a block with a stride."""
        outputs = outputs or (inputs if inputs and rng.random() < 0.6 else width())
        identity = outputs == inputs and rng.random() < 0.75
        inner = tuple(width() for _ in range(convs - 1))
        return Block(inner, outputs, "identity" if identity else "conv")

    def stage(inputs, convs=2):
        blocks = []
        for _ in range(rng.randint(0 if inputs else 1, 2)):
            blocks.append(block(width_after(blocks, inputs), convs))
        return tuple(blocks)

    stem, stage2 = (width(), width()), stage(None)
    detail3 = stage(stage2[-1].width)
    at3 = width_after(detail3, stage2[-1].width)
    detail4 = stage(at3)
    detail5 = block(width_after(detail4, at3), 3)
    boundary3 = block(stage2[-1].width, 2)
    boundary4 = block(boundary3.width, rng.choice((2, 3)))
    pyramid = ("pappm", "dappm")[seed % 2]
    return PIDNetConfig(
        stem=stem,
        stage1=stage(stem[1]),
        stage2=stage2,
        context3=stage(None),
        context4=stage(None),
        context5=stage(None, 3),
        detail3=detail3,
        detail4=detail4,
        detail5=detail5,
        boundary3=boundary3,
        boundary4=boundary4,
        boundary5=block(boundary4.width, 3, detail5.width),
        lateral=("pag", "pag", "add", "pag", "none", "pag")[seed % 6],
        pag_widths=(width(), width()),
        pyramid=pyramid,
        pyramid_width=width(),
        pyramid_paths=(width(),) * 4 if pyramid == "pappm" else tuple(width() for _ in range(4)),
        widest_pool=rng.random() < 0.7,
        fusion=("light-bag", "bag", "bag", "add", "light-bag")[seed % 5],
        fusion_width=width(),
        head_width=width(),
        detail_head_width=width(),
        boundary_head_width=width(),
    )


def random_model(seed):
    """Return a model as `load_model` would, ready for `save_model` and `export_onnx`."""
    return untrained(PIDNetArchitecture().identify(random_config(seed)), seed)


def untrained(variant, seed, classes=None):
    classes = classes or random.Random(seed).choice((2, 3, 7, 11))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = variant.build(classes)
        for module in model.modules():
            if isinstance(module, nn.Conv2d):  # by fan in, which suits any pair of widths
                nn.init.kaiming_normal_(module.weight)
            elif isinstance(module, nn.BatchNorm2d):  # with some negative scales
                signs = torch.where(torch.rand_like(module.weight) < 0.2, -1, 1)
                module.weight.uniform_(0.7, 1.4).mul_(signs)
                module.bias.normal_(0.7, 0.3)  # mostly active, so that rounding errors stay small
        model.card = variant.card(numbered(classes), Weights(f"untrained {seed}", "0" * 64))
        estimate_bn_statistics(model)
    return model.eval()


def export_int8(model, path=None, *, size, **options):
    """Quantise every conv. Untrained weights miss the gate, which would keep most in FP32."""
    for seed in range(3):
        save(street_scene((75, 130) if size == "dynamic" else size, seed), f"calib/{seed}.png")
    with mock.patch.object(int8, "_TARGET", mock.Mock(failures=lambda _: [])):
        return export_onnx(model, path, size=size, precision="int8", calib="calib", **options)


def pruned(name, size=(70, 101)):
    """Return the network at a fifth of its cost, which also makes the tests quick."""
    model = untrained(find_variant(name), 0, 5)
    model = pruning.rebuild(model.card, model.state_dict())
    assert model.card.variant == name
    graph = trace_channels(model, size)
    scores = {g: torch.arange(1.0, n + 1) for g, n in graph.widths.items() if g not in graph.fixed}
    target = pruning.cost(graph) / 5
    plan = pruning.plan_pruning(model, graph, scores, target, target)
    smaller = pruning.prune(model, graph, scores, plan)[0]
    assert pruning.cost(trace_channels(smaller, size)) <= target
    return smaller
