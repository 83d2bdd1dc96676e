import pytest
import torch

from rowseed._invariant import kernels


@pytest.fixture(scope="session")
def builds():
    """Each build that this processor can run."""
    return [kernels.build(name) for name in kernels.native().runnable_variants().split()]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
