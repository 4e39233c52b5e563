"""What a user can state about a data set. It means the same in every command."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

from pidnet_deploy.artifacts.class_files import ClassTable, parse_colour
from pidnet_deploy.artifacts.classes import ClassList, canonical, stated_table
from pidnet_deploy.core.errors import PidnetError, check_choice
from pidnet_deploy.data.raster import packed
from pidnet_deploy.imaging.bit_depth import check_bits

Orientation = Literal["upright", "stored"]
VoidList = str | int | Sequence[str | int]
FormatName = Literal["coco", "labelme", "yolo", "ultralytics-masks", "voc", "masks"]


class Void(NamedTuple):
    """What marks pixels that have no label."""

    ids: frozenset[int]
    colours: frozenset[int]  # as 0xRRGGBB
    names: frozenset[str]  # in their canonical form


@dataclass(frozen=True)
class DataOptions:
    """The options `--classes`, `--void`, `--mask-orientation`, `--data-format` and `--bits`."""

    classes: ClassList | None = None
    void: VoidList = ()
    mask_orientation: Orientation | None = None
    data_format: FormatName | None = None
    bits: int | None = None

    def __post_init__(self) -> None:
        check_choice("mask_orientation", self.mask_orientation or "stored", get_args(Orientation))
        check_choice("data_format", self.data_format or "masks", get_args(FormatName))
        check_bits(self.bits)
        if not isinstance(self.void, str | int | list | tuple):
            raise PidnetError(f"void must list ids, colours or class names, not {self.void!r}")

    @cached_property
    def table(self) -> ClassTable | None:
        """Return the stated classes. A built-in list names a model's classes, not the data's."""
        return None if self.classes is None else stated_table(self.classes)

    @property
    def void_texts(self) -> list[str]:
        """Return the values of `--void` as they are typed."""
        values = [self.void] if isinstance(self.void, str | int) else self.void
        return [str(value).strip() for value in values]

    def parsed_void(self) -> Void:
        """Sort the values of `--void` by their kind. An id also stands for that level of grey."""
        ids, colours, names = set(), set(), set()
        for text in self.void_texts:
            if text.isdecimal() and len(text) < 10:
                ids.add(int(text))
            elif colour := parse_colour(text):
                colours.add(packed(colour))
            else:
                names.add(canonical(text))
        colours |= {packed((n, n, n)) for n in ids if n <= 255}
        return Void(frozenset(ids), frozenset(colours), frozenset(names))

    def arguments(self) -> list[tuple[str, str]]:
        """Return these options but `--classes`, to repeat them in another command."""
        options = {
            "--mask-orientation": self.mask_orientation,
            "--data-format": self.data_format,
            "--bits": self.bits,
        }
        given = [(flag, str(value)) for flag, value in options.items() if value]
        return [*(("--void", text) for text in self.void_texts), *given]
