"""Trust region policy optimisation (Schulman et al., 2015)."""

from typing import Any

import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule

from pg_plugins.algorithms.npg import NPG
from pg_plugins.optim import TrustRegionStep
from pg_plugins.sb3.settings import passed_on


class TRPO(NPG):
    """:class:`NPG` with a backtracking line search: a drop-in for `sb3_contrib.TRPO`."""

    _actor_step_class = TrustRegionStep

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: float | Schedule = 1e-3,
        n_steps: int = 2048,
        batch_size: int = 128,
        gamma: float = 0.99,
        cg_max_steps: int = 15,
        cg_damping: float = 0.1,
        line_search_shrinking_factor: float = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int = 10,
        gae_lambda: float = 0.95,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = True,
        target_kl: float | Schedule = 0.01,
        sub_sampling_factor: int = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **options: Any,
    ) -> None:
        self.line_search_shrinking_factor = line_search_shrinking_factor
        self.line_search_max_iter = line_search_max_iter
        super().__init__(
            **passed_on(locals(), "line_search_shrinking_factor", "line_search_max_iter")
        )

    def _actor_settings(self) -> dict[str, Any]:
        return super()._actor_settings() | {
            "shrinking_factor": self.line_search_shrinking_factor,
            "max_tries": self.line_search_max_iter,
        }
