"""Atomic saves in SB3's zip layout, and loads that run no code from the file."""

import pg_plugins._torchrl  # noqa: F401
from pg_plugins.sb3.checkpoints.models import load, parameters, save

__all__ = ["load", "parameters", "save"]
