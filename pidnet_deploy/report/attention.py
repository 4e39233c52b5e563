"""The report's pictures of where the network attends."""

import logging
from contextlib import closing

import numpy as np

from pidnet_deploy.artifacts.card import Size
from pidnet_deploy.core.workers import Workers
from pidnet_deploy.imaging import reference
from pidnet_deploy.imaging.frames import Frame
from pidnet_deploy.imaging.images import Pixels
from pidnet_deploy.imaging.placement import Placement
from pidnet_deploy.imaging.resize import network_input
from pidnet_deploy.models.attention import attention_maps
from pidnet_deploy.models.network import Network
from pidnet_deploy.report.markup import Child, section, tag
from pidnet_deploy.report.pictures import Thumbnail, picture_row

_MEANING = (
    "From the weights in PyTorch; black is 0 and white is 1. Where a Pag is bright, it lets context"
    " into the detail branch. Where Bag is bright, it trusts detail over context, on average over"
    " its channels. The boundary map is the boundary head's probability, if the weights have one."
)


def attention_section(model: Network, image: Pixels, name: str, size: Size | None) -> Child:
    """Run a network on one image at this size, and show its maps."""
    frame = Frame.of(image)
    placement = Placement.fit(frame.size, size)
    with closing(Workers(1)) as workers:
        maps = attention_maps(model, network_input(frame, placement, workers))
    pictures, shown = (
        {"image": Thumbnail(image).plain()},
        placement._replace(image=placement.content),
    )
    for path, values in maps.items():
        grey = (255 * reference.upsample(values, shown, model.card.align_corners)).round()
        pictures[path] = Thumbnail(np.dstack([grey.astype(np.uint8)] * 3)).plain()
    text = _MEANING if maps else "This network has no Pag, no Bag and no boundary head."
    if not maps:
        logging.getLogger(__name__).warning(text)
    return section("Attention", tag("p", text), picture_row(name, pictures))
