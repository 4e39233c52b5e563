"""The processes of one run: a single one, or several under torchrun."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from pidnet_deploy.compiler.cpu.target import host
from pidnet_deploy.core.devices import parse_device
from pidnet_deploy.core.errors import PidnetError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Distributed:
    """This process's place."""

    device: str
    rank: int = 0
    size: int = 1
    neighbours: int = 1  # processes on this machine

    def total(self, tensor: Tensor) -> Tensor:
        """Add a tensor up over all processes."""
        if self.size > 1:
            tensor = tensor.to(self.device, copy=True)
            distributed.all_reduce(tensor)
        return tensor

    def lead(self, action: Callable[[], Value]) -> Value:
        """Act in the first process only. All get its result, or its error."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except PidnetError as error:
                outcome[0] = error
        if self.size > 1:
            distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], PidnetError):
            raise outcome[0]
        return outcome[0]

    def spread(self, module: nn.Module) -> nn.Module:
        """Share gradients, and on GPUs also BN's statistics."""
        if self.size == 1:
            return module
        if self.device != "cpu":
            module = nn.SyncBatchNorm.convert_sync_batchnorm(module)
        return nn.parallel.DistributedDataParallel(module)


@contextmanager
def join(device: str | int | None) -> Iterator[Distributed]:
    """Choose the device, and meet the other processes if torchrun started some."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    gpu = parse_device(device) if device is not None else 0 if torch.cuda.is_available() else None
    if gpu is not None:
        gpu = int(os.environ["LOCAL_RANK"]) if size > 1 else gpu
        if gpu >= torch.cuda.device_count():
            raise PidnetError(
                f"there is no GPU {gpu}: torch {torch.__version__} sees {torch.cuda.device_count()}"
            )
        torch.cuda.set_device(gpu)
    name = "cpu" if gpu is None else f"cuda:{gpu}"
    if size == 1:
        yield Distributed(name)
        return
    distributed.init_process_group("gloo" if gpu is None else "nccl")
    try:
        yield Distributed(name, distributed.get_rank(), size, int(os.environ["LOCAL_WORLD_SIZE"]))
    finally:
        distributed.destroy_process_group()


def has_bf16(device: str) -> bool:
    """Say whether a device computes in BF16 by itself, which makes that the faster precision."""
    return host().has("avx512bf16") if device == "cpu" else torch.cuda.is_bf16_supported(False)
