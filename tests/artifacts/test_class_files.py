from pathlib import Path

import pytest

from pidnet_deploy import PidnetError
from pidnet_deploy.artifacts.classes import (
    read_classes,
)

ID_TITLES = "id", "value", "trainId", "label_id", "Pixel Value"


@pytest.mark.parametrize(
    "text",
    [
        "road\ntraffic light\nzone 2\n",
        "\ufeffroad \r\n\r\ntraffic light\rzone 2",
        'name;r;g;b\nroad;1;2;3\n"traffic light";4;5;6\n;;;\nzone 2;7;8;9\n',
        "# colours\n1 2 3\troad\n4 5 6\ttraffic light\n7 8 9\tzone 2\n",
        "B,G,R,Class Name,note\n3,2,1.0,road,\n6,5,4,traffic light,x\n9,8,7,zone 2,\n",
        *(f"{title},name\n2,zone 2\n0,road\n1,traffic light" for title in ID_TITLES),
        "Classes\nroad\ntraffic light\nzone 2",
        "road,traffic light,zone 2\n",
        "Road scene labels\n\nroad\ntraffic light # any colour\nzone 2",
        "My classes\n------\nroad\ntraffic light\nzone 2",
        "sep=;\nid;name\n2;zone 2\n0;road\n1;traffic light",
        "['road', 'traffic light', 'zone 2']",
        "{0: 'road', 2: 'zone 2', 1: 'traffic light'}",
        "0. road\n2. zone 2\n1. traffic light",
        "0 - road\n2 - zone 2\n1 - traffic light",
        "__ignore__\nroad\ntraffic light\nzone 2",
        '["road", "traffic light", "zone 2"]',
        '{"zone 2": 2, "road": 0, "traffic light": 1}',
        '{"id2label": {"1": "traffic light", "0": "road", "2": "zone 2"}}',
        '[{"name": "road", "color": "#010203"}, {"name": "traffic light", "color": [7, 8, 9]},'
        ' {"name": "zone 2"}]',
        "nc: 3\nnames: [road, traffic light, zone 2]",
        "names:\n  2: zone 2\n  0: road\n  1: traffic light",
        "zone 2: 5\nroad: 3\ntraffic light: 4\nvoid: 255",
        "road #010203\ntraffic light #040506\nzone 2 #070809",
        "#010203 road\n#040506 traffic light\n#070809 zone 2",
        "# label:color_rgb:parts:actions\nroad:1,2,3::\ntraffic light:4,5,6:a,b:\nzone 2:7,8,9::",
        "road,1,2,3\ntraffic light,4,5,6\nzone 2,7,8,9",
    ],
)
def test_class_files(text):
    Path("c.txt").write_text(text, encoding="utf-8", newline="")
    classes = read_classes("c.txt", 3)
    assert [*classes] == ["road", "traffic light", "zone 2"]
    assert (classes["road"] == (1, 2, 3)) == ("9" in text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a\nb", "lists 2"),
        ("a\nb\nA", "twice"),
        ("1 a\n1 b\n3 c", "the same id"),
        ("name,id,trainId\na,7,0\nb,8,1\nc,9,2", "keep only"),
        ("code,name\n2,a\n0,b\n1,c", "head that column id"),
        ("road, sky", "one class or two"),
        ("price labels\nb\nc", "if it is a title"),
        ("id,name,r,g,b", "no classes"),
        ("[0] a\n[2] b\n[1] c", "write every line alike"),
        ("Class 0: a\nClass 2: b\nClass 1: c", "write every line alike"),
        ("1 -> a\n2 -> b\n3 -> c", "write every line alike"),
        ("CLASSES = ('a', 'b', 'c')", "write every line alike"),
        ("a,#ff0000\nb\nc", "write every line alike"),
        ('{"a": [[1]]}', "no list of classes"),
        ("a,1,2,300\nb,1,2,3\nc,1,2,3", "255"),
        ("a,1,2,3\nb,1,2\nc,1,2,3", "b,1,2'"),
        ("name,r,g,b\na,1,n/a,3", "n/a"),
    ],
)
def test_bad_class_files(text, cause):
    Path("c.txt").write_text(text)
    with pytest.raises(PidnetError, match=cause):
        read_classes("c.txt", 3)


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("c.txt", "#1 grade\n#2 grade\nreject", ["#1 grade", "#2 grade", "reject"]),
        ("c.txt", "__ignore__\n_background_\ncat", ["background", "cat"]),
        ("c.txt", "zone 2\nzone 1", ["zone 2", "zone 1"]),
        ("c.txt", "sky: 1\nroad: 0", ["road", "sky"]),
        ("c.txt", "sky (1)\nroad (0)", ["road", "sky"]),
        ("c.txt", "2\nroad\nsky", ["road", "sky"]),
        ("c.txt", "255,road", ["background", "road"]),
        ("c.txt", "sky 1\nroad 0", ["road", "sky"]),
        ("c.txt", "person, walking\ncar", ["person, walking", "car"]),
        ("c.txt", "road,128,64,128", ["background", "road"]),
        ("c.yaml", "names: [no, on, 030]", ["no", "on", "030"]),
    ],
)
def test_names_that_look_like_something_else(file, text, expected):
    Path(file).write_text(text)
    assert [*read_classes(file)] == expected
