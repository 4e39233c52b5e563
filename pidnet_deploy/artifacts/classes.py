"""Class names and colours: the built-in lists, users' files, and matching by name."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Card, Colour
from pidnet_deploy.artifacts.class_files import BACKGROUND, ClassTable, Row, read_table
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import PathLike, as_path
from pidnet_deploy.core.limits import check_class_count

Classes = dict[str, Colour]  # in id order
ClassList = PathLike | Sequence[str]  # a file, the name of a built-in list, or the names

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
_PASCAL_CONTEXT = """
background aeroplane bag bed bedclothes bench bicycle bird boat book bottle building
bus cabinet car cat ceiling chair cloth computer cow cup curtain dog door fence floor flower food
grass ground horse keyboard light motorbike mountain mouse person plate platform pottedplant road
rock sheep shelves sidewalk sign sky snow sofa table track train tree truck tvmonitor wall water
window wood""".split()


def default_colour(index: int) -> Colour:
    """Spread the id's bits over the channels' high bits, as PASCAL VOC's palette does."""
    red, green, blue = (
        sum(((index + 1) >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
        for channel in range(3)
    )
    return red, green, blue


PASCAL_CONTEXT: Classes = {
    name: default_colour(index) for index, name in enumerate(_PASCAL_CONTEXT)
}
BUILT_IN = {
    "cityscapes": CITYSCAPES,
    "camvid": CAMVID,
    "camvid-authors": CAMVID_AUTHORS,
    "pascal-context-59": dict([*PASCAL_CONTEXT.items()][1:]),
    "pascal-context-60": PASCAL_CONTEXT,
}

_SPELLINGS = {"pavement": "sidewalk", "signsymbol": "sign", "columnpole": "pole"}


def binary(name: str = "foreground", colour: Colour | None = None) -> Classes:
    """Return the background and the one class of a binary task."""
    if canonical(name) == BACKGROUND:
        raise PidnetError("the only class is the background; name the class that is to be found")
    if colour == (0, 0, 0):
        colour = None
    return {
        BACKGROUND: (0, 0, 0),
        "foreground" if name == "0" else name: colour or default_colour(0),
    }


def as_binary(card: Card) -> Card:
    """Give a card of one class its background. Releases before 0.3 wrote such cards."""
    if len(card.classes) > 1:
        return card
    name = "0" if canonical(card.classes[0]) == BACKGROUND else card.classes[0]
    classes = binary(name, card.palette[0])
    return replace(card, classes=tuple(classes), palette=tuple(classes.values()))


def default_classes(count: int) -> Classes:
    """Name the classes of weights that do not name them."""
    return CITYSCAPES if count == len(CITYSCAPES) else numbered(count)


def numbered(count: int) -> Classes:
    """Name classes by their ids."""
    return {str(index): default_colour(index) for index in range(count)}


def are_numbers(names: Sequence[str]) -> bool:
    """Say whether classes are known only by their ids."""
    return list(names) == [str(n) for n in range(len(names))]


def canonical(name: str) -> str:
    """Return the form in which class names are compared."""
    letters = re.sub(r"[\s_-]+", "", name.casefold())
    return _SPELLINGS.get(letters, letters)


def with_colours(names: Sequence[str], colours: Sequence[Colour | None], source: object) -> Classes:
    """Pair names with colours, and fill in those that are None. One name is a binary task."""
    if len(names) == 1:
        return binary(names[0], colours[0])
    keys = [canonical(name) for name in names]
    for index, key in enumerate(keys):
        if key in keys[:index]:
            raise PidnetError(f"{source} names the class {names[index]!r} twice")
    known = next((table for table in BUILT_IN.values() if {*map(canonical, table)} == {*keys}), {})
    usual = {canonical(name): colour for name, colour in known.items()}
    return {
        name: colour or usual.get(key) or default_colour(index)
        for index, (name, key, colour) in enumerate(zip(names, keys, colours, strict=True))
    }


def stated_table(source: ClassList) -> ClassTable | None:
    """Read a file or a list of names. Return None for the name of a built-in list."""
    if isinstance(source, list | tuple):
        check_class_count(len(source), "`classes`")
        return ClassTable("`classes`", tuple(Row(str(name)) for name in source))
    return None if str(source).lower() in BUILT_IN else read_table(as_path(source, "`classes`"))


def table_classes(table: ClassTable) -> Classes:
    """Return a table's classes, each with a colour."""
    check_class_count(len(table.rows), table.source)
    return with_colours(table.names, [row.colour for row in table.rows], table.source)


def read_classes(source: ClassList, count: int | None = None) -> Classes:
    """Return a built-in list or a file's, which must have `count` classes if that is given."""
    table = stated_table(source)
    classes = table_classes(table) if table else BUILT_IN[str(source).lower()]
    if count not in (None, len(classes)):
        raise PidnetError(
            f"{table.source if table else source} lists {len(classes)} classes and the weights have"
            f" {count}; give one class a line, with no title and no void class"
        )
    return classes


def rename_classes(card: Card, source: ClassList | None) -> Card:
    """Apply a `--classes` argument to a card.

    A list of the weights' own names with some left out or added, such as the background or a void
    class, describes the data. It changes only their colours.
    """
    if source is None:
        return card
    table, own = stated_table(source), [*map(canonical, card.classes)]
    listed = {canonical(name): colour for name, colour in read_classes(source).items()}
    shared = [key for key in listed if key in own]
    in_order = shared == [key for key in own if key in listed]
    fits = in_order and len(listed) != len(own) and len(shared) in (len(listed), len(own))
    if fits and _names_its_classes(card, [*listed]):
        stated = {canonical(row.name): row.colour for row in table.rows} if table else listed
        colours = (stated.get(key) or old for key, old in zip(own, card.palette, strict=True))
        return replace(card, palette=tuple(colours))
    _check_order(card, [*read_classes(source)], table.source if table else source)
    classes = read_classes(source, len(card.classes))
    palette = tuple(classes.values())
    return replace(card, classes=tuple(classes), palette=palette, classes_assumed=False)


def _names_its_classes(card: Card, names: Sequence[str]) -> bool:
    assumed = card.classes_assumed
    if assumed is None:  # only Cityscapes' names were ever assumed
        other_names = {*map(canonical, names)} != {*map(canonical, card.classes)}
        assumed = card.classes == tuple(CITYSCAPES) and other_names
    return not (assumed or are_numbers(card.classes))


def _check_order(card: Card, names: Sequence[str], source: object) -> None:
    """Refuse a list that gives one of the weights' own names to another of their classes."""
    own = {canonical(name): index for index, name in enumerate(card.classes)}
    if not _names_its_classes(card, names):
        return
    for index, name in enumerate(names):
        if (place := own.get(canonical(name), index)) != index:
            raise PidnetError(
                f"{source} has {name!r} as class {index}, but the weights name their own classes,"
                f" and {name!r} is their class {place}. Leave --classes out, or keep their order:"
                f" {', '.join(card.classes)}. A class file in the data's folder may have any order"
            )
