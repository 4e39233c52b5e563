import re
from pathlib import Path

import numpy as np

from pidnet_deploy.imaging.scene import street_scene
from tests.support import assert_sound_page, command, save

QUICK = ["--seconds", "0"]


def test_the_benchs_report_keeps_names_as_text(small_onnx):
    names = ["<img src=x onerror=alert(1)>", "</table>&amp", "w" * 200, *map(str, range(16))]
    Path("classes.txt").write_text("\n".join(names))
    name = '"><script>alert(1)<.png'
    save(street_scene((40, 60)), f"d/images/{name}")
    save(np.arange(2400, dtype=np.uint8).reshape(40, 60) % 19, f"d/masks/{name}")
    arguments = ["--engine", small_onnx, "--data", "d", "--classes", "classes.txt", *QUICK]
    assert command("bench", *arguments, "--report") == 0
    assert_sound_page("report.html", "PASS", *names[:3], name, "Confusion matrix")
    assert not re.search("<script|<img src=x", Path("report.html").read_text())
