"""Stable-Baselines3's and sb3-contrib's own tests on our classes: `python -m tests.upstream`."""
