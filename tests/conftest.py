import os

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from backends import NAMES, Target

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", params=NAMES)
def target(request):
    """Each backend, the reference included."""
    return Target.or_skip(request.param)


@pytest.fixture(scope="session", params=[name for name in NAMES if name != "torch"])
def tuned(request):
    """Each backend but the reference."""
    return Target.or_skip(request.param)
