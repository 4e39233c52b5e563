"""Repacking a checkpoint from before PyTorch 1.6 as a zip, the only form that torch loads safely.

Such a file is five pickles and then each storage's bytes. Their opcodes are only listed here, and
never run.
"""

import io
import pickletools
from typing import Any
from zipfile import ZipFile

_STORAGE_BYTES = {
    f"{kind}Storage": size
    for size, kinds in {
        1: "Byte Char Bool",
        2: "Half Short BFloat16",
        4: "Float Int",
        8: "Double Long",
    }.items()
    for kind in kinds.split()
}
_TEXT = "BINUNICODE", "SHORT_BINUNICODE", "SHORT_BINSTRING", "BINSTRING", "GLOBAL"
_Opcode = tuple[str, Any, int]  # its name, its argument and its place in the file


def as_zip(data: bytes) -> bytes:
    """Return the same objects in torch's zip format. Damage raises ValueError or LookupError."""
    file = io.BytesIO(data)
    *_, objects, keys = (_opcodes(file) for _ in range(5))
    sizes, cuts = {}, []
    for index, (name, _, _) in enumerate(objects):
        if name == "BINPERSID":  # ("storage", type, key, device, length, None); a zip has no None
            _, (_, kind, _), (_, key, _), _, _, (last, _, place), _ = objects[index - 7 : index]
            if last != "NONE":
                raise ValueError("it has views of storages, from before PyTorch 1.0")
            sizes[key] = _STORAGE_BYTES[str(kind).removeprefix("torch ")]
            cuts.append(place)
    starts = [objects[0][2], *(place + 1 for place in cuts)]
    pieces = zip(starts, [*cuts, objects[-1][2] + 1], strict=True)
    with ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"".join(data[start:stop] for start, stop in pieces))
        archive.writestr("archive/version", "3\n")
        archive.writestr("archive/byteorder", "little")
        for key in (argument for name, argument, _ in keys if name in _TEXT):
            length = int.from_bytes(file.read(8), "little") * sizes[key]
            if length > len(data) - file.tell():
                raise ValueError("it ends inside a tensor")
            archive.writestr(f"archive/data/{key}", file.read(length))
    return packed.getvalue()


def _opcodes(file: io.BytesIO) -> list[_Opcode]:
    """List one pickle's opcodes, with each reference to an earlier value replaced by that value."""
    found: list[_Opcode] = []
    memo = {}
    for opcode, argument, place in pickletools.genops(file):
        if opcode.name.endswith("PUT"):
            memo[argument] = found[-1][:2]
        elif opcode.name.endswith("GET"):
            found.append((*memo[argument], place or 0))
        else:
            found.append((opcode.name, argument, place or 0))
    return found
