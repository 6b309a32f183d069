"""Collects a rollout as Stable-Baselines3 does, with the same `locals` for callbacks."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from pg_plugins.functional.returns import episode_step
from pg_plugins.sb3.generators import OwnGenerators
from pg_plugins.sb3.inspection import is_passive, is_silent, is_stock, runs_foreign_code, set_mode
from pg_plugins.sb3.policies.context import MEMORY, recurrent_states
from pg_plugins.sb3.policies.features import env_action_space
from pg_plugins.sb3.policies.masks import MaskFormat
from pg_plugins.sb3.policy_calls import PolicyCalls
from pg_plugins.sb3.predicting import env_actions
from pg_plugins.sb3.rollouts.carrying import Carrying
from pg_plugins.sb3.rollouts.horizons import FixedSteps
from pg_plugins.sb3.rollouts.recording import Recording
from pg_plugins.sb3.rollouts.rollout import Rollout


class Collecting(OwnGenerators, OnPolicyAlgorithm):
    """Only the actor runs at each step, unless something may need the values there and then."""

    _last_obs: Any
    _last_episode_starts: Any
    _episode_steps: np.ndarray | None = None  # each env's t, if the algorithm needs it
    _memory: Sequence[np.ndarray] = ()  # a recurrent policy's, after the latest step
    _looked_at: tuple[Any, float, bool] = None, 0, True
    use_masking: bool

    @cached_property
    def _mask_format(self) -> MaskFormat:
        return MaskFormat(env_action_space(self))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_mask_format", "_looked_at"]

    @abstractmethod
    def _policy_calls(self) -> PolicyCalls: ...

    @abstractmethod
    def _bootstrap_factor(self) -> float:
        """What a truncated episode's last reward gains, for each unit of the last state's value."""

    @abstractmethod
    def _estimate(self, rollout: Rollout, last_values: np.ndarray, horizon: FixedSteps) -> None:
        """Fill the buffer's advantages and returns."""

    @abstractmethod
    def _update_statistics(self) -> None:
        """Add the latest rollout's observations to the normaliser's statistics, once."""

    def _horizon(self, env: VecEnv, buffer: RolloutBuffer, n_steps: int) -> FixedSteps:
        return FixedSteps(env, n_steps)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        assert self._last_obs is not None, "No previous observation was provided"
        use_masking = use_masking and self.use_masking
        with self._own_generators():
            return self._collect(env, callback, rollout_buffer, n_rollout_steps, use_masking)

    def _collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool,
    ) -> bool:
        horizon = self._horizon(env, rollout_buffer, n_rollout_steps)
        silent, meddles = is_silent(callback), self._may_meddle(env)
        calls = self._policy_calls()
        # A short rollout gains a tenth if a mode that nothing reads is left as it is.
        is_unseen = silent and not meddles and calls.is_all_known and calls.forward.holds()
        self._start_rollout(env, callback, rollout_buffer, sets_mode=not is_unseen)
        calls, policy, n_steps = self._policy_calls(), self.policy, 0
        if not is_unseen:
            calls.check()
        carrying = Carrying(self, calls.policy, env, use_masking) if calls.context_keys else None
        watched = not (is_passive(callback) and is_stock(rollout_buffer, "add"))
        recording = Recording(self, rollout_buffer, horizon, carrying)
        self._last_obs = recording.checked(self._last_obs)
        later = recording.plan_evaluation(calls, meddles)
        with_values = watched or not later

        while horizon.wants(n_steps):
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self._reset_noise(env)
            if watched:
                calls = self._policy_calls()
                calls.check()
                obs_tensor = obs_as_tensor(self._last_obs, self.device)
            given = carrying.step() if carrying else ()
            actions, unsquashed, *evaluation = calls.act(
                self._last_obs, given, with_values, watched
            )
            if carrying:
                evaluation, action_masks = carrying.keep_memory(evaluation), carrying.masks
            if watched:
                evaluation = values, log_probs = [self._tensor(array) for array in evaluation]
                if carrying and carrying.remembers:
                    lstm_states = self._as_states(self._memory)
                    episode_starts = self._tensor(self._last_episode_starts.astype(np.float32))
            clipped_actions = env_actions(calls.policy, self.action_space, actions)

            if later and later.takes_notes:
                later.note(actions, given)

            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += recording.count(dones)
            if not silent:
                callback.update_locals(locals())
                if not callback.on_step():
                    # The env has moved on, so a later `learn` must start from where it is now.
                    starts = [*rollout_buffer.episode_starts[:n_steps], self._last_episode_starts]
                    self._count_episode_steps(np.array(starts))
                    self._last_obs, self._last_episode_starts = new_obs, recording.starts(dones)
                    return False

            self._update_info_buffer(recording.counted_infos(infos), dones)
            n_steps += 1
            if not silent:
                idx, done = len(dones) - 1, dones[-1]  # what SB3's loop over the envs leaves
            if meddles and not watched:
                if later and not (self.policy is policy and later.is_current()):
                    recording.catch_up(unsquashed)
                    later, with_values = None, True
                if not later:
                    calls = self._policy_calls()
                    calls.check()
            if True in dones.tolist():
                recording.bootstrap(self._policy_calls(), rewards, dones, infos)
            recording.add(actions, unsquashed, rewards, evaluation)
            self._last_obs = recording.checked(new_obs, actions)
            self._last_episode_starts = recording.starts(dones)

        if watched:
            calls = self._policy_calls()
            calls.check()
        given = carrying.latest(self._last_episode_starts) if carrying else ()
        last_inputs = *calls.parts(self._last_obs), *given
        last_values = calls.values(*last_inputs)
        self._estimate(recording.finish(watched, last_inputs), last_values, horizon)
        if not silent:
            if not watched:  # what SB3's last step leaves in `locals`
                obs_tensor = obs_as_tensor(recording.latest_observation(), self.device)
                log_probs = self._tensor(rollout_buffer.log_probs[n_steps - 1].copy())
            values = self._tensor(last_values[:, None])
            actions = actions.reshape(-1, 1) if actions.ndim == 1 else actions
            callback.update_locals(locals())
            callback.on_rollout_end()
        return True

    def _may_meddle(self, env: VecEnv) -> bool:
        """Whether the env's code may change the policy. Each call of `learn` looks once."""
        if self._looked_at[:2] != (env, self.start_time):
            self._looked_at = env, self.start_time, runs_foreign_code(env)
        return self._looked_at[2]

    def _start_rollout(
        self, env: VecEnv, callback: BaseCallback, buffer: RolloutBuffer, sets_mode: bool = True
    ) -> None:
        self._update_statistics()  # A subclass's own `train` has not.
        if sets_mode:
            set_mode(self._policy_calls().policy, False)
        buffer.reset()
        with self._saving_from_here() if self.use_sde else nullcontext():
            if self.use_sde:
                self._reset_noise(env)
            callback.on_rollout_start()

    @torch.no_grad()
    def _reset_noise(self, env: VecEnv) -> None:
        with self._policy_calls().lock:
            self.policy.reset_noise(env.num_envs)

    def _count_episode_steps(self, starts: np.ndarray) -> np.ndarray:
        """The index of each step within its episode, counted on from the steps before these."""
        first = torch.from_numpy(starts != 0)
        carried = self._episode_steps
        if carried is None or carried.shape != starts.shape[1:]:
            carried = np.zeros(starts.shape[1:], dtype=np.int64)
        steps = episode_step(first.roll(-1, 0), torch.from_numpy(carried) * ~first[0]).numpy()
        self._episode_steps = steps[-1] + 1
        return steps

    def _as_states(self, memory: Sequence[np.ndarray]) -> RNNStates:
        """The arrays of `MEMORY`, as sb3-contrib's callbacks, buffers and subclasses take them."""
        return recurrent_states(dict(zip(MEMORY, map(self._tensor, memory), strict=True)))

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, device=self.device)
