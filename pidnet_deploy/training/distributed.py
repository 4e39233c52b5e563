"""The processes of one run: a single one, or several under torchrun."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from pidnet_deploy.codegen.target import host
from pidnet_deploy.core.devices import parse_device
from pidnet_deploy.core.errors import PidnetError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Distributed:
    """This process's device and rank."""

    device: str
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1  # processes on this machine

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all processes."""
        if self.world_size > 1:
            tensor = tensor.to(self.device, copy=True)
            distributed.all_reduce(tensor)
        return tensor

    def on_rank0(self, action: Callable[[], Value]) -> Value:
        """Run `action` in the first process only, and broadcast its result or its error."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except PidnetError as error:
                outcome[0] = error
        if self.world_size > 1:
            distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], PidnetError):
            raise outcome[0]
        return outcome[0]

    def wrap_ddp(self, module: nn.Module) -> nn.Module:
        """Synchronise gradients across processes, and on GPUs also BN's statistics."""
        if self.world_size == 1:
            return module
        if self.device != "cpu":
            module = nn.SyncBatchNorm.convert_sync_batchnorm(module)
        return nn.parallel.DistributedDataParallel(module)


@contextmanager
def init_distributed(device: str | int | None) -> Iterator[Distributed]:
    """Choose the device, and join the process group if torchrun started several processes."""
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
    # Imported later, its default arguments would keep the group's threads alive until Python ends,
    # when they can abort the process.
    import_module("torch.distributed.nn")
    distributed.init_process_group("gloo" if gpu is None else "nccl")
    try:
        yield Distributed(name, distributed.get_rank(), size, int(os.environ["LOCAL_WORLD_SIZE"]))
    finally:
        distributed.destroy_process_group()


def has_bf16(device: str) -> bool:
    """Say whether a device has BF16 instructions, which make that the faster precision."""
    return host().has("avx512bf16") if device == "cpu" else torch.cuda.is_bf16_supported(False)
