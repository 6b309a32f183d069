"""Bootstraps the episodes that a time limit cuts short."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

Place = tuple[int, int]  # a step of the rollout, and an env


@dataclass
class TimeLimits:
    """A cut episode would have gone on, so it is also worth the value of the state it reached.

    Each such value counts once. Either `add_to` puts it into a reward, as Stable-Baselines3 does,
    or it is still `waiting` when the estimator runs, which is then given it as a next value.

    Attributes:
        inputs: What the critic was given for each of those states.
    """

    waiting: dict[Place, float] = field(default_factory=dict)
    added: dict[Place, float] = field(default_factory=dict)
    inputs: dict[Place, Sequence[np.ndarray]] = field(default_factory=dict)

    def add_to(self, rewards: np.ndarray, gamma: float) -> None:
        """Add the waiting values, discounted, to the rewards of one step or of the rollout."""
        for (step, env), value in self.waiting.items():
            rewards[(step, env) if rewards.ndim == 2 else env] += gamma * value
        self.added |= self.waiting
        self.waiting = {}
