import copy
import os
import re
import threading
from argparse import Namespace
from collections import defaultdict, deque
from datetime import date
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pidnet_deploy import PidnetError, load_model, save_model
from pidnet_deploy.core.files import sha256
from pidnet_deploy.models.architecture import Download
from pidnet_deploy.models.containers import unpack
from pidnet_deploy.models.named import find_original
from pidnet_deploy.models.pidnet.downloads import DOWNLOADS
from pidnet_deploy.models.registry import find_variant
from tests.support import refused


@pytest.fixture(scope="module")
def layouts(shared):
    return shared / "reference" / "layouts"


@pytest.fixture
def authors(layouts):
    state = torch.load(layouts / "released.pt", weights_only=True)
    return {key[6:]: value for key, value in state.items() if key.startswith("model.")}


@pytest.mark.parametrize("name", ["released.pt", "training.pth.tar", "mmseg.pth"])
def test_published_layouts_load(layouts, name):
    model = load_model(layouts / name)
    assert (model.card.variant, len(model.card.classes)) == ("s", 19)
    assert model.card.classes[0] == ("class0" if name == "mmseg.pth" else "road")  # it has its own
    assert not model.training


@pytest.mark.parametrize(
    ("prefix", "holder", "heads", "zipped"),
    [
        ("", None, True, True),
        ("module.", "model", False, False),
        ("module.model.", "state_dict", False, True),
    ],
)
def test_other_layouts_load(authors, prefix, holder, heads, zipped):
    state = {prefix + k: v for k, v in authors.items() if heads or "seghead" not in k}
    torch.save({holder: state} if holder else state, "w.pt", _use_new_zipfile_serialization=zipped)
    assert (load_model("w.pt").detail_head is not None) == heads


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("imagenet_only.pth.tar", "ImageNet"),
        ("missing_pag3.pt", "missing: pag3"),
        ("download_page.pt", "web page, not a checkpoint"),
    ],
)
def test_unusable_files_are_refused(layouts, capsys, name, cause):
    Path("pidnet_s.onnx").write_text("an earlier export")
    assert cause in refused(capsys, "export", "--weights", layouts / name)


def test_half_a_download_is_refused(trained, capsys):
    Path("half.pt").write_bytes(trained.read_bytes()[:7_000_000])
    assert "not a checkpoint" in refused(capsys, "export", "--weights", "half.pt")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"extra.weight": torch.ones(1)}, "extra.weight"),
        ({"layer3.0.conv1.weight": torch.ones(3, 3, 3, 3)}, r"layer3.0.conv1.weight in w.pt is \("),
        ({"final_layer.bn1.bias": torch.full([128], torch.nan)}, "NaN"),
        ({"final_layer.bn1.running_var": -torch.ones(128)}, "impossible"),
        ({"final_layer.conv2.weight": torch.ones(257, 128, 1, 1)}, "257 classes"),
    ],
)
def test_loading_is_strict(authors, change, cause):
    torch.save(authors | change, "w.pt")
    with pytest.raises(PidnetError, match=cause):
        load_model("w.pt")


@pytest.mark.parametrize(
    ("removed", "missing"),
    [
        (("dfm.",), "bag"),
        (("pag",), "pag3.query, pag3.key, pag4.query, pag4.key"),
        (("layer3_.",), "fork.detail, detail3"),
        (("layer4_.",), "detail4"),
        (("layer3.1.",), "context3.1"),
        (("layer3.2.",), "context3.2"),
        (("layer1.1.", "layer5.1."), "stem.2.1, context5.1"),
        (("layer5_d.",), "boundary5"),
        (("layer2.0.downsample",), "stem.3.0.shortcut"),
        (("final_layer.", "seghead"), "head"),
    ],
)
def test_missing_layers_are_not_taken_for_a_smaller_network(authors, removed, missing):
    torch.save({k: v for k, v in authors.items() if not k.startswith(removed)}, "w.pt")
    with pytest.raises(PidnetError, match=f"missing: {missing}$"):
        load_model("w.pt")


