"""The lines of `pidnet-predict --json`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pidnet_deploy.core.files import printable
from pidnet_deploy.imaging.frames import Roi
from pidnet_deploy.prediction.sources import Source
from pidnet_deploy.prediction.video_reader import VideoFrame
from pidnet_deploy.runtime.result import Result


@dataclass(frozen=True)
class RecordFormat:
    """What a frame's line holds beside its areas."""

    roi: Roi | None
    polygons: bool
    confidence: bool

    def line(
        self, source: Source, frame: VideoFrame | None, result: Result, mask: Path | None
    ) -> bytes:
        """Return one line of JSON."""
        areas = result.areas()
        record: dict[str, Any] = {
            "source": printable(str(source)),
            "frame": frame and frame.number,
            "seconds": frame and round(frame.seconds, 6),
            "height": result.mask.shape[0],
            "width": result.mask.shape[1],
            "roi": self.roi,
            "mask": mask and printable(str(mask)),
            "areas": areas,
        }
        if self.confidence:
            from pidnet_deploy.imaging.confidence import class_sums  # Numba is slow to import

            sums = class_sums(result.mask, result.confidence, len(result.classes)).tolist()
            pairs = zip(areas.items(), sums, strict=True)
            record["confidence"] = {name: round(s / area, 4) for (name, area), s in pairs if area}
        if self.polygons:
            record["polygons"] = {name: each for name, each in result.polygons().items() if each}
        return msgspec.json.encode(record, enc_hook=np.ndarray.tolist) + b"\n"
