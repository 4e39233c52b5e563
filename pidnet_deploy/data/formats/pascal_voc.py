"""Pascal VOC and PASCAL Context: lists in ImageSets name each image without its suffix."""

from functools import partial
from pathlib import Path

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import read_text
from pidnet_deploy.data.dataset import SPLIT_NAMES, Sample, Split
from pidnet_deploy.data.folders import files_in, subfolder
from pidnet_deploy.data.masks import pair_with_masks

_FOLDERS = (  # of the lists, and of the masks
    ("SegmentationContext", "SegmentationClassContext"),
    ("Segmentation", "SegmentationClass"),
)


def find_splits(root: Path) -> dict[str | None, Split]:
    """Find the lists that have a folder of masks. PASCAL Context's take precedence."""
    splits: dict[str | None, Split] = {}
    for list_folder, mask_folder in _FOLDERS:
        masks = subfolder(root, mask_folder)
        for name in SPLIT_NAMES:
            file = root / "ImageSets" / list_folder / f"{name}.txt"
            if masks and file.is_file():
                splits.setdefault(name, Split(file, partial(_read_list, masks=masks)))
    return splits


def _read_list(file: Path, masks: Path) -> list[Sample]:
    folder = subfolder(masks.parent, "JPEGImages") or masks.parent / "JPEGImages"
    images = {image.stem: image for image in files_in(folder)}
    names = [*filter(None, map(str.strip, read_text(file).splitlines()))]
    if missing := [name for name in names if name not in images]:
        raise PidnetError(f"{file} lists {missing[0][:80]}, which is not in {folder}")
    return pair_with_masks(folder, masks, [images[name] for name in names])
