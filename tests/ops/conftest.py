import numpy as np
import pytest
import torch

import peerage


@pytest.fixture(params=["reference", "cpu", pytest.param("triton", marks=pytest.mark.slow)])
def backend(request):
    """Run the test on each backend. Triton runs on the GPU if there is one, otherwise in its interpreter."""
    if request.param == "triton":
        pytest.importorskip("triton")
    device = "cuda" if request.param == "triton" and torch.cuda.is_available() else "cpu"
    # The interpreter computes in NumPy, which warns about operations that IEEE 754 defines.
    with peerage.use_backend(request.param), torch.device(device), np.errstate(all="ignore"):
        yield request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def dtype(request):
    return request.param
