"""PPO under the names and signatures that sb3-contrib gives it with masks and with memory."""

from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import ppo_mask
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule

from pg_plugins.algorithms.ppo import PPO
from pg_plugins.sb3.policies.context import as_states, blank_memory, recurrent_states
from pg_plugins.sb3.policies.memory import RECURRENT_POLICIES
from pg_plugins.sb3.settings import BadSetting, passed_on, require

# SB3's own loop does not pass on `use_masking`. A user may later give that class's name to ours.
_learn_with_masks: Any = ppo_mask.MaskablePPO.learn


class MaskablePPO(PPO):
    """`PPO(use_masking=True)` as a drop-in for `sb3_contrib.MaskablePPO`."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        **ppo_mask.MaskablePPO.policy_aliases,
        **RECURRENT_POLICIES,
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
        use_masking: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**passed_on(locals()))

    def _check_settings(self) -> None:
        if isinstance(self.action_space, spaces.Box):
            raise BadSetting(
                "The algorithm only supports Discrete, MultiDiscrete and MultiBinary actions. To "
                "mask the choices in a Dict or Tuple action, use PPO(use_masking=True)."
            )
        holds = issubclass(self.policy_class, tuple(self.policy_aliases.values()))
        expected = "a MaskableActorCriticPolicy (PPO(use_masking=True) takes any policy)"
        require(holds, "policy", expected, self.policy_class)
        expected = "True here: `learn` takes use_masking=False"
        require(self.use_masking, "use_masking", expected, self.use_masking)
        super()._check_settings()

    def _setup_model(self) -> None:
        is_dict = isinstance(self.observation_space, spaces.Dict)
        stock = MaskableDictRolloutBuffer if is_dict else MaskableRolloutBuffer
        self.rollout_buffer_class = self.rollout_buffer_class or stock
        super()._setup_model()

    def learn(  # type: ignore[override]
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "MaskablePPO",
        reset_num_timesteps: bool = True,
        use_masking: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """With `use_masking=False`, every action is legal in this call."""
        arguments = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps
        with self._learning(total_timesteps, reset_num_timesteps):
            return _learn_with_masks(self, *arguments, use_masking, progress_bar)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        arguments = observation, state, episode_start, deterministic
        return super().predict(*arguments, action_masks=action_masks)


class RecurrentPPO(PPO):
    """PPO with a recurrent policy, as a drop-in for `sb3_contrib.RecurrentPPO`."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict(RECURRENT_POLICIES)

    def __init__(
        self,
        policy: str | type[RecurrentActorCriticPolicy],
        env: Any,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 128,
        batch_size: int | None = 128,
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
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**passed_on(locals()))

    def _setup_model(self) -> None:
        holds = issubclass(self.policy_class, RecurrentActorCriticPolicy)
        require(holds, "policy", f"recurrent: one of {list(RECURRENT_POLICIES)}", self.policy_class)
        super()._setup_model()
        # A subclass's own `train` or `collect_rollouts` expects sb3-contrib's buffer.
        if kind := _RECURRENT_BUFFERS.get(type(self.rollout_buffer)):
            layers, _, size = self.policy.lstm_hidden_state_shape  # type: ignore[misc]
            self.rollout_buffer = kind(
                *(self.n_steps, self.observation_space, self.action_space),
                (self.n_steps, layers, self.n_envs, size),
                *(self.device, self.gae_lambda, self.gamma, self.n_envs),
            )

    @property
    def _last_lstm_states(self) -> RNNStates:
        if self._memory:
            return as_states(self._memory, self.device)
        return recurrent_states(blank_memory(self.policy, self.n_envs))

    @_last_lstm_states.setter
    def _last_lstm_states(self, states: RNNStates) -> None:
        self._memory = [x.transpose(0, 1).numpy(force=True) for pair in states for x in pair]


_RECURRENT_BUFFERS: dict[type, Any] = {
    RolloutBuffer: RecurrentRolloutBuffer,
    DictRolloutBuffer: RecurrentDictRolloutBuffer,
}
