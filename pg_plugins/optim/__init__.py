"""Update rules: a traced first-order step, and natural-gradient steps."""

import pg_plugins._torchrl  # noqa: F401
from pg_plugins.optim.gradient_step import GradientStep
from pg_plugins.optim.trust_region import NaturalGradientStep, TrustRegionStep

__all__ = ["GradientStep", "NaturalGradientStep", "TrustRegionStep"]
