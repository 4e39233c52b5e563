"""Where an image lies in the network's input, and so in its logits."""

from typing import NamedTuple

from pidnet_deploy.artifacts.card import Size


class Placement(NamedTuple):
    """The image is resized to `content`, at the input's top left. Mirror images fill the rest."""

    image: Size
    content: Size
    input: Size

    @classmethod
    def fit(cls, image: Size, input: Size | None) -> "Placement":
        """Make an image as large as the input holds, with its aspect ratio kept."""
        (height, width), (rows, columns) = image, input or image
        if height * columns >= width * rows:
            content = rows, max((2 * width * rows + height) // (2 * height), 1)
        else:
            content = max((2 * height * columns + width) // (2 * width), 1), columns
        return cls(image, content, (rows, columns))

    def logit_line(self, axis: int, logits: int, align_corners: bool) -> tuple[float, float]:
        """Return (scale, offset): the image's pixel n lies at scale * n + offset in the logits."""
        image, content, whole = self.image[axis], self.content[axis], self.input[axis]
        if align_corners:
            return (content - 1) * (logits - 1) / (max(image - 1, 1) * max(whole - 1, 1)), 0.0
        scale = content * logits / (image * whole)
        return scale, scale / 2 - 0.5
