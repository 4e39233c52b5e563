"""Where a network attends in an image, as figures 8 and 9 of the paper show."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx

from pidnet_deploy.models.network import Network, normalise


@torch.no_grad()
def attention_maps(model: Network, pixels: NDArray[np.uint8]) -> dict[str, NDArray[np.float32]]:
    """Return maps from 0 to 1 at the logits' size, by the path of the module that computes each.

    They are every sigmoid that varies over the image, averaged over its channels, and then
    `boundary` if the weights have that head.
    """
    maps, x = {}, normalise(torch.tensor(pixels)[None], model.card)

    class Recorder(fx.Interpreter):
        def run_node(self, n: fx.Node) -> Any:
            value = super().run_node(n)
            if n.target == "sigmoid" and value[0, 0].numel() > 1:
                path, _ = next(reversed(n.meta["nn_module_stack"].values()))
                maps[path] = value[0].mean(0).numpy()
            return value

    Recorder(fx.symbolic_trace(model)).run(x)
    with suppress(ValueError):  # the checkpoint has no auxiliary heads
        if (boundary := model.forward_training(x).boundary) is not None:
            maps["boundary"] = boundary[0, 0].sigmoid().numpy()
    return maps
