from pathlib import Path

import pytest

from pidnet_deploy import PidnetError
from pidnet_deploy.artifacts.classes import (
    read_classes,
)


@pytest.mark.parametrize(
    "text",
    [
        "road\ntraffic light\nzone 2\n",
        "\ufeffroad \r\n\r\ntraffic light\rzone 2",
        'name;r;g;b\nroad;1;2;3\n"traffic light";4;5;6\n;;;\nzone 2;7;8;9\n',
        "# colours\n1 2 3\troad\n4 5 6\ttraffic light\n7 8 9\tzone 2\n",
        "B,G,R,Class Name,note\n3,2,1.0,road,\n6,5,4,traffic light,x\n9,8,7,zone 2,\n",
        "id,name\n2,zone 2\n0,road\n1,traffic light\n",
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
        ("1 a\n2 b\n3 c", "from 0"),
        ("a,1,2,300\nb,1,2,3\nc,1,2,3", "255"),
        ("a,1,2,3\nb,1,2\nc,1,2,3", "b,1,2'"),
        ("name,r,g,b\na,1,n/a,3", "n/a"),
    ],
)
def test_bad_class_files(text, cause):
    Path("c.txt").write_text(text)
    with pytest.raises(PidnetError, match=cause):
        read_classes("c.txt", 3)
