"""The state in which our backends and training call torch."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.runtime.gpu.driver import OUT_OF_MEMORY, GpuMemoryError

_settings = threading.Lock()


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


@contextmanager
def plain_torch(gpu: int | None, threads: int | None = None) -> Iterator[None]:
    """Turn off TF32, autocast and gradients, and then restore the application's own settings."""
    conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    device = nullcontext() if gpu is None else torch.cuda.device(gpu)
    no_autocast = torch.autocast("cpu" if gpu is None else "cuda", enabled=False)
    with _settings, device, no_autocast, torch.no_grad():
        before = conv.fp32_precision, torch.get_num_threads()
        conv.fp32_precision = "ieee"
        torch.set_num_threads(threads or before[1])
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise GpuMemoryError(OUT_OF_MEMORY) from error
        finally:
            conv.fp32_precision = before[0]
            torch.set_num_threads(before[1])
