"""Labels as runs of equal ids, which are far quicker to count, hash and restore than pixels."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.artifacts.card import Size


class Runs(NamedTuple):
    """One image's labels, row after row."""

    size: Size
    ids: NDArray[np.int16]
    lengths: NDArray[np.unsignedinteger]

    @classmethod
    def of(cls, labels: NDArray[np.int16]) -> "Runs":
        """Find the runs."""
        flat = labels.ravel()
        ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]), flat.size - 1)
        lengths = np.diff(ends, prepend=-1)
        size = labels.shape[0], labels.shape[1]
        return cls(size, flat[ends], lengths.astype(np.min_scalar_type(lengths.max())))

    @property
    def nbytes(self) -> int:
        """Return the memory that they take."""
        return self.ids.nbytes + self.lengths.nbytes

    def pixels(self, classes: int) -> NDArray[np.int64]:
        """Count each class's pixels, without the void ones."""
        return np.bincount(self.ids + 1, self.lengths, classes + 1)[1:].astype(np.int64)

    def labels(self) -> NDArray[np.int16]:
        """Return each pixel's id."""
        return self.ids.repeat(self.lengths).reshape(self.size)
