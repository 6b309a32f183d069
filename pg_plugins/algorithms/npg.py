"""The natural policy gradient (Kakade, 2001)."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor
from torch.nn.parameter import is_lazy

from pg_plugins.objectives import TRPOLoss
from pg_plugins.optim import NaturalGradientStep
from pg_plugins.optim.backup import Backup
from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.inspection import set_mode
from pg_plugins.sb3.parts import Recipe
from pg_plugins.sb3.rollouts.images import in_pieces
from pg_plugins.sb3.rollouts.minibatches import Minibatches
from pg_plugins.sb3.rollouts.rollout import Rollout, as_tensordict
from pg_plugins.sb3.settings import refuse_arguments, require, require_batches

_LOGGED_AS = {
    "objective": "policy_objective",
    "kl": "kl_divergence_loss",
    "stepped": "is_line_search_success",
    "value_error": "value_loss",
    "loss": None,
}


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
        options["normalize_advantage"] = normalize_advantage
        super().__init__(policy, env, learning_rate, n_steps, gamma, gae_lambda, **options)

    def _check_settings(self) -> None:
        super()._check_settings()
        if not callable(size := self.target_kl):
            require(0 < size < math.inf, "target_kl", "finite and above 0", size)
        require_batches(self)

    def _loss(self) -> Recipe:
        return TRPOLoss, self._coefficients() | {"critic_coeff": 1.0}

    def _actor_step(self, **settings: Any) -> NaturalGradientStep:
        return self._natural_step(NaturalGradientStep, **settings)

    def _update(self, rollout: Rollout) -> None:
        set_mode(self._trained_policy(), False)
        size: Any = self._now(self.target_kl)  # A schedule may round to just below 0 at its end.
        require(-1e-12 < size < math.inf, "target_kl", "finite and at least 0 throughout", size)
        if callable(self.target_kl):
            self.logger.record("train/target_kl", size)
        actor_step = self._actor_step(
            max_kl=max(size, 0.0), cg_max_steps=self.cg_max_steps, cg_damping=self.cg_damping
        )
        backup = Backup([p for p in self.policy.parameters() if not is_lazy(p)], [])
        self._record([self._step_actor(actor_step, rollout)], _LOGGED_AS)
        if self.loss_module.critic_network is not None:
            try:
                self._fit_critic(rollout, actor_step.weights)
            except ValueError:
                backup.restore()  # The two updates stand or fall together.
                raise
        self._n_updates += 1

    def _step_actor(self, step: NaturalGradientStep, rollout: Rollout) -> dict[str, float]:
        rows, counted = rollout.masked_rows(), rollout.counted()
        chosen: Any = slice(None) if rollout.is_private else np.arange(len(rows["action"]))
        if self.sub_sampling_factor > 1:
            chosen = np.random.permutation(len(rows["action"]))[:: self.sub_sampling_factor]
            counted = np.intersect1d(chosen, counted)
        if rollout.is_private and (pieces := in_pieces(self.loss_module, rows, counted)):
            return step.over_pieces(pieces)
        return step(as_tensordict({key: x[chosen] for key, x in rows.items()}, self.device))

    def _fit_critic(self, rollout: Rollout, held: list[Tensor]) -> None:
        step, history = self._gradient_step("loss_critic", "value_error"), []
        step.held[:], step.max_grad_norm = held, math.inf
        minibatches = Minibatches(step, rollout, self.batch_size)
        with step.updating(self.batch_size):
            for _ in range(self.n_critic_updates):
                for stats in minibatches:
                    history.append(stats)
                    step.apply()
        self._record(history, _LOGGED_AS)
