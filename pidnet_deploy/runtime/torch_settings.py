"""The state in which our backends and training call torch."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.workers import FIRST_PID, at_fork
from pidnet_deploy.runtime.gpu.driver import OUT_OF_MEMORY, GpuMemoryError

# Hold this around `plain_torch`, as some settings are global. Only a bare `with` survives Ctrl-C.
settings_lock = threading.Lock()
at_fork(after_in_child=lambda: settings_lock._at_fork_reinit())  # type: ignore[attr-defined]


def require_cuda() -> None:
    """Refuse a build of torch that cannot reach the GPU."""
    if not torch.cuda.is_available():
        raise PidnetError(
            f"torch {torch.__version__} cannot use the GPU; install a CUDA build that the driver"
            " supports"
        )


@contextmanager
def cudnn_benchmark() -> Iterator[None]:
    """Let cuDNN time its kernels for each new shape, and then restore the application's setting."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def plain_torch(gpu: int | None, threads: int | None = None) -> ExitStack:
    """Turn off TF32, autocast and gradients, and then restore the application's own settings.

    This is no generator: one left suspended by Ctrl-C would restore them during a later call.
    """
    if os.getpid() != FIRST_PID:  # after a fork, OpenMP would wait for the parent's threads
        threads = 1
    conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with ExitStack() as stack:
        stack.push(_translate_out_of_memory)
        if gpu is not None:
            stack.enter_context(torch.cuda.device(gpu))
        stack.enter_context(torch.autocast("cpu" if gpu is None else "cuda", enabled=False))
        stack.enter_context(torch.no_grad())
        stack.callback(setattr, conv, "fp32_precision", conv.fp32_precision)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        conv.fp32_precision = "ieee"
        torch.set_num_threads(threads or torch.get_num_threads())
        return stack.pop_all()


def _translate_out_of_memory(kind: object, error: BaseException | None, trace: object) -> None:
    if isinstance(error, torch.OutOfMemoryError):
        raise GpuMemoryError(OUT_OF_MEMORY) from error