@pytest.mark.parametrize("removed", ["pag", "bag", "detail4", "context4.2"])
def test_nor_are_they_under_our_own_keys(removed):
    state = load_model("random").state_dict()
    torch.save({k: v for k, v in state.items() if not k.startswith(removed)}, "w.pt")
    with pytest.raises(PidnetError, match=f"missing: {removed}"):
        load_model("w.pt")


def test_a_network_past_the_size_limit_is_refused_before_it_takes_memory():
    variant = find_variant("s")
    config = replace(variant.config, fusion_width=2**16, head_width=2**16)
    with torch.device("meta"):
        state = variant._replace(config=config).build(2, auxiliary=False).state_dict()
    torch.save({key: torch.ones(()).expand(t.shape) for key, t in state.items()}, "w.pt")
    with pytest.raises(PidnetError, match="more than 2,147,483,647 bytes"):
        load_model("w.pt")


def test_damage_inside_the_tensors_is_found(trained, capsys):
    data = bytearray(trained.read_bytes())
    data[8_000_000:8_000_064] = bytes(64)
    Path("w.pt").write_bytes(data)
    assert "damaged" in refused(capsys, "export", "--weights", "w.pt")


def test_no_code_from_the_file_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {"a": torch.ones(1)}, "hook": Payload()}, "w.pt")
    with pytest.raises(PidnetError, match="would run code"):
        load_model("w.pt")
    assert not (tmp_path / "ran").exists()


def test_the_real_getattr_is_never_called():
    class Lookup:
        def __reduce__(self):
            return getattr, ("text", "no_such_attribute")

    torch.save({"state_dict": {"a": torch.ones(1)}, "hub": Lookup()}, "w.pt")
    assert list(unpack(Path("w.pt").read_bytes(), "w.pt").tensors) == ["state_dict.a"]


class Settings(dict):
    """A class that the loader has never heard of."""


def same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture(scope="module")
def raw():
    return load_model("random")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s: {"net": s, "history": defaultdict(list, loss=[1.0]), "recent": deque([1, 2])},
        lambda s: {"model_state": prefixed("net.", s) | {"criterion.weight": torch.ones(19)}},
        lambda s: s | {"criterion.weight": torch.ones(19), "class_weights": torch.ones(19)},
        lambda s: prefixed("module.", s) | {"n_averaged": torch.tensor(3)},
        lambda s: Settings(run=Settings(weights=s), args=Namespace(out=Path("x"), day=date.min)),
        lambda s: [s, {"state": {0: {"exp_avg": torch.ones(3)}}}, np.float32(0.5)],
        lambda s: {"net": s, "best": copy.deepcopy(s)},
    ],
)
def test_any_wrapper_with_one_network_loads(raw, wrap):
    torch.save(wrap(raw.state_dict()), "w.pt")
    same_weights(load_model("w.pt"), raw)


def test_a_pickled_module_loads_with_none_of_its_classes(raw):
    whole = copy.deepcopy(raw)
    del whole.card
    torch.save({"model": torch.nn.DataParallel(whole)}, "w.pt")
    same_weights(load_model("w.pt"), raw)


