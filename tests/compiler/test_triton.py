"""The `cuda` backend's kernels against plain torch: on a GPU, or else in Triton's interpreter."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from pidnet_deploy import export_onnx, load_model
from pidnet_deploy.artifacts.onnx_file import cut_at_logits, parse_model
from pidnet_deploy.compiler.program import Program
from pidnet_deploy.compiler.values import (
    WHOLE_IMAGE,
    Constant,
    Conv,
    Expression,
    Tensor,
    View,
    load,
)
from pidnet_deploy.imaging.scene import street_scene
from tests.support import damage, torch_logits

pytest.importorskip("triton")
from pidnet_deploy.compiler.cuda.network import Network
from pidnet_deploy.compiler.cuda.steps import LANES, GpuAssembly
from pidnet_deploy.runtime.gpu.tuning import Tuner
from pidnet_deploy.runtime.torch_settings import plain_torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE == "cuda")
IMAGES = (2, 37, 53)  # the maps are this, halved a few times


@pytest.fixture(autouse=True)
def _cudnn():
    """Give cuDNN's two operators a CPU form, so that our calls meet their real schemas."""

    def fused(x, weight, skip, alpha, bias, *geometry):
        assert x.is_contiguous(memory_format=torch.channels_last)
        assert weight.is_contiguous(memory_format=torch.channels_last)
        sums = functional.conv2d(x, weight, bias, *geometry) + alpha * skip
        return torch.where(sums > 0, sums, 0)  # which drops NaN, as cuDNN does

    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_convolution_add_relu", fused, "CPU")
    library.impl("cudnn_convolution_relu", lambda x, w, *rest: fused(x, w, 0, 0, *rest), "CPU")
    with plain_torch(0 if DEVICE == "cuda" else None):
        yield
    library._destroy()


class Case:
    """Builds one step from random maps, and runs each of its options."""

    def __init__(self, dtype):
        self.dtype, self.maps, self.rng = dtype, {}, np.random.default_rng(0)
        self.program = Program(LANES, partial(GpuAssembly, device=DEVICE, dtype=dtype))

    def random(self, *shape, scale=1.0):
        return torch.tensor(self.rng.normal(0, scale, shape)).to(self.dtype).double()

    def map(self, channels, stride, start=0):
        tensor = Tensor(start + channels, stride)
        values = self.random(*tensor.shape(IMAGES))
        self.maps[tensor] = values.to(DEVICE, self.dtype)
        return View(tensor, start, channels), values[..., start:].permute(0, 3, 1, 2)

    def conv(self, source, inputs, outputs, size, stride):
        weight = self.random(outputs, inputs, size, size, scale=1 / (size * inputs**0.5))
        bias = self.random(outputs)
        conv = Conv(source, Constant(weight.float().numpy()), bias.float().numpy(), stride)
        plain = partial(functional.conv2d, stride=stride, padding=size // 2)
        expression = Expression("conv", outputs, source.stride * stride, conv=conv)
        return expression, lambda x: plain(x, weight.to(x), bias.to(x))

    def check(self, parts, plain, *inputs):
        """The tolerance is twice torch's own error at this precision, or one rounding."""
        exact = plain(*inputs)
        own = (plain(*(x.to(DEVICE, self.dtype) for x in inputs)).cpu() - exact).abs().max()
        tolerance = max(2 * own, max(torch.finfo(self.dtype).eps, 1e-6) * exact.abs().max())
        view = self.program.store(parts)
        [step] = self.program.steps
        for option in step.options(IMAGES, self.dtype):
            shape = view.tensor.shape(IMAGES)
            out = self.maps[view.tensor] = torch.full(
                shape, torch.nan, dtype=self.dtype, device=DEVICE
            )
            if option:
                step.run(option, self.maps, IMAGES)
            else:
                out = step.run_cudnn(self.maps)
            found = out[..., : view.width].permute(0, 3, 1, 2).cpu()
            assert (found - exact).abs().max() <= tolerance, option
        return step


@pytest.fixture(params=DTYPES, ids=str)
def case(request):
    return Case(request.param)


def op(name, *args):
    stride = next((argument.stride for argument in args if argument.stride), None)
    return Expression(name, max(argument.width for argument in args), stride, args)


def up(view):
    return Expression("up", view.width, None, view=view)


def plain_up(x, like):
    return functional.interpolate(x, like.shape[2:], mode="bilinear")


def test_the_stem_reads_bytes(case):
    pixels = torch.tensor(case.rng.integers(0, 256, (*IMAGES, 3), np.uint8))
    case.maps[case.program.image] = pixels.to(DEVICE)
    means = torch.tensor([123.5, 116.0, 104.0])
    sums, conv = case.conv(Expression("image", 3, 1, values=means.numpy()), 3, 32, 3, 2)
    centred = (pixels - means).permute(0, 3, 1, 2).double()
    case.check([op("relu", sums)], lambda x: conv(x).relu(), centred)


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "stride", "start"),
    [
        (32, 64, 3, 1, 0),
        (64, 96, 3, 2, 0),
        (112, 19, 1, 1, 0),
        (32, 32, 3, 1, 64),
        (128, 32, 1, 2, 0),
    ],
)
def test_a_conv_with_its_bias_and_relu(case, inputs, outputs, size, stride, start):
    view, x = case.map(inputs, 8, start)
    sums, conv = case.conv(load(view), inputs, outputs, size, stride)
    step = case.check([op("relu", sums)], lambda x: conv(x).relu(), x)
    assert bool(step.cudnn) == (not start and outputs != 19)


