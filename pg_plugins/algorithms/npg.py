"""The natural policy gradient (Kakade, 2001)."""

import math
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule

from pg_plugins.objectives import TRPOLoss
from pg_plugins.optim import GradientStep, NaturalGradientStep
from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.inspection import set_mode
from pg_plugins.sb3.modules import Recipe
from pg_plugins.sb3.policies.views import is_row_wise_loss
from pg_plugins.sb3.settings import passed_on, refuse_arguments, require, require_batches
from pg_plugins.training import NaturalLearner, Rollout

_KEPT = (
    *("target_kl", "cg_max_steps", "cg_damping"),
    *("batch_size", "n_critic_updates", "sub_sampling_factor"),
)


class NPG(Algorithm):
    """One natural-gradient step of size ``target_kl`` on each rollout, then the critic's epochs.

    The critic's update leaves alone all that the actor uses, and both run with dropout off and
    batch statistics fixed. So nothing else moves the policy.

    Args:
        learning_rate: The critic's.
        batch_size: The critic's minibatch.
        n_critic_updates: The critic's epochs.
        target_kl: A number or a schedule. Annealing it lets the policy settle.
        sub_sampling_factor: The actor's step uses one step in this many.
        options: See :class:`pg_plugins.sb3.base.Algorithm`.

    :class:`pg_plugins.optim.NaturalGradientStep` describes the others.
    """

    logged_as = Algorithm.logged_as | {
        "objective": "policy_objective",
        "kl": "kl_divergence_loss",
        "stepped": "is_line_search_success",
    }
    _actor_step_class = NaturalGradientStep
    _schedules = (*Algorithm._schedules, "target_kl")
    _unused_settings = ("vf_coef", "max_grad_norm")

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: float | Schedule = 1e-3,
        *,
        n_steps: int = 1024,
        batch_size: int = 128,
        gamma: float = 0.99,
        cg_max_steps: int = 15,
        cg_damping: float = 0.1,
        n_critic_updates: int = 10,
        gae_lambda: float = 0.95,
        normalize_advantage: bool = True,
        target_kl: float | Schedule = 0.01,
        sub_sampling_factor: int = 1,
        **options: Any,
    ) -> None:
        refuse_arguments(type(self), options.keys() & self._unused_settings)
        self.target_kl, self.cg_max_steps, self.cg_damping = target_kl, cg_max_steps, cg_damping
        self.batch_size, self.n_critic_updates = batch_size, n_critic_updates
        self.sub_sampling_factor = sub_sampling_factor
        super().__init__(**passed_on(locals(), *_KEPT))

    def _check_settings(self) -> None:
        super()._check_settings()
        if not callable(size := self.target_kl):
            require(0 < size < math.inf, "target_kl", "finite and above 0", size)
        require_batches(self)

    def choose_loss(self) -> Recipe:
        return TRPOLoss, {"critic_coeff": 1.0}

    def learn_from(self, rollout: Rollout, learner: Any) -> Mapping[str, float]:
        set_mode(self.actor.module, False)
        vars(learner.actor_step).update(self._actor_settings())
        learner.step.max_grad_norm = math.inf  # A loaded PPO or A2C file may have a limit.
        epochs, factor = self.n_critic_updates, self.sub_sampling_factor
        return learner.update(rollout, epochs, self.batch_size, sub_sampling_factor=factor)

    def _actor_settings(self) -> dict[str, Any]:
        size = self.now(self.target_kl)  # A schedule may round to just below 0 at its end.
        require(-1e-12 < size < math.inf, "target_kl", "finite and at least 0 throughout", size)
        if callable(self.target_kl):
            self.logger.record("train/target_kl", size)
        solver = {"cg_max_steps": self.cg_max_steps, "cg_damping": self.cg_damping}
        return {"max_kl": max(size, 0.0), **solver}

    def _build_learner(self, **tracing: Any) -> NaturalLearner:
        loss, terms = self._loss_to_train(), ["loss_critic", "value_error"]
        critic_step = GradientStep(loss, self.policy.optimizer, terms=terms, **tracing)
        actor_step = self._actor_step_class(loss, **tracing)
        return NaturalLearner(actor_step, critic_step, is_row_wise_loss)
