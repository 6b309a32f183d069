import gc
import signal

import pytest
import torch

import pg_plugins._torchrl  # noqa: F401

# Test workers run side by side, and the networks here are tiny.
torch.set_num_threads(1)
# A shell starts a background job with Ctrl-C ignored, and several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Each full collection of garbage would otherwise go through all the libraries' objects."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _one_thread():
    """Closing one of TorchRL's batched envs adds threads, which changes how torch rounds."""
    yield
    torch.set_num_threads(1)
