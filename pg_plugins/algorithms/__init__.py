"""The algorithms. Each wires one estimator, one loss and one update rule to SB3's signature."""

from pg_plugins.algorithms.a2c import A2C
from pg_plugins.algorithms.actor_critic import ActorCritic
from pg_plugins.algorithms.contrib import MaskablePPO, RecurrentPPO
from pg_plugins.algorithms.npg import NPG
from pg_plugins.algorithms.ppo import PPO
from pg_plugins.algorithms.reinforce import REINFORCE
from pg_plugins.algorithms.trpo import TRPO

__all__ = ["A2C", "NPG", "PPO", "REINFORCE", "TRPO", "ActorCritic", "MaskablePPO", "RecurrentPPO"]
