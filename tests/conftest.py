import os

import pytest
import torch

# Where Triton is installed, torch 2.11's pool of compile workers can hang for five minutes at exit.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

NEEDS_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_GPU)])
def gpu(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def two_threads():
    """For a test that depends on the thread count, as the size that outgrows the caches does, or that changes it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)
