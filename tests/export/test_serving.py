"""The servers' folders, checked against their specifications. No server runs here."""

import configparser
import csv
import json
import runpy
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from PIL import Image
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc

from pidnet_deploy import Segmenter
from pidnet_deploy.imaging.scene import street_scene
from tests.support import ROOT, command, refused, save

NAMES = ['a "b" \\ } c', "é;x", *(f"c{n}" for n in range(9))]
SCENES = np.stack([street_scene((120, 160), seed) for seed in range(3)])


def export(*arguments):
    with open("classes.txt", "w", encoding="utf-8", newline="") as file:
        file.write("name,r,g,b\n")
        csv.writer(file).writerows([name, n, 0, 0] for n, name in enumerate(NAMES))
    assert command("export", "--size", "120x160", "--classes", "classes.txt", *arguments) == 0


def expected_masks():
    with Segmenter("camvid", size="original") as segmenter:
        return np.stack([result.mask for result in segmenter.predict_batch(SCENES)])


class Server(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Speaks Triton's protocol, to try our client's logic."""

    def __init__(self, config, session):
        self.config, self.session = config, session

    def ModelConfig(self, request, context):
        assert request.name == self.config.name
        return service_pb2.ModelConfigResponse(config=self.config)

    def ModelInfer(self, request, context):
        [given], [wanted] = request.inputs, request.outputs
        image = np.frombuffer(request.raw_input_contents[0], np.uint8).reshape(given.shape)
        [mask] = self.session.run([wanted.name], {given.name: image})
        output = {"name": wanted.name, "datatype": "UINT8", "shape": mask.shape}
        return service_pb2.ModelInferResponse(
            outputs=[output], raw_output_contents=[mask.tobytes()]
        )


def test_a_triton_repository_and_its_client(monkeypatch, capsys):
    export("--triton", "models", "--batch-size", "4")
    assert "demonstration weights" in capsys.readouterr().out
    folder = Path("models/pidnet_s")
    session = onnxruntime.InferenceSession(folder / "1" / "model.onnx")
    for file, backend in (("configs/tensorrt.pbtxt", "tensorrt"), ("config.pbtxt", "onnxruntime")):
        config = text_format.Parse(
            (folder / file).read_text("utf-8"), model_config_pb2.ModelConfig()
        )
        assert (config.name, config.backend, config.max_batch_size) == (folder.name, backend, 4)
        assert config.HasField("dynamic_batching")
        kinds = {
            "tensor(uint8)": model_config_pb2.TYPE_UINT8,
            "tensor(float)": model_config_pb2.TYPE_FP32,
        }
        assert [
            (t.name, t.data_type, ["batch", *t.dims]) for t in (*config.input, *config.output)
        ] == [
            (t.name, kinds[t.type], t.shape)
            for t in (*session.get_inputs(), *session.get_outputs())
        ]
    assert json.loads(config.parameters["classes"].string_value) == NAMES
    assert (folder / config.output[0].label_filename).read_text("utf-8").splitlines() == NAMES
    masks = expected_masks()
    assert (session.run(["mask"], {"image": SCENES})[0] == masks).mean() > 0.9995

    server = grpc.server(ThreadPoolExecutor(1))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Server(config, session), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    monkeypatch.setattr(sys, "argv", ["client", address, str(save(SCENES[0], "in.png")), "out.png"])
    runpy.run_path(ROOT / "export" / "triton_client.py")
    server.stop(0)
    assert (np.asarray(Image.open("out.png")) == masks[0]).mean() > 0.9995

    assert command("build_engine", folder / "1" / "model.onnx", "--max-shape", "4x120x160") == 0
    assert (folder / "1" / "model.plan").exists()
    edited = (folder / "config.pbtxt").read_text() + "instance_group { count: 2 }\n"
    (folder / "config.pbtxt").write_text(edited)
    export("--triton", "models", "--batch-size", "4", "--fp16")
    assert (folder / "config.pbtxt").read_text() == edited
    assert "config.pbtxt" in refused(capsys, "export", "--size", "64x64", "--triton", "models")
    assert [file.name for file in (folder / "1").iterdir()] == ["model.onnx"]


@pytest.mark.no_gpu
@pytest.mark.parametrize("output", ["mask", "probabilities", "logits"])
def test_a_repositorys_plan_has_the_outputs_of_its_config(output, capsys, monkeypatch):
    export("--triton", "models", "--output", output, "--batch-size", "9")
    printed = shlex.split(
        capsys.readouterr().out.partition("pidnet-build-engine")[2].split("\n")[0]
    )
    assert printed[1:] == ["--output", output, "--max-shape", "9x120x160"]
    folder, other = Path("models/pidnet_s").resolve(), "mask" if output == "logits" else "logits"
    config = text_format.Parse(
        (folder / "configs" / "tensorrt.pbtxt").read_text("utf-8"), model_config_pb2.ModelConfig()
    )

    def outputs_of(*arguments, plan=folder / "1" / "model.plan"):
        assert command("build_engine", *arguments) == 0
        return {"logits", json.loads(Path(f"{plan}.json").read_text("utf-8"))["output"]}

    assert outputs_of(*printed) == {tensor.name for tensor in config.output}
    assert outputs_of(printed[0], "-o", "mine.plan", plan="mine.plan") == {"logits"}
    assert f"--output {output}" in refused(capsys, "build_engine", *printed, "--output", other)
    assert "--max-shape 9x120x160" in refused(capsys, "build_engine", printed[0])
    monkeypatch.chdir(folder / "1")
    assert outputs_of("--max-shape", "9x120x160") == {tensor.name for tensor in config.output}


@pytest.mark.parametrize("flags", [[], ["--fp16"]])
def test_deepstreams_form_under_nvinfers_rules(flags, capsys):
    export("--deepstream", "ds", *flags)
    parser = configparser.ConfigParser()
    parser.read("ds/config_infer.txt")
    settings = parser["property"]
    assert (settings["network-type"], settings["network-mode"]) == ("2", "2" if flags else "0")
    labels = Path("ds", settings["labelfile-path"]).read_text("utf-8")
    assert (
        len(labels.replace(";", "\n").splitlines()) == settings.getint("num-detected-classes") == 11
    )

    model = Path("ds", settings["onnx-file"])
    assert "Split" not in {node.op_type for node in onnx.load(model).graph.node}
    session = onnxruntime.InferenceSession(model)
    [planes], [output] = session.get_inputs(), session.get_outputs()
    assert (output.name, output.type) == (settings["output-blob-names"], "tensor(float)")
    assert planes.shape[1:] == [*map(int, settings["infer-dims"].split(";"))]
    assert (settings["model-color-format"], "offsets" in settings) == ("0", False)
    pixels = SCENES.transpose(0, 3, 1, 2) * np.float32(settings["net-scale-factor"])
    [scores] = session.run(None, {planes.name: pixels})
    assert scores.max(1).min() > settings.getfloat("segmentation-threshold")
    assert (scores.argmax(1) == expected_masks()).mean() > 0.995

    trt = pytest.importorskip("tensorrt_rtx")
    from pidnet_deploy.runtime.gpu.trt import library

    logger = library("tensorrt_rtx").logger
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    assert trt.OnnxParser(network, logger).parse(model.read_bytes())
    assert "DeepStream" in refused(capsys, "bench", "--engine", model)


def test_what_a_server_cannot_take_is_refused(capsys, small_onnx):
    assert "fixed size" in refused(capsys, "export", "--deepstream", "ds", "--size", "dynamic")
    assert "probabilities" in refused(capsys, "export", "--deepstream", "ds", "--output", "mask")
    assert "batch size" in refused(capsys, "export", "--triton", "models", "--batch-size", "0")
    Path("labels.txt").write_text("the user's own\n")
    assert "not a folder" in refused(capsys, "export", "--triton", "labels.txt")
    assert "overwrite" in refused(capsys, "export", "--deepstream", ".", "--size", "64x64")
    Path("labels.txt").unlink(), shutil.copy(small_onnx, "pidnet_s.onnx")
    assert "overwrite" in refused(capsys, "export", "--deepstream", ".", "--size", "64x64")


@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.jetson"])
def test_a_dockerfile_copies_what_exists(name):
    lines = [line.split() for line in (ROOT / "export" / name).read_text("utf-8").splitlines()]
    copied = {word for line in lines if line[:1] == ["COPY"] for word in line[1:-1]}
    assert copied >= {"pyproject.toml", "README.md", "pidnet_deploy"}
    assert all((ROOT / word).exists() for word in copied)
