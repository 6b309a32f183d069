"""Tuned settings, as one YAML file for each algorithm and env."""

from pg_plugins.presets.api import Preset, preset

__all__ = ["Preset", "preset"]
