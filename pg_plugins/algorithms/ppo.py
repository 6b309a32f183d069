"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Mapping
from typing import Any

import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule
from torchrl.objectives import KLPENPPOLoss

from pg_plugins.functional.surrogates import adapted_kl_coefficient
from pg_plugins.functional.transfers import on_host
from pg_plugins.objectives import PPOClipLoss, PPOPenaltyLoss
from pg_plugins.ranks import Moments
from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.modules import Recipe
from pg_plugins.sb3.rollouts.old_policy import for_each_step
from pg_plugins.sb3.settings import passed_on, require, require_batches
from pg_plugins.training import Learner, Rollout

_KEPT = (
    *("batch_size", "n_epochs", "target_kl", "clip_range", "clip_range_vf"),
    *("kl_penalty", "kl_penalty_target", "recompute_advantages"),
)
_LEAST_BETA = 1e-30  # TorchRL halves it down to 0, from where no doubling brings it back.


class PPO(Algorithm):
    """PPO with GAE: a drop-in for `stable_baselines3.PPO`, with the same arguments.

    Args:
        kl_penalty: Use PPO-Penalty in place of clipping, with this weight on the KL divergence.
        kl_penalty_target: After each update, double or halve that weight to approach this KL.
        recompute_advantages: Estimate them afresh before each epoch (Andrychowicz et al., 2021).
        options: See :class:`pg_plugins.sb3.base.Algorithm`.
    """

    logged_as = Algorithm.logged_as | {
        "loss_objective": "policy_gradient_loss",
        "kl_approx": "approx_kl",
        "loss": "loss",
    }
    _optional_settings = Algorithm._optional_settings | {
        *("batch_size", "clip_range_vf", "target_kl", "kl_penalty", "kl_penalty_target")
    }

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
        super().__init__(**passed_on(locals(), *_KEPT))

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

    def choose_loss(self) -> Recipe:
        settings = {"clip_value": self.now(self.clip_range_vf)}
        if self.kl_penalty_target and issubclass(self.loss_class or object, KLPENPPOLoss):
            settings["dtarg"] = self.kl_penalty_target
        if self.kl_penalty is not None:
            return PPOPenaltyLoss, settings | {"kl_coeff": self.kl_penalty}
        return PPOClipLoss, settings | {"clip_epsilon": self.now(self.clip_range)}

    def learn_from(self, rollout: Rollout, learner: Learner) -> Mapping[str, float]:
        statistics = learner.update(
            *(rollout, self.n_epochs, self.batch_size),
            target_kl=self.target_kl,
            between_epochs=self._between_epochs,
        )

        # Stable-Baselines3 logs the KL of the last epoch, and the loss of the last minibatch.
        last_epoch, given = statistics.epochs[-1], self._setting_changes.latest["loss"]
        statistics["loss"] = last_epoch[-1]["loss"]
        if kls := [stats["kl_approx"] for stats in last_epoch if "kl_approx" in stats]:
            statistics["kl_approx"] = sum(kls) / len(kls)
        if statistics.stopped_early and self.verbose >= 1:
            epoch = len(statistics.epochs) - 1
            print(f"Early stopping in epoch {epoch}: the KL reached {kls[-1]:.2f}")
        if self.clip_range_vf is not None:
            statistics["clip_range_vf"] = given["clip_value"]
        if isinstance(self.loss_module, KLPENPPOLoss):  # It adapts the weight at each minibatch.
            self.kl_penalty = self._ranks.broadcast(max(self.loss_module.beta.item(), _LEAST_BETA))
        if self.kl_penalty is None:
            return statistics | {"clip_range": given["clip_epsilon"]}
        statistics["kl_penalty"] = self.kl_penalty
        if self.kl_penalty_target and isinstance(self.loss_module, PPOPenaltyLoss):
            kl = self._mean_kl(rollout, self.loss_module)
            self.kl_penalty = adapted_kl_coefficient(self.kl_penalty, kl, self.kl_penalty_target)
        return statistics

    def _mean_kl(self, rollout: Any, loss: PPOPenaltyLoss) -> float:
        each = on_host(for_each_step(loss.kl, rollout, self.actor.module, self.trace))
        counted = each.ravel() if rollout.mask is None else each[rollout.mask]
        return float(self._ranks.pooled(Moments.of(counted)).mean)

    def _between_epochs(self) -> Rollout | None:
        self._n_updates += 1  # Stable-Baselines3 counts each epoch as an update.
        if not self.recompute_advantages:
            return None
        rollout, gamma = self._latest_rollout(), self.advantage_kwargs.get("gamma", self.gamma)
        self._current_advantages().estimate_again(rollout, self._policy_calls(), gamma)
        return rollout