def test_a_conv_with_a_residual(case):
    (view, x), (skip_view, skip) = case.map(32, 8), case.map(32, 8)
    sums, conv = case.conv(load(view), 32, 32, 3, 1)
    result = op("relu", op("add", sums, load(skip_view)))
    assert case.check([result], lambda x, skip: (conv(x) + skip).relu(), x, skip).cudnn.residual


def test_the_boundary_addition_is_inside_a_conv(case):
    (view, x), (small_view, small) = case.map(32, 8), case.map(32, 32)
    sums, conv = case.conv(load(view), 32, 32, 1, 1)
    result = op("relu", op("add", up(small_view), sums))
    case.check([result], lambda x, small: (conv(x) + plain_up(small, x)).relu(), x, small)


def test_pag(case):
    views, values = zip(case.map(48, 4), case.map(64, 4), case.map(64, 16, 32), strict=True)
    share = op("sigmoid", Expression("sum", 1, 4, (load(views[0]),), span=48))
    detail = load(views[1])
    result = op("relu", op("add", detail, op("mul", share, op("sub", up(views[2]), detail))))

    def plain(products, detail, context):
        return detail.lerp(plain_up(context, detail), products.sum(1, True).sigmoid()).relu()

    case.check([result], plain, *values)


def test_light_bag_fills_both_halves_at_once(case):
    views, values = zip(case.map(128, 8), case.map(128, 64), case.map(128, 8), strict=True)
    detail, context, edge = load(views[0]), up(views[1]), op("sigmoid", load(views[2]))
    one = Expression("scalar", 1, None, values=np.ones(1, np.float32))
    first = op("add", op("mul", op("sub", one, edge), context), detail)

    def plain(detail, context, boundary):
        context, edge = plain_up(context, detail), boundary.sigmoid()
        return torch.cat([(1 - edge) * context + detail, edge * detail + context], 1)

    case.check([first, op("add", op("mul", edge, detail), context)], plain, *values)


