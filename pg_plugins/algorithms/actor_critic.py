"""Actor-critic with k-step TD targets."""

from typing import Any

from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule

from pg_plugins.estimators import KStepTD
from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.modules import Recipe
from pg_plugins.sb3.settings import passed_on


class ActorCritic(Algorithm):
    """The actor follows ``A log pi``, and the critic the semi-gradient of ``(V - y)^2 / 2``.

    For advantages that are a learned Q minus V, pass ``advantage_class=QMinusV``.

    Args:
        learning_rate: The actor's.
        critic_learning_rate: The critic's. With ``None``, it is the actor's.
        n_steps: The steps of each env between updates.
        k: How many rewards a target adds up before it bootstraps. ``None`` goes on to the end of
            the episode or of the rollout.
        gae_lambda: Use GAE in place of the k-step estimator.
        options: See :class:`pg_plugins.sb3.base.Algorithm`.
    """

    _optional_settings = Algorithm._optional_settings | {"k", "gae_lambda"}

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: float | Schedule = 3e-4,
        *,
        critic_learning_rate: float | Schedule | None = 1e-3,
        n_steps: int = 32,
        k: int | None = 16,
        gamma: float = 0.99,
        gae_lambda: float | None = None,
        max_grad_norm: float = 0.5,
        **options: Any,
    ) -> None:
        self.k = k
        super().__init__(**passed_on(locals(), "k"))

    def choose_estimator(self) -> Recipe:
        return (KStepTD, {"k": self.k}) if self.gae_lambda is None else super().choose_estimator()
