import torch

import pg_plugins._torchrl  # noqa: F401

# Test workers run side by side, and the networks here are tiny.
torch.set_num_threads(1)
