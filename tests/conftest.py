import pytest
import torch

import pg_plugins._torchrl  # noqa: F401

# Test workers run side by side, and the networks here are tiny.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _one_thread():
    """Closing one of TorchRL's batched envs adds threads, which changes how torch rounds."""
    yield
    torch.set_num_threads(1)
