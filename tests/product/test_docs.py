import re
import shlex
import shutil
from pathlib import Path

import pytest

from pidnet_deploy.artifacts.classes import CAMVID
from pidnet_deploy.cli import shell
from pidnet_deploy.imaging.scene import street_scene
from tests.data.helpers import coco
from tests.support import ROOT, command, record, save, street_labels

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("models/*.md")]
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_is_one_that_the_parser_takes(page, monkeypatch):
    def only_parse(parser, action, argv):
        return 0 if parser.parse_args(argv) else 2

    monkeypatch.setattr(shell, "run", only_parse)
    assert {command(*words) for words in commands_in(page.read_text(), "sh|shell")} <= {0}


def commands_in(text, fence):
    """Blocks marked `sh` run as they stand. Those marked `shell` need a GPU or a download."""
    for block in re.findall(rf"(?s)```(?:{fence})\n(.*?)```", text):
        for line in block.replace("\\\n", "").splitlines():
            if line.startswith("pidnet-"):
                name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
                yield [name.removeprefix("pidnet-").replace("-", "_"), *arguments]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(commands_in(p.read_text(), "sh"))], ids=lambda page: page.name
)
def test_a_pages_commands_run_in_order(page, first_int8, untimed):
    Path("classes.txt").write_text("\n".join(CAMVID))
    for n, split in enumerate(["train"] * 3 + ["val"]):
        image = street_scene((64, 64), n)
        save(image, f"my_data/images/{split}/{n}.png"), save(image, f"images/{n}.jpg")
        save(street_labels((64, 64)), f"my_data/masks/{split}/{n}.png")
    corners = [[[0, 0, 64, 0, 64, 20, 0, 20]], [[0, 44, 64, 44, 64, 64, 0, 64]]]
    objects = [(n, kind, corners[kind]) for n in range(4) for kind in (0, 1)]
    shutil.copytree("images", "my_export/images")
    coco("my_export/a.json", objects, ["sky", "road"], [f"{n}.jpg" for n in range(4)], (64, 64))
    save(image, "street.jpg"), record("drive.mp4", 3)
    brief = {
        "train": ["--epochs", 1, "--batch-size", 2],
        "compress": ["--minutes", 0.05],
        "bench": ["--seconds", 0],
        "deploy": ["--seconds", 0],
    }
    for name, *arguments in commands_in(page.read_text(), "sh"):
        codes = (0, 1) if name == "compress" else (0,)  # in seconds, it may well miss its aim
        assert command(name, *arguments, *brief.get(name, ())) in codes, (name, arguments)
