import torch

from .protocol import Backend, BackendUnavailable


def load(device: torch.device) -> Backend:
    raise BackendUnavailable("it is not part of this build")
