"""Class names and colours: the built-in lists, users' files, and matching by name."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from pidnet_deploy.card import Card, Colour
from pidnet_deploy.errors import PidnetError
from pidnet_deploy.files import PathLike, read_text

Classes = dict[str, Colour]  # in id order

CITYSCAPES: Classes = {
    "road": (128, 64, 128),
    "sidewalk": (244, 35, 232),
    "building": (70, 70, 70),
    "wall": (102, 102, 156),
    "fence": (190, 153, 153),
    "pole": (153, 153, 153),
    "traffic light": (250, 170, 30),
    "traffic sign": (220, 220, 0),
    "vegetation": (107, 142, 35),
    "terrain": (152, 251, 152),
    "sky": (70, 130, 180),
    "person": (220, 20, 60),
    "rider": (255, 0, 0),
    "car": (0, 0, 142),
    "truck": (0, 0, 70),
    "bus": (0, 60, 100),
    "train": (0, 80, 100),
    "motorcycle": (0, 0, 230),
    "bicycle": (119, 11, 32),
}
CAMVID: Classes = {  # in SegNet's order
    "sky": (128, 128, 128),
    "building": (128, 0, 0),
    "pole": (192, 192, 128),
    "road": (128, 64, 128),
    "sidewalk": (0, 0, 192),
    "tree": (128, 128, 0),
    "sign": (192, 128, 128),
    "fence": (64, 64, 128),
    "car": (64, 0, 128),
    "pedestrian": (64, 64, 0),
    "bicyclist": (0, 128, 192),
}
CAMVID_AUTHORS: Classes = {
    name: CAMVID[name]
    for name in "bicyclist building car pole fence pedestrian road sidewalk sign sky tree".split()
}
BUILT_IN = {"cityscapes": CITYSCAPES, "camvid": CAMVID, "camvid-authors": CAMVID_AUTHORS}

_SPELLINGS = {"pavement": "sidewalk", "signsymbol": "sign", "columnpole": "pole"}
_HEADINGS = {"id", "index", "name", "class", "label", "r", "g", "b", "red", "green", "blue"}
_GAP = r"[\s,;:]+"
_RGB = rf"(?P<r>\d{{1,3}}){_GAP}(?P<g>\d{{1,3}}){_GAP}(?P<b>\d{{1,3}})"
_ROWS = (rf"(?P<name>.+?){_GAP}{_RGB}", rf"{_RGB}{_GAP}(?P<name>.+)", r"(?P<name>.+)")
_NUMBERED = re.compile(rf"(\d{{1,3}}){_GAP}(.+)")
_MAX_ROW = 200


def default_classes(count: int) -> Classes:
    """Name the classes of weights that do not name them."""
    return CITYSCAPES if count == len(CITYSCAPES) else {str(n): _colour(n) for n in range(count)}


def are_numbers(names: Sequence[str]) -> bool:
    """Say whether classes are known only by their ids."""
    return list(names) == [str(n) for n in range(len(names))]


def canonical(name: str) -> str:
    """Return the form in which class names are compared."""
    letters = re.sub(r"[\s_-]+", "", name.casefold())
    return _SPELLINGS.get(letters, letters)


def with_colours(names: Sequence[str], colours: Sequence[Colour | None], source: object) -> Classes:
    """Pair names with colours, and fill in the colours that are None."""
    keys = [canonical(name) for name in names]
    for index, key in enumerate(keys):
        if key in keys[:index]:
            raise PidnetError(f"{source} names the class {names[index]!r} twice")
    known = next((table for table in BUILT_IN.values() if {*map(canonical, table)} == {*keys}), {})
    usual = {canonical(name): colour for name, colour in known.items()}
    return {
        name: colour or usual.get(key) or _colour(index)
        for index, (name, key, colour) in enumerate(zip(names, keys, colours, strict=True))
    }


def read_classes(source: PathLike, count: int) -> Classes:
    """Return a built-in list, or read a file with one class a line, for a model's class count."""
    classes = BUILT_IN.get(str(source).lower()) or _read_file(Path(source), count)
    _check_count(len(classes), count, source)
    return classes


def rename_classes(card: Card, source: PathLike | None) -> Card:
    """Apply a `--classes` argument to a card."""
    if source is None:
        return card
    classes = read_classes(source, len(card.classes))
    return replace(card, classes=tuple(classes), palette=tuple(classes.values()))


def _check_count(listed: int, count: int, source: object) -> None:
    if listed != count:
        raise PidnetError(
            f"{source} lists {listed} classes and the weights have {count};"
            " give one class a line, with no title and no void class"
        )


def _read_file(path: Path, count: int) -> Classes:
    lines = (line.replace('"', "").strip(" \t\xa0,;") for line in read_text(path).splitlines())
    rows = [line for line in lines if line and not line.startswith("#")]
    if len(rows) == count + 1 and {*re.split(rf"{_GAP}|_", rows[0].lower())} <= _HEADINGS:
        del rows[0]
    _check_count(len(rows), count, path)
    names, colours = zip(*(_parse_row(row, path) for row in rows), strict=True)

    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == count:
        ids = [int(match[1]) for match in numbered]
        if sorted(ids) != list(range(count)):
            raise PidnetError(f"the ids in {path} must run from 0 to {count - 1}, as masks do")
        order = sorted(range(count), key=ids.__getitem__)
        return with_colours([numbered[n][2] for n in order], [colours[n] for n in order], path)
    return with_colours(names, colours, path)


def _parse_row(row: str, path: Path) -> tuple[str, Colour | None]:
    if len(row) > _MAX_ROW:
        raise PidnetError(f"{path} has a line of more than {_MAX_ROW} characters")
    match = next(match for pattern in _ROWS if (match := re.fullmatch(pattern, row)))
    if "r" not in match.groupdict():
        return row, None
    colour = int(match["r"]), int(match["g"]), int(match["b"])
    if max(colour) > 255:
        raise PidnetError(f"{path} has a colour value above 255 in {row!r}")
    return match["name"], colour


def _colour(index: int) -> Colour:
    """Deal the id's bits out to the three channels, high bits first, so that ids look unlike."""
    red, green, blue = (
        sum(((index + 1) >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
        for channel in range(3)
    )
    return red, green, blue
