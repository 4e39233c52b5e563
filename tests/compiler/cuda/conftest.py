import pytest
import torch
from torch.nn import functional

from pidnet_deploy.runtime.torch_settings import plain_torch


@pytest.fixture(autouse=True)
def _cudnn():
    """Give cuDNN's two operators a CPU form, so that our calls meet their real schemas."""

    def fused(x, weight, skip, alpha, bias, *geometry):
        assert x.is_contiguous(memory_format=torch.channels_last)
        assert weight.is_contiguous(memory_format=torch.channels_last)
        sums = functional.conv2d(x, weight, bias, *geometry) + alpha * skip
        return torch.where(sums > 0, sums, 0)  # which drops NaN, as cuDNN does

    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_convolution_add_relu", fused, "CPU")
    library.impl("cudnn_convolution_relu", lambda x, w, *rest: fused(x, w, 0, 0, *rest), "CPU")
    with plain_torch(0 if torch.cuda.is_available() else None):
        yield
    library._destroy()
