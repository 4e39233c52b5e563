from pathlib import Path

import av

from pidnet_deploy.imaging.scene import street_scene
from tests.support import command

SCENE = street_scene((48, 64))


def predict(model, *arguments):
    return command("predict", "--engine", model, *arguments)


def listing(folder="predictions"):
    return sorted(str(f.relative_to(folder)) for f in Path(folder).rglob("*") if f.is_file())


def play(path):
    with av.open(str(path)) as container:
        return [
            (frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)
        ]
