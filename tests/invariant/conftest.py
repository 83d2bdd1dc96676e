import pytest
import torch

from rowseed._invariant import kernels
from rowseed._native.builds import invariant as runnable


@pytest.fixture(scope="session")
def builds():
    """Each build that this processor can run."""
    return [kernels.build(name) for name in runnable.split()]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
