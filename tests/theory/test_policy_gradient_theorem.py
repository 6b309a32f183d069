"""The exact mean of REINFORCE's real update, against the gradient from dynamic programming."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from pg_plugins import REINFORCE
from tests.mdp import MASK, MDP
from tests.theory.toys import tables, tabular, update


class EveryEpisode(gym.Env):
    """Walks through the states of the episodes in `unseen`, until the policy has played each.

    An episode is a tuple of (state, action, next state). The actions are the policy's own.
    """

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self, mdp, episodes):
        self.mdp, self.unseen, self.log = mdp, set(episodes), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ahead = list(min(self.unseen))
        return self.ahead[0][0], {}

    def step(self, action):
        state, _, reached = self.ahead.pop(0)
        self.log.append((state, int(action), reached))
        return reached, float(self.mdp.reward[self.log[-1]]), not self.ahead, False, {}


def probabilities(mdp, logits):
    data, probability = mdp.trajectories(logits)
    keys = "observation", "action", ("next", "observation")
    steps = np.stack([data[key] for key in keys], -1)
    episodes = (row[mask].tolist() for row, mask in zip(steps, data[MASK].numpy(), strict=True))
    return {tuple(map(tuple, x)): float(p) for x, p in zip(episodes, probability, strict=True)}


def mean_update(mdp, logits, **options):
    """Train on each possible episode from the same weights, and weight it by its probability."""
    chances = probabilities(mdp, logits)
    env = EveryEpisode(mdp, chances)
    model = tabular(REINFORCE, [env], n_episodes=1, learning_rate=1.0, gamma=mdp.gamma, **options)
    model.policy.action_net.weight.data.copy_(logits.T)
    start, total = copy.deepcopy(model.policy.state_dict()), 0
    while env.unseen:
        model.policy.load_state_dict(start)
        episode = tuple(update(model, [env])[0])
        if episode in env.unseen:
            env.unseen.remove(episode)
            total += chances[episode] * (tables(model)[0] - logits.numpy())
    return total


@pytest.mark.parametrize(
    ("gamma", "options", "unbiased"),
    [
        (0.5, {"discount_gradient": True, "baseline": None}, True),
        (0.5, {"discount_gradient": True, "baseline": "value"}, True),
        (0.5, {"discount_gradient": False, "baseline": None}, False),
        (1.0, {"discount_gradient": False, "baseline": None}, True),
    ],
)
def test_training_needs_the_outer_discount_unless_gamma_is_one(gamma, options, unbiased):
    mdp, logits = MDP.random(gamma=gamma)
    logits = logits / 4  # Near uniform, so that each sequence of actions soon comes up.
    mean, gradient = mean_update(mdp, logits, **options), mdp.gradient(logits).numpy()
    if unbiased:
        assert_allclose(mean, gradient, atol=1e-6)
    else:
        assert np.abs(mean - gradient).max() > 1e-2
