"""The shell that makes TorchRL parts into Stable-Baselines3 algorithms."""

import pg_plugins._torchrl  # noqa: F401
