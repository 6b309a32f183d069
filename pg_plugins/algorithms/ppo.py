"""Proximal policy optimisation (Schulman et al., 2017)."""

from typing import Any

import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from pg_plugins.functional.surrogates import adapted_kl_coefficient
from pg_plugins.objectives import PPOClipLoss, PPOPenaltyLoss
from pg_plugins.optim.stats import Stats
from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.parts import Recipe
from pg_plugins.sb3.rollouts.minibatches import Minibatches
from pg_plugins.sb3.rollouts.rollout import Rollout
from pg_plugins.sb3.settings import require, require_batches

_LOGGED_AS = {
    "entropy": "entropy_loss",
    "loss_objective": "policy_gradient_loss",
    "value_error": "value_loss",
    "kl_approx": None,
    "loss": None,
}


class PPO(Algorithm):
    """PPO with GAE: a drop-in for `stable_baselines3.PPO`, with the same arguments.

    Args:
        kl_penalty: Use PPO-Penalty in place of clipping, with this weight on the KL divergence.
        kl_penalty_target: After each update, double or halve that weight to approach this KL.
        recompute_advantages: Estimate them afresh before each epoch (Andrychowicz et al., 2021).
        options: See :class:`pg_plugins.sb3.base.Algorithm`.
    """

    _optional_settings = (
        *Algorithm._optional_settings,
        *("batch_size", "clip_range_vf", "target_kl", "kl_penalty", "kl_penalty_target"),
    )

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int | None = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        kl_penalty: float | None = None,
        kl_penalty_target: float | None = None,
        recompute_advantages: bool = False,
        **options: Any,
    ) -> None:
        self.batch_size, self.n_epochs, self.target_kl = batch_size, n_epochs, target_kl
        self.clip_range, self.clip_range_vf = clip_range, clip_range_vf
        self.kl_penalty, self.kl_penalty_target = kl_penalty, kl_penalty_target
        self.recompute_advantages = recompute_advantages
        super().__init__(
            policy,
            env,
            learning_rate,
            n_steps,
            gamma,
            gae_lambda,
            normalize_advantage=normalize_advantage,
            ent_coef=ent_coef,
            vf_coef=vf_coef,
            max_grad_norm=max_grad_norm,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
            **options,
        )

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.normalize_advantage and self.batch_size is not None:
            expected = "greater than 1 to normalise advantages"
            require(self.batch_size > 1, "batch_size", expected, self.batch_size)
        if self.kl_penalty_target is not None:
            expected = "above 0 when there is a kl_penalty_target"
            require(bool(self.kl_penalty), "kl_penalty", expected, self.kl_penalty)
        require_batches(self)
        self.clip_range = FloatSchedule(self.clip_range)
        if self.clip_range_vf is not None:
            self.clip_range_vf = FloatSchedule(self.clip_range_vf)

    def _loss(self) -> Recipe:
        settings = self._coefficients() | {"clip_value": self._now(self.clip_range_vf)}
        if self.kl_penalty is not None:
            return PPOPenaltyLoss, settings | {"kl_coeff": self.kl_penalty}
        return PPOClipLoss, settings | {"clip_epsilon": self._now(self.clip_range)}

    def _update(self, rollout: Rollout) -> None:
        loss = self.loss_module
        if isinstance(loss, PPOPenaltyLoss):
            key = loss.tensor_keys.old_distribution
            rollout.extras[key] = self._for_each_step(rollout, lambda b: loss.remember(b)[key])
        self._run_epochs(rollout)
        if isinstance(loss, PPOPenaltyLoss):
            self.logger.record("train/kl_penalty", self.kl_penalty)
            if self.kl_penalty and self.kl_penalty_target:
                kl = rollout.mean(self._for_each_step(rollout, loss.kl))
                self.kl_penalty = adapted_kl_coefficient(
                    self.kl_penalty, kl, self.kl_penalty_target
                )
        else:
            self.logger.record("train/clip_range", self._given["loss", "clip_epsilon"])
        if self.clip_range_vf is not None:
            self.logger.record("train/clip_range_vf", self._given["loss", "clip_value"])

    def _run_epochs(self, rollout: Rollout) -> None:
        step, too_far = self._gradient_step(), False
        history: list[Stats] = []
        minibatches, limit = Minibatches(step, rollout, self.batch_size), self.target_kl
        with step.updating(self.batch_size or rollout.buffer.rewards.size, limit is not None):
            for epoch in range(self.n_epochs):
                if epoch and self.recompute_advantages:
                    self._estimate_again(rollout)
                    minibatches = Minibatches(step, rollout, self.batch_size)
                epoch_start = len(history)
                for stats in minibatches:
                    history.append(stats)
                    if too_far := limit is not None and (kl := stats["kl_approx"]) > 1.5 * limit:
                        break
                    step.apply()
                self._n_updates += 1
                if too_far:
                    if self.verbose >= 1:
                        print(f"Early stopping in epoch {epoch}: the KL reached {kl:.2f}")
                    break
        self._record(history, _LOGGED_AS)
        kls = [stats["kl_approx"] for stats in history[epoch_start:]]
        self.logger.record("train/approx_kl", sum(kls) / len(kls))
        self.logger.record("train/loss", history[-1]["loss"])