@pytest.mark.parametrize("span", [5, 9, 17, 0])
def test_pooling_counts_its_padding(case, span):
    view, x = case.map(80, 4 if span == 5 else 2)
    stride = view.tensor.stride * (span // 2) or WHOLE_IMAGE
    scale = case.random(80)
    pooled = Expression("pool", 80, stride, view=view, span=span)
    result = op("mul", pooled, Expression("channels", 80, None, values=scale.float().numpy()))

    def plain(x):
        means = (
            functional.avg_pool2d(x, span, span // 2, span // 2) if span else x.mean((2, 3), True)
        )
        return means * scale.to(x)[:, None, None]

    case.check([result], plain, x)


def network(file, dtype):
    model, card = parse_model(Path(file).read_bytes(), file)
    cut_at_logits(model)
    return Network(model.graph, card, DEVICE, dtype)


def chooser(images, dtype, cudnn):
    def choose(step, launch):
        if cudnn and step.cudnn:
            return None
        tile = step.options(images.shape[:3], dtype)[-1]  # widened, as the interpreter is slow
        return tile._replace(channels=128) if DEVICE == "cpu" else tile

    return choose


@pytest.mark.parametrize(
    ("variant", "dtype", "cudnn"),
    [("s", torch.float16, False), ("s", torch.float32, True), ("l", torch.float16, True)],
)
def test_the_whole_network(variant, dtype, cudnn):
    images = np.stack([street_scene((35, 70), seed) for seed in range(2 if variant == "s" else 1)])
    whole = network(export_onnx("random", variant=variant, size="dynamic"), dtype)
    choose = chooser(images, dtype, cudnn)
    found = whole.run(torch.tensor(images, device=DEVICE), choose).cpu().numpy()
    expected = torch_logits(load_model("random", variant), images)
    assert (found.shape, found.dtype) == (expected.shape, np.float32)
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert error < (1e-4 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(
    "change", [lambda w: w * (6e4 / np.abs(w).max()), lambda w: w * np.nan], ids=["overflow", "nan"]
)
def test_cudnn_does_not_hide_an_early_overflow(small_onnx, change):
    whole = network(damage(small_onnx, "bad.onnx", change, "stem.1.conv.weight"), torch.float16)
    images = street_scene((24, 24))[None]
    choose = chooser(images, torch.float16, cudnn=True)
    with np.errstate(all="ignore"):  # the interpreter computes with NumPy
        assert not whole.run(torch.tensor(images, device=DEVICE), choose).isfinite().all()


def test_the_branches_run_side_by_side_and_free_nothing_in_use(small_onnx):
    whole = network(small_onnx, torch.float16)
    assert len(whole.steps) < 90
    depth = []
    for index, needs in enumerate(whole.needs):
        same_stream = [n for n in range(index) if whole.streams[n] == whole.streams[index]]
        depth.append(1 + max((depth[n] for n in needs + same_stream), default=0))
    assert max(depth) <= 42  # the context branch, with the stem and the head
    for index, freed in whole._ends.items():
        for later, step in enumerate(whole.steps):
            if any(tensor in freed for tensor in (step.output, *step.inputs)):
                assert later <= index
                assert whole.streams[later] == whole.streams[index]


def test_the_fastest_option_that_runs_is_chosen_and_remembered(small_onnx):
    whole, shape = network(small_onnx, torch.float16), (1, 1024, 2048)
    step = next(step for step in whole.steps if step.cudnn)
    cudnn, broken, quick, slow = step.options(shape, torch.float16)
    tried = []

    def launch(option):
        tried.append(option)
        if option == broken:
            raise RuntimeError("out of shared memory")

    def time(run):
        run()
        return {cudnn: 2, quick: 1, slow: 3}[tried[-1]]

    assert Tuner(whole, "a GPU", time).choose(shape, step, launch) == quick
    tried.clear()
    assert Tuner(whole, "a GPU", time).choose((1, 1080, 2048), step, launch) == quick
    assert not tried
    assert Tuner(whole, "another", lambda run: 1).choose(shape, step, launch) is None
    assert Tuner(whole, "another", time).choose(shape, step, None) is None
