import re
import shutil
from pathlib import Path

import pytest

from pidnet_deploy.errors import NO_TELEMETRY
from tests.support import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    code for page in PAGES for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text())
]


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_python_example_runs(code, small_onnx, capsys):
    shutil.copy(small_onnx, "pidnet_s.onnx")
    names = {}
    exec(code, names)
    assert {"mask", "result", "plan"} & {*names}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_running_opens_no_socket_and_leaves_no_telemetry_files(small_onnx, monkeypatch):
    for name in (*NO_TELEMETRY, "CI", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    Path("home").mkdir()
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    code = """
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "os.fork"):
        print(event)
        raise OSError("refused by the test")

sys.addaudithook(refuse)
import numpy, pidnet_deploy
for backend in ("openvino", "onnxruntime"):
    segmenter = pidnet_deploy.Segmenter(sys.argv[1], backend=backend, device="cpu")
    segmenter.predict(numpy.zeros((9, 9), "uint8"))
"""
    done = python(code, small_onnx)
    assert (done.returncode, done.stdout, [*Path("home").iterdir()]) == (0, "", [])
