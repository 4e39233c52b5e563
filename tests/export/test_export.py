from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from pidnet_deploy import CheckError, PidnetError, export_onnx, load_model, save_model
from pidnet_deploy.artifacts.onnx_file import parse_model
from pidnet_deploy.conversion import convert
from pidnet_deploy.imaging.scene import street_scene
from pidnet_deploy.models.named import find_original
from tests.support import command, python, refused, torch_logits, torch_mask


def bare(path, images):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"image": np.asarray(images)}), strict=True))


def test_the_default_file_needs_no_code_of_ours(trained, shared, capsys):
    assert command("export", "--variant", "s", "--onnx", "--weights", trained) == 0
    assert "Next: pidnet-build-engine pidnet_s.onnx" in capsys.readouterr().out
    assert [path.name for path in Path().iterdir()] == ["pidnet_s.onnx"]
    model = onnx.load("pidnet_s.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, model.opset_import[0].version) == (10, 18)
    assert not {"BatchNormalization", "Shape"} & {node.op_type for node in model.graph.node}

    image = street_scene((1024, 2048))
    outputs = bare("pidnet_s.onnx", [image])
    expected = torch_logits(load_model(trained), [image])
    assert [*outputs] == ["mask", "logits"]
    assert (outputs["mask"].dtype, outputs["mask"].shape) == (np.uint8, (1, 1024, 2048))
    np.testing.assert_allclose(outputs["logits"], expected, atol=1e-3)
    assert (outputs["mask"][0] == torch_mask(expected[0], (1024, 2048))).mean() > 0.9999


@pytest.mark.parametrize("size", [(1, 1), (129, 256), (70, 33)])
def test_a_dynamic_file_takes_any_size_and_batch(dynamic_onnx, size):
    images = [street_scene(size, seed) for seed in range(3)]
    outputs = bare(dynamic_onnx, images)
    expected = torch_logits(load_model("random"), images)
    np.testing.assert_allclose(outputs["logits"], expected, atol=2e-3)
    assert (outputs["mask"][2] == torch_mask(outputs["logits"][2], size)).mean() > 0.999


@pytest.mark.parametrize(
    ("size", "batch", "precision", "output"),
    [
        ((129, 70), "dynamic", "fp32", "mask"),
        ((1, 1), 3, "fp32", "mask"),
        ("dynamic", 3, "fp16", "mask"),
        ((40, 50), 3, "fp16", "probabilities"),
        ("dynamic", "dynamic", "fp32", "probabilities"),
        ((40, 50), 3, "fp32", "logits"),
    ],
)
def test_each_form(size, batch, precision, output):
    done = export_onnx("random", size=size, batch_size=batch, precision=precision, output=output)
    model, card = parse_model(done.path.read_bytes(), done.path)
    onnx.checker.check_model(model, full_check=True)
    assert card == done.card
    assert "RANDOM" in card.describe()
    weights = {tensor.data_type for tensor in model.graph.initializer if "conv" in tensor.name}
    assert weights == {onnx.TensorProto.FLOAT16 if precision == "fp16" else onnx.TensorProto.FLOAT}
    size = card.size or (40, 50)
    outputs = bare(done.path, [street_scene(size)] * 3)
    assert {*outputs} == {output, "logits"}
    if output == "probabilities":
        assert outputs[output].shape == (3, 19, *size)
        np.testing.assert_allclose(outputs[output].sum(1), 1, atol=1e-5)


def test_a_wrong_graph_is_not_written(monkeypatch):
    monkeypatch.setattr(convert, "fold_input_scale", lambda *_: None)
    with pytest.raises(CheckError, match="does not match PyTorch: the logits"):
        export_onnx("random", size=(64, 64))
    assert not [*Path().iterdir()]


def test_export_checks_with_openvino_where_onnx_runtime_is_missing():
    code = "import pidnet_deploy as p; print(p.export_onnx('random', size=(64, 64)).error < 1e-4)"
    done = python(code, without=["onnxruntime"])
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_model_in_memory_is_exported_and_left_as_it_was():
    model = load_model("random").train()
    assert export_onnx(model, size=(64, 64)).error < 1e-4
    assert model.training


def test_weights_too_large_for_fp16_are_refused():
    model = load_model("random")
    model.head.scores.conv.weight.data *= 1e6
    with pytest.raises(PidnetError, match="too large for FP16"):
        export_onnx(model, size=(64, 64), precision="fp16")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--size", "360"], "HEIGHTxWIDTH"),
        (["--size", "0x8"], "no pixels"),
        (["--size", "20000x8"], "limit"),
        (["--batch-size", "0"], "batch size"),
        (["--batch-size", "200"], "limit"),
        (["--variant", "xl"], "unknown variant"),
        (["--weights", "nothing.pt"], "cannot read nothing.pt"),
        (["--weights", "citiscapes"], "cityscapes"),
        (["--classes", "camvid"], "11 classes"),
        (["-o", "."], "folder"),
        (["-o", "new/"], "folder"),
        (["--size", "8x8", "-o", "pidnet_s.onnx/inside.onnx"], "cannot write"),
    ],
)
def test_bad_arguments(capsys, arguments, cause):
    Path("pidnet_s.onnx").write_text("an earlier export")
    assert cause in refused(capsys, "export", "--weights", "random", *arguments)


def test_the_weights_are_never_overwritten(trained, capsys):
    Path("w.pt").write_bytes(trained.read_bytes())
    assert "overwrite" in refused(capsys, "export", "--weights", "w.pt", "-o", "./w.pt")
    assert "the checkpoint w.pt" in refused(capsys, "export", "--weights", "random", "-o", "w.pt")


def test_a_changed_model_is_not_passed_off_as_its_checkpoint():
    model = load_model("random")
    assert export_onnx(model, size=(32, 32)).card.weights == model.card.weights
    model.head.scores.conv.bias.data += 1
    done = export_onnx(model, size=(32, 32))
    with pytest.raises(PidnetError, match="save_model"):
        find_original(done.card, done.path, None, False)
    save_model(model, "tuned.safetensors")
    assert find_original(done.card, done.path, "tuned.safetensors", False).file


@pytest.mark.parametrize(
    "call",
    [
        lambda: load_model(None),
        lambda: load_model("random", classes=5),
        lambda: load_model("random", classes=["too", "few"]),
        lambda: save_model("w.safetensors", load_model("random")),
        lambda: export_onnx({}),
        lambda: export_onnx("random", size=360),
    ],
)
def test_arguments_of_the_wrong_type_get_our_error(call):
    with pytest.raises(PidnetError):
        call()
