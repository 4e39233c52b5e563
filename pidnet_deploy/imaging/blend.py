"""A mask's colours laid over its image, in one pass."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pidnet_deploy.imaging.frames import LUMA_SHARES, ColourSpace, Frame
from pidnet_deploy.imaging.images import Mask, Pixels
from pidnet_deploy.imaging.jit import kernel


def blend(image: Pixels, mask: Mask, palette: NDArray[np.uint8], alpha: float) -> Pixels:
    """Return alpha * palette[mask] + (1 - alpha) * image, for up to three channels."""
    weight, channels = round(alpha * 256), image.shape[2]
    tints = np.zeros((256, 4), np.uint16)
    tints[: len(palette), :channels] = palette.astype(np.uint16) * weight + 128
    pixels = np.ascontiguousarray(image).reshape(len(image), -1)
    pixels.flags.writeable = False  # or Numba would compile again for read-only images
    out = np.empty(pixels.shape, np.uint8)
    _blend(pixels, np.ascontiguousarray(mask), tints.view(np.uint64), 256 - weight, out)
    return out.reshape(image.shape)


def blend_i420(frame: Frame, mask: Mask, palette: NDArray[np.uint8], alpha: float) -> Frame:
    """Blend a video's frame in its own planes, which an encoder takes as they are."""
    colours = _to_yuv(palette, frame.colour_space).T[..., None]
    half = np.ascontiguousarray(mask[::2, ::2])
    planes = map(blend, frame.planes, (mask, half, half), colours, [alpha] * 3)
    return replace(frame, planes=tuple(planes))


def _to_yuv(palette: NDArray[np.uint8], space: ColourSpace) -> NDArray[np.uint8]:
    (red, blue), (black, luma, chroma) = LUMA_SHARES[space.matrix], space.scales
    y = palette @ np.array([red, 1 - red - blue, blue])
    u, v = (palette[:, 2] - y) / (2 - 2 * blue), (palette[:, 0] - y) / (2 - 2 * red)
    yuv = np.stack([black + luma * y, 128 + chroma * u, 128 + chroma * v], 1)
    return yuv.round().clip(0, 255).astype(np.uint8)


@kernel
def _blend(
    image: NDArray[np.uint8],
    mask: Mask,
    tints: NDArray[np.uint64],
    image_weight: int,
    out: NDArray[np.uint8],
) -> None:
    """A row's tints are kept, and mended only where its classes differ from the row above."""
    channels, weight = out.shape[1] // mask.shape[1], np.uint16(image_weight)
    line = np.empty(out.shape[1], np.uint16)
    for y in range(len(out)):
        ids, above, source, target = mask[y], mask[y - 1], image[y], out[y]
        for start in range(0, len(ids), 32):
            span, changed = range(np.uintp(start), np.uintp(min(start + 32, len(ids)))), y == 0
            for x in span:
                changed |= ids[x] != above[x]
            if changed:
                for x in span:
                    for c in range(channels):
                        line[channels * np.intp(x) + c] = tints[ids[x], 0] >> np.uint64(16 * c)
        for x in range(len(line)):
            target[x] = np.uint16(source[x] * weight + line[x]) >> 8
