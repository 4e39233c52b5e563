"""ONNX files from other tools, against the PyTorch networks that they were exported from."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks import foreign_networks as foreign
from pidnet_deploy import PidnetError, Segmenter, build_engine, export_onnx
from pidnet_deploy.artifacts.card import MEAN, STD
from pidnet_deploy.deployment.info import file_info
from pidnet_deploy.deployment.run import deploy
from pidnet_deploy.evaluation.bench import bench
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.report.deploy import format_deploy
from tests.support import CPU_BACKENDS, command, needs_native, refused, save

SIZE = (64, 96)
IMAGE = street_scene(SIZE, 3)
IMAGENET = {"mean": MEAN, "std": STD}
FLAGS = ["--mean", *MEAN, "--std", *STD]
ANY_SIZE = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}


def run(model, image=IMAGE, mean=MEAN, std=STD, bgr=False):
    x = ((image / 255 - mean) / std)[..., :: -1 if bgr else 1].astype(np.float32)
    with torch.no_grad():
        return model(torch.tensor(x).permute(2, 0, 1)[None])


class Small(nn.Module):
    """Logits at a quarter of the size, between any first and last steps."""

    def __init__(self, last=None, classes=3, first=None, middle=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = first or nn.Identity(), last or (lambda x, _: x)
        self.body = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), middle or nn.Identity()),
            nn.Conv2d(8, classes, 3, 2, 1, bias=False),
        )
        with torch.no_grad():  # so that each class wins somewhere
            self.body[-1].weight -= self.body[-1].weight.mean(0) * (classes > 1)
        self.eval()

    def forward(self, x):
        return self.last(self.body(self.first(x)), x.shape[2:])


def up(x, size, aligned=False):
    return functional.interpolate(x, size, mode="bilinear", align_corners=aligned)


def write(model, name="net.onnx", **options):
    Path(name).parent.mkdir(exist_ok=True)
    return foreign.export(model, name, SIZE, **{"dynamo": False, "opset_version": 17} | options)


def agreement(file, expected, image=IMAGE, **options):
    with Segmenter(file, **options) as segmenter:
        return (segmenter.predict(image).mask == np.asarray(expected)).mean()


@pytest.mark.parametrize(
    ("name", "stride", "options"),
    [
        ("lraspp_mobilenet_v3_large", 8, {"dynamo": True, "opset_version": None}),
        ("deeplabv3_mobilenet_v3_large", 16, {"opset_version": 11, **ANY_SIZE}),
        ("unet", 1, {}),
        ("unet_bilinear", 1, {"opset_version": 13, **ANY_SIZE}),
    ],
)
def test_known_networks_run_on_every_backend(name, stride, options):
    model = foreign.network(name)
    done = export_onnx(write(model, **options), size=SIZE, **IMAGENET)
    assert (done.card.output_stride, done.card.align_corners) == (stride, False)
    assert done.error < 1e-4
    scores = run(model)
    expected = (scores["out"] if isinstance(scores, dict) else scores)[0].argmax(0)
    assert len(expected.unique()) > 1
    for backend in CPU_BACKENDS:
        assert agreement(done.path, expected, backend=backend) > 0.999
    assert build_engine(done.path, precision="fp16").path.stat().st_size > 0


@needs_native
@pytest.mark.parametrize("name", ["lraspp_mobilenet_v3_large", "unet"])
def test_int8_is_the_same_on_native(name, first_int8, monkeypatch):
    monkeypatch.setattr("pidnet_deploy.export.int8.GATES", {})  # which is then never consulted
    for seed in range(2):
        save(street_scene(SIZE, seed), Path(f"images/{seed}.png"))
    file = write(foreign.network(name))
    done = export_onnx(file, precision="int8", calib="images", **IMAGENET)
    assert not done.card.calibration.float_layers
    exact = Segmenter(export_onnx(file, "fp32.onnx", **IMAGENET)).logits(IMAGE)
    ours, theirs = (
        np.abs(Segmenter(done.path, backend=backend).logits(IMAGE) - exact).mean()
        for backend in ("native", "onnxruntime")
    )
    assert 0 < ours < 1.3 * theirs < np.abs(exact).mean()
    form = export_onnx(
        file, "trt.onnx", precision="int8", calib="images", tensorrt=True, **IMAGENET
    )
    onnx.checker.check_model(form.path, full_check=True)


ENDINGS = {  # each with its classes, the stride of its logits, and how to read its output
    "upsampling": (up, 3, 4, "scores"),
    "aligned upsampling": (lambda x, size: up(x, size, True), 3, 4, "scores"),
    "scale factor": (lambda x, _: nn.Upsample(scale_factor=4, mode="bilinear")(x), 3, 4, "scores"),
    "nearest": (lambda x, size: functional.interpolate(x, size), 3, 1, "scores"),
    "softmax": (lambda x, size: up(x, size).softmax(1), 3, 4, "scores"),
    "log-softmax": (lambda x, size: up(x, size).log_softmax(1), 3, 4, "scores"),
    "softmax first": (lambda x, size: up((9 * x).softmax(1), size), 3, 1, "scores"),
    "argmax": (lambda x, size: up(x, size, True).argmax(1), 3, 4, "ids"),
    "bytes": (lambda x, size: up(x, size).softmax(1).argmax(1, True).byte(), 3, 4, "ids"),
    "one logit": (up, 1, 4, 0),
    "one probability": (lambda x, size: up(x, size).sigmoid(), 1, 4, 0.5),
    "cropped": (lambda x, _: up(x, (72, 99)).sigmoid()[..., :64, :96], 1, 1, 0.5),
    "clamped": (lambda x, size: up(x, size).sigmoid().clamp(1e-4, 1 - 1e-4), 1, 1, 0.5),
    "hard sigmoid": (lambda x, size: functional.hardsigmoid(up(x, size)), 1, 1, 0.5),
    "foreground": (lambda x, size: up(x, size).softmax(1)[:, 1:], 2, 1, 0.5),
    "thresholded": (lambda x, size: (up(x, size).sigmoid() > 0.5).float(), 1, 1, 0.5),
    "squeezed": (lambda x, size: up(x, size).sigmoid().squeeze(1), 1, 4, 0.5),
    "first channel": (lambda x, size: up(x, size)[:, 0].sigmoid(), 1, 4, 0.5),
    "two heads": (lambda x, size: up(x, size) / 2 + up(x, size, True), 1, 1, 0),
    "sigmoid first": (lambda x, size: up((9 * x).sigmoid(), size), 1, 1, 0.5),
}


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_ending_moves_into_the_mask_kernel(ending, opset):
    last, classes, stride, meaning = ENDINGS[ending]
    model = Small(last, classes)
    done = export_onnx(write(model, opset_version=opset, **ANY_SIZE), size=SIZE, **IMAGENET)
    output = run(model).squeeze()
    read = {"scores": lambda: output.argmax(0), "ids": lambda: output}
    expected = read.get(meaning, lambda: output > meaning)()
    assert len(expected.unique()) > 1
    assert (done.card.output_stride, len(done.card.classes)) == (stride, max(classes, 2))
    with Segmenter(done.path, backend="onnxruntime") as segmenter:
        result = segmenter.predict(IMAGE)
    assert (result.mask == expected.numpy()).mean() > 0.999
    if "softmax" in ending.split():
        assert np.allclose(result.confidence, output.max(0).values, atol=1e-3)


class Normalise(nn.Module):
    def forward(self, x):
        return (x / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


@pytest.mark.parametrize(
    ("first", "stated"),
    [
        (None, {"mean": (0.1, 0.5, 0.9), "std": (0.2, 0.4, 0.3), "bgr": True}),
        (Normalise(), {"mean": (0, 0, 0), "std": (1 / 255,) * 3, "bgr": True}),
        (nn.AvgPool2d(3, 1, 1), {"mean": (0.1, 0.5, 0.9), "std": (0.2, 0.4, 0.3), "bgr": True}),
    ],
    ids=["conv", "own normalisation", "pool"],
)
def test_the_input_is_what_the_network_expects(first, stated):
    model = Small(up, first=first)
    done = export_onnx(write(model), **stated)
    assert agreement(done.path, run(model, **stated)[0].argmax(0)) > 0.999


@needs_native
@pytest.mark.parametrize(
    "middle",
    [
        nn.ConvTranspose2d(8, 8, 2, 2),
        nn.ConvTranspose2d(8, 8, 4, 2, 1, bias=False),
        nn.ConvTranspose2d(8, 8, 3, 2, 1, 1),
        nn.Sequential(nn.Conv2d(8, 32, 1), nn.PixelShuffle(2), nn.MaxPool2d(2, ceil_mode=True)),
        nn.Sequential(nn.BatchNorm2d(8), nn.SiLU(), nn.ReLU6(), nn.LeakyReLU(), nn.AvgPool2d(2)),
    ],
    ids=["2x2", "4x4", "3x3", "shuffle", "activations"],
)
def test_operators_that_native_takes_once_rewritten(middle):
    model = Small(up, middle=middle)
    done = export_onnx(write(model), **IMAGENET)
    assert agreement(done.path, run(model)[0].argmax(0), backend="native") > 0.999


@needs_native
def test_the_next_backend_runs_what_native_cannot(capsys, caplog):
    model = Small(up, middle=nn.Tanh())
    assert command("export", "--weights", write(model), *FLAGS) == 0
    assert "pidnet-bench --engine net_imported.onnx" in capsys.readouterr().out
    assert command("predict", "--engine", "net_imported.onnx", save(IMAGE, Path("a.png"))) == 0
    assert "the operator Tanh" in caplog.text
    assert "openvino on cpu" in capsys.readouterr().out


def test_no_backend_is_used_that_gives_other_logits():
    model = Small(up, middle=nn.AvgPool2d(3, 2, 1, ceil_mode=True))  # OpenVINO divides otherwise
    done = export_onnx(write(model), **IMAGENET)
    assert agreement(done.path, run(model)[0].argmax(0)) > 0.999


def test_a_network_that_keeps_to_its_batch():
    model = Small(lambda x, size: up(x.flatten(2).flip(2).reshape(2, 3, 16, 24), size))
    torch.onnx.export(model, (torch.zeros(2, 3, *SIZE),), "two é.onnx", dynamo=False)
    with pytest.raises(PidnetError, match="pass --batch-size 2"):
        export_onnx("two é.onnx", **IMAGENET)
    assert export_onnx("two é.onnx", batch_size=2, **IMAGENET).path.name == "two_e_imported.onnx"


@pytest.mark.parametrize(("batch", "precision"), [(3, "fp32"), ("dynamic", "fp16")])
def test_other_batch_sizes_and_fp16(batch, precision):
    model = Small(up, middle=nn.Upsample(scale_factor=2, mode="bilinear"))
    done = export_onnx(write(model), batch_size=batch, precision=precision, **IMAGENET)
    assert agreement(done.path, run(model)[0].argmax(0)) > 0.99


@pytest.mark.parametrize("server", ["--triton", "--deepstream"])
def test_serving_folders(server):
    assert command("export", "--weights", write(Small(up)), *FLAGS, server, "served") == 0
    assert len([*Path("served").rglob("*.onnx")]) == 1


def test_weights_beside_the_file_count_towards_its_hash():
    cards = []
    for seed in range(2):
        file = write(Small(up, seed=seed), f"{seed}/net.onnx")
        beside = {"location": "net.data", "size_threshold": 0}
        onnx.save(onnx.load(file), file, save_as_external_data=True, **beside)
        cards.append(export_onnx(file, **IMAGENET).card)
    assert Path("0/net.onnx").read_bytes() == Path("1/net.onnx").read_bytes()
    assert cards[0].weights.sha256 != cards[1].weights.sha256
    shutil.copy("0/net.onnx", "alone.onnx")
    with pytest.raises(PidnetError, match=r"weights in a file beside it.*net\.data"):
        export_onnx("alone.onnx", **IMAGENET)


def test_one_of_several_outputs():
    model = Small(lambda x, size: (-up(x, size), up(x, size)))
    file = write(model, output_names=["side", "main"])
    with pytest.raises(PidnetError, match=r"outputs side, main; .* 'net\.onnx#side'"):
        export_onnx(file, **IMAGENET)
    assert agreement(export_onnx(f"{file}#main", **IMAGENET), run(model)[1][0].argmax(0)) > 0.999


def test_our_own_plain_onnx_keeps_its_classes_and_its_upsampling():
    plain = export_onnx("camvid-fast", size=SIZE, format="plain-onnx")
    done = export_onnx(plain.path, **IMAGENET)
    assert done.card.classes == plain.card.classes
    assert agreement(done.path, Segmenter("camvid-fast", size=SIZE).predict(IMAGE).mask) > 0.999


def test_info_counts_the_network():
    info = file_info(export_onnx(write(Small(up)), **IMAGENET))
    assert info.parameters == 8 * 27 + 8 + 3 * 72
    assert info.multiply_adds == 32 * 48 * 8 * 27 + 16 * 24 * 3 * 72


def test_the_bench_needs_no_torch_and_finds_a_changed_weight(untimed):
    done = export_onnx(write(Small(up)), **IMAGENET)
    report = bench(done.path)
    assert (report.passed, report.baseline.backend) == (True, "onnxruntime")
    assert report.comparison.logit_error < 1e-4
    model = onnx.load(done.path)
    weights = next(tensor for tensor in model.graph.initializer if tensor.dims == [3, 8, 3, 3])
    weights.CopyFrom(
        onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weights), weights.name)
    )
    onnx.save(model, done.path)
    assert not bench(done.path).passed


def test_deploy_proves_int8_against_the_original(capsys):
    for seed in range(4):
        save(street_scene(SIZE, seed), Path(f"images/{seed}.png"))
    file = write(Small(lambda x, size: up(x, size).argmax(1)), **ANY_SIZE)
    options = "--data", "images", "--device", "cpu", "--seconds", 0.05
    assert command("deploy", "--weights", file, *FLAGS, *options) == 0
    assert "PyTorch" not in capsys.readouterr().out + Path("deploy/report.html").read_text()
    result = json.loads(Path("deploy/results.json").read_text())
    assert result["baseline"]["backend"] == result["final"]["baseline"]["backend"] == "onnxruntime"
    assert result["final"]["baseline"]["memory"]["failure"] is None
    assert {c["precision"] for c in result["candidates"] if c["figures"]} >= {"fp32", "int8"}


def test_deploy_keeps_to_sizes_that_the_network_takes(untimed):
    save(street_scene((70, 100), 0), Path("images/a.png"))
    file = write(foreign.network("unet"), **ANY_SIZE)
    result = deploy(file, "images", max_latency=1e-3, device="cpu", seconds=0.01, **IMAGENET)
    assert not result.passed
    assert result.compress is None
    assert "limits on accuracy" not in format_deploy(result, "")
    assert all(side % 8 == 0 for c in result.candidates for side in c.size)


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (Small(up), [], "does not say how its input is normalised"),
        (Small(up), ["--mean", 124, 116, 104, "--std", *STD], "divide figures"),
        (Small(up), ["--mean", *MEAN, "--std", 1, 0, 1], "must be above 0"),
        (Small(up), [*FLAGS, "--size", "32x32"], "is fixed at 64x96"),
        (Small(up), [*FLAGS, "--size", "dynamic"], "imported at one size"),
        (Small(up), [*FLAGS, "--format", "ncnn"], "made from a checkpoint"),
        (Small(up), [*FLAGS, "--classes", "camvid"], "lists 11 classes"),
        (Small(up), [*FLAGS, "-o", "net.onnx"], "would overwrite an input"),
        (Small(lambda x, _: x.mean((2, 3))), FLAGS, "gives float32 of the shape 1x3"),
        (Small(lambda x, size: up(x, size).permute(0, 2, 3, 1)), FLAGS, "scores as NCHW"),
        (Small(lambda x, size: up(x, size) > 0, 1), FLAGS, "gives bool"),
        (Small(lambda x, size: up(x, size).sigmoid() * 255, 1), FLAGS, "not plainly logits"),
        (Small(lambda x, size: up(x, size).relu(), 1), FLAGS, "not plainly logits"),
        (Small(lambda x, _: x.argmax(1, True).float() + 1), FLAGS, "not plainly logits"),
        (Small(lambda x, size: up(x.argmax(1, True).float(), size)), FLAGS, "not plainly logits"),
        (Small(lambda x, _: torch.eye(3)[x.argmax(1)].permute(0, 3, 1, 2)), FLAGS, "not plainly"),
        (Small(lambda x, size: up(x, size).softmax(1)[:, 1]), FLAGS, "shape 1x64x96"),
        (Small(lambda x, _: x[..., 2:-2]), FLAGS, "a whole fraction"),
    ],
)
def test_refusals(model, flags, message, capsys):
    assert message in refused(capsys, "export", "--weights", write(model), *flags)
    assert [*Path().iterdir()] == [Path("net.onnx")]


def test_the_options_and_the_file_must_belong_together(small_onnx, capsys):
    assert "leave them out" in refused(capsys, "export", "--weights", "random", *FLAGS)
    assert "exported already" in refused(capsys, "export", "--weights", small_onnx)
    Path("cut.onnx").write_bytes(Path(write(Small(up))).read_bytes()[:300])
    assert "cut off or damaged" in refused(capsys, "export", "--weights", "cut.onnx", *FLAGS)
    with pytest.raises(PidnetError, match=r"pidnet-export --weights net\.onnx --mean"):
        Segmenter("net.onnx")