def test_a_file_from_before_pytorch_1_6_loads_and_runs_no_code(raw, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    half = copy.deepcopy(raw).half()
    torch.save({"net": half.state_dict()}, "w.pt", _use_new_zipfile_serialization=False)
    same_weights(load_model("w.pt"), half.float())
    Path("cut.pt").write_bytes(Path("w.pt").read_bytes()[:-9])
    with pytest.raises(PidnetError, match="cut off"):
        load_model("cut.pt")
    torch.save([torch.ones(1), Payload()], "w.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(PidnetError, match="would run code"):
        load_model("w.pt")
    assert not (tmp_path / "ran").exists()


def test_of_two_networks_the_usual_one_is_taken_or_the_user_chooses(raw, caplog):
    averaged = copy.deepcopy(raw)
    averaged.get_parameter("stem.0.conv.weight").detach().mul_(0.5)
    torch.save({"ema": averaged.state_dict(), "model": raw.state_dict()}, "w.pt")
    same_weights(load_model("w.pt"), raw)
    assert "Taking model from w.pt. For its other weights, pass 'w.pt#ema'" in caplog.text
    same_weights(chosen := load_model("w.pt#ema"), averaged)
    assert find_original(chosen.card, Path("elsewhere/x.onnx"), None, False).part == "ema"
    with pytest.raises(PidnetError, match="has #ema, #model"):
        load_model("w.pt#swa")
    torch.save({"ema": averaged.state_dict(), "net": raw.state_dict()}, "w.pt")
    with pytest.raises(PidnetError, match=r"pass 'w\.pt#ema' or 'w\.pt#net'"):
        load_model("w.pt")


def test_another_architecture_is_called_that(shared):
    [file] = (shared / "reference" / "keys").glob("ddrnet*slim*.tsv")
    rows = (line.replace("down", "over").split("\t") for line in file.read_text().splitlines())
    torch.save({key: torch.ones([*map(int, re.findall(r"\d+", s))]) for key, s in rows}, "w.pt")
    with pytest.raises(PidnetError, match="none of ours"):
        load_model("w.pt")


def test_variant_and_classes_come_from_the_tensors(capsys):
    torch.save(find_variant("s").build(3).state_dict(), "pidnet_l_cityscapes.pt")
    card = load_model("pidnet_l_cityscapes.pt", "PIDNet-S").card
    assert (card.variant, card.classes) == ("s", ("0", "1", "2"))
    error = refused(capsys, "export", "--variant", "l", "--weights", "pidnet_l_cityscapes.pt")
    assert "holds PIDNet-S" in error


def test_our_format_keeps_the_weights_and_the_card():
    Path("names.txt").write_text("\n".join(f"class {n}" for n in range(19)))
    model = load_model("random", classes="names.txt")
    save_model(model, "w.safetensors")
    again = load_model("w.safetensors")
    assert again.card.classes == model.card.classes
    assert again.card.weights.sha256 == sha256(Path("w.safetensors").read_bytes())
    assert all(torch.equal(v, again.state_dict()[k]) for k, v in model.state_dict().items())


def test_random_weights_repeat_and_leave_the_callers_generator_alone():
    before = torch.get_rng_state()
    first, second = (load_model("random").state_dict() for _ in range(2))
    assert all(torch.equal(first[key], second[key]) for key in first)
    assert torch.equal(torch.get_rng_state(), before)


@given(data=st.data())
def test_a_damaged_container_loads_or_gets_our_error(layouts, data):
    whole = bytearray((layouts / "mmseg.pth").read_bytes())
    whole[data.draw(st.integers(0, len(whole) - 1))] ^= data.draw(st.integers(1, 255))
    damaged = bytes(whole[: data.draw(st.none() | st.integers(1, len(whole)))])
    try:
        outcome = unpack(damaged, "w.pt").tensors
    except PidnetError as error:
        outcome = "w.pt" in str(error)
    assert outcome


@pytest.fixture
def server(tmp_path, monkeypatch):
    save_model(load_model("random"), "served")
    body = Path("served").read_bytes()

    class Handler(BaseHTTPRequestHandler):
        reply, requests = body, 0

        def do_GET(self):
            Handler.requests += 1
            if self.reply is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(self.reply)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        download = Download(f"http://127.0.0.1:{httpd.server_port}/s.pt", sha256(body))
        monkeypatch.setitem(DOWNLOADS["cityscapes"], "s", download)
        monkeypatch.setenv("PIDNET_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield Handler
        httpd.shutdown()


def test_named_weights_are_downloaded_once(server, capsys):
    assert load_model("cityscapes", progress=True).card.weights.name == "cityscapes"
    assert "100%" in capsys.readouterr().err
    load_model("cityscapes")
    assert server.requests == 1
    Path("cache/weights/s.pt").write_bytes(b"damaged")
    load_model("cityscapes")
    assert (server.requests, capsys.readouterr()) == (2, ("", ""))


@pytest.mark.parametrize(("reply", "cause"), [(b"PK, cut off", "wrong SHA-256"), (None, "404")])
def test_a_bad_download_is_not_kept(server, capsys, reply, cause):
    server.reply = reply
    assert cause in refused(capsys, "export", "--weights", "cityscapes")
