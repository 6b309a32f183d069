"""Advantage actor-critic (Mnih et al., 2016)."""

from numbers import Real
from typing import Any, Self

import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule

from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.settings import passed_on, require


class A2C(Algorithm):
    """A drop-in for `stable_baselines3.A2C`, with the same arguments.

    Args:
        options: See :class:`pg_plugins.sb3.base.Algorithm`.
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: float | Schedule = 7e-4,
        n_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **options: Any,
    ) -> None:
        if use_rms_prop and "optimizer_class" not in (policy_kwargs := policy_kwargs or {}):
            policy_kwargs = policy_kwargs | _rms_prop(rms_prop_eps)
        super().__init__(**passed_on(locals(), "rms_prop_eps", "use_rms_prop"))

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str | None = "A2C",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        return super().learn(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )


def _rms_prop(eps: Any) -> dict[str, Any]:
    require(isinstance(eps, Real) and float(eps) >= 0, "rms_prop_eps", "at least 0", eps)
    settings = {"alpha": 0.99, "eps": float(eps), "weight_decay": 0}
    return {"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": settings}
