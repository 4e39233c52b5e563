"""Reading widths and depths from the shapes of a checkpoint's tensors."""

from pidnet_deploy.models.architecture import StateDict
from pidnet_deploy.models.config import MAX_WIDTH, Block, BoundaryConfig


class Shapes:
    """Reads widths and depths from a state dict that may be incomplete or damaged."""

    def __init__(self, state: StateDict) -> None:
        self._shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}

    def has(self, *prefixes: str) -> bool:
        """Say whether any key starts with one of these."""
        return any(key.startswith(prefixes) for key in self._shapes)

    def width(self, unit: str, default: int = 1) -> int:
        """Return the output width of a unit's conv."""
        shape = self._shapes.get(f"{unit}.conv.weight", ())
        return shape[0] if len(shape) == 4 and 1 <= shape[0] <= MAX_WIDTH else default

    def block(self, name: str, inputs: int | None, outputs: int | None = None) -> Block:
        """Read a residual block. `inputs` is None if it is strided; `outputs` sets its width."""
        kernel = self._shapes.get(f"{name}.conv1.conv.weight", ())[2:]
        bottleneck = kernel == (1, 1) or self.has(f"{name}.conv3.")
        convs = range(1, 4 if bottleneck else 3)
        *inner, width = (self.width(f"{name}.conv{n}", inputs or 1) for n in convs)
        width = outputs or width
        conv = self.has(f"{name}.shortcut.") or width != inputs
        return Block(tuple(inner), width, "conv" if conv else "identity")

    def stage(self, name: str, inputs: int | None, min_depth: int = 1) -> tuple[Block, ...]:
        """Read the numbered blocks under `name`, and guess at absent ones up to `min_depth`."""
        numbers = {key[len(name) :].split(".")[0] for key in self._shapes if key.startswith(name)}
        blocks: list[Block] = []
        for index in range(max(sum(map(str.isdecimal, numbers)), min_depth)):
            blocks.append(self.block(f"{name}{index}", inputs))
            inputs = blocks[-1].width
        return tuple(blocks)

    def boundary(self, trunk: int, width: int) -> BoundaryConfig | None:
        """Read the `AdbBag` under `adb`, if there is one, whose branches are this wide."""
        if not self.has("adb."):
            return None
        third = self.block("adb.block3", trunk)
        fourth = self.block("adb.block4", third.width)
        blocks = third, fourth, self.block("adb.block5", fourth.width, width)
        head = self.width("boundary_head.hidden", third.width)
        return BoundaryConfig(blocks, self.width("adb.bag.mix"), head)
