"""The base class of every algorithm: Stable-Baselines3 outside, TorchRL parts inside."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BasePolicy,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from pg_plugins.optim.stats import Stats
from pg_plugins.sb3.advantages import Advantages
from pg_plugins.sb3.checkpoints import Checkpointing
from pg_plugins.sb3.device_calls import DeviceCalls
from pg_plugins.sb3.devices import is_quicker_on_cpu, need_for_arrays
from pg_plugins.sb3.envs import EnvAdapting
from pg_plugins.sb3.envs.batched import BatchedVecEnv
from pg_plugins.sb3.inspection import is_silent, set_mode
from pg_plugins.sb3.policies.extensions import Variance
from pg_plugins.sb3.policies.features import extensions_of
from pg_plugins.sb3.policies.heads import Family
from pg_plugins.sb3.policies.memory import RECURRENT_POLICIES
from pg_plugins.sb3.policies.native import TorchRLPolicy
from pg_plugins.sb3.policies.simple import LinearPolicy, TabularPolicy
from pg_plugins.sb3.policy_calls import detach_noise, latest_results
from pg_plugins.sb3.rollouts.images import piece_size
from pg_plugins.sb3.rollouts.on_device import DeviceCollector, DeviceRollout
from pg_plugins.sb3.rollouts.rollout import Rollout, as_tensordict
from pg_plugins.sb3.settings import check_settings, refuse_arguments
from pg_plugins.tracing.validation import unvalidated

_ACTION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_BUILT_IN_STATS = {"loss_objective", "loss_critic", "loss_entropy", "loss_kl", "grad_norm"}


class _LearningRate:
    """An attribute that Stable-Baselines3 reads only once. Here, assigning to it takes effect."""

    def __set__(self, model: Algorithm, rate: float | Schedule) -> None:
        if "lr_schedule" in vars(model):
            model.lr_schedule = FloatSchedule(rate)
        vars(model)["learning_rate"] = rate


class Algorithm(EnvAdapting, Advantages, Checkpointing):
    """The base of every algorithm. A subclass has a constructor, `_loss` and `_update`.

    Every algorithm takes the keyword arguments here. Those that are not Stable-Baselines3's:

    Args:
        loss_class: Replaces the algorithm's loss, and is built with the same arguments.
        loss_kwargs: More arguments for the loss.
        advantage_class: Replaces the algorithm's estimator. It is built with ``gamma``,
            ``value_network`` and whichever of the algorithm's own settings it takes.
        advantage_kwargs: More arguments for the estimator.
        critic_learning_rate: The rate of the parameters that the actor does not use.
        discount_gradient: Weight step ``t`` of each episode by ``gamma^t``.
        variance: A Gaussian policy's: ``"learned"``, ``"fixed"`` or ``"state"`` (dependent).
        distribution: That of continuous actions: ``"gaussian"``, or ``"beta"`` within their bounds.
        use_masking: Take only the actions that the env's ``action_masks()`` allows.
        actor_keys: The keys of a Dict observation that the actor sees. ``None`` is all of them.
        critic_keys: The same, for the critic.
        normalize_observations: Standardise observations, inside the policy.
        normalize_rewards: Divide rewards by the spread of the discounted return.
        trace: ``False`` turns the fast path off.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": ActorCriticPolicy,
        "CnnPolicy": ActorCriticCnnPolicy,
        "MultiInputPolicy": MultiInputActorCriticPolicy,
        "LinearPolicy": LinearPolicy,
        "TabularPolicy": TabularPolicy,
        "TorchRLPolicy": TorchRLPolicy,
        **RECURRENT_POLICIES,
    }
    learning_rate = _LearningRate()  # type: ignore[assignment]
    _schedules = (*Checkpointing._schedules, "critic_learning_rate")
    _optional_settings: ClassVar[tuple[str, ...]] = (
        "seed",
        "critic_learning_rate",
        "_stats_window_size",
    )
    _unused_settings: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule,
        n_steps: int,
        gamma: float,
        gae_lambda: float | None,
        /,
        *,
        normalize_advantage: bool = False,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = math.inf,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        loss_class: type[LossModule] | None = None,
        loss_kwargs: dict[str, Any] | None = None,
        advantage_class: type[ValueEstimatorBase] | None = None,
        advantage_kwargs: dict[str, Any] | None = None,
        critic_learning_rate: float | Schedule | None = None,
        discount_gradient: bool = False,
        variance: Variance = "learned",
        distribution: Family = "gaussian",
        use_masking: bool = False,
        actor_keys: Sequence[str] | None = None,
        critic_keys: Sequence[str] | None = None,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
        trace: bool = True,
        _init_setup_model: bool = True,
        **unknown: Any,
    ) -> None:
        refuse_arguments(type(self), unknown)
        self.loss_class, self.loss_kwargs = loss_class, dict(loss_kwargs or {})
        self.advantage_class, self.advantage_kwargs = advantage_class, dict(advantage_kwargs or {})
        self.critic_learning_rate, self.discount_gradient = critic_learning_rate, discount_gradient
        self.normalize_observations = normalize_observations
        self.normalize_rewards, self.variance, self.trace = normalize_rewards, variance, trace
        self.distribution, self.use_masking = distribution, use_masking
        self.actor_keys, self.critic_keys = actor_keys, critic_keys
        self.normalize_advantage, self._chooses_device = normalize_advantage, device == "auto"
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            gamma=gamma,
            gae_lambda=gae_lambda,
            ent_coef=ent_coef,
            vf_coef=vf_coef,
            max_grad_norm=max_grad_norm,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=dict(policy_kwargs or {}),
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
            supported_action_spaces=_ACTION_SPACES,
        )
        if _init_setup_model:
            self._setup_model()
            self._split_optimizer()

    @abstractmethod
    def _update(self, rollout: Rollout) -> None:
        """Improve the policy and the critic on one rollout, and log how that went."""

    def _check_settings(self) -> None:
        """Refuse bad settings, whether they were given to the constructor or to `load`."""
        check_settings(self)

    def _coefficients(self) -> dict[str, Any]:
        """The arguments that every loss takes."""
        return {
            "entropy_coeff": self.ent_coef,
            "critic_coeff": self.vf_coef,
            "normalize_advantage": self.normalize_advantage,
        }

    def _setup_model(self) -> None:
        self._check_settings()
        if self._chooses_device and self.device.type != "cpu" and is_quicker_on_cpu(self):
            self.device = torch.device("cpu")
            if self.verbose >= 1:
                print("Using cpu device instead: it is quicker for so small a network")
        with self._seeding():
            super()._setup_model()
        detach_noise(self.policy)

    def _maybe_recommend_cpu(self, *arguments: Any, **options: Any) -> None:
        """Stable-Baselines3 warns of every MLP on a GPU, but only a small one is slower there."""
        if self.device.type != "cpu" and is_quicker_on_cpu(self):
            super()._maybe_recommend_cpu(*arguments, **options)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as Stable-Baselines3 does. TensorBoard's run is named after the algorithm."""
        ours = (c.__name__ for c in type(self).__mro__ if c.__module__.startswith("pg_plugins."))
        name = next(ours) if tb_log_name is None else tb_log_name
        self._current_traces().learning = True
        # A call that goes on to the end of an earlier one's budget keeps that one's schedule.
        end = total_timesteps + self.num_timesteps
        self._current_traces().first_update = reset_num_timesteps or end != self._total_timesteps
        try:
            with self._own_generators():
                return super().learn(
                    total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar
                )
        finally:
            self._current_traces().learning = False
            rollout = self._rollout
            if isinstance(rollout, DeviceRollout) and rollout.describes(self.rollout_buffer):
                self._rollout = rollout.in_buffer(self._bootstrap_factor())

    def _collect(self, env: VecEnv, callback: BaseCallback, *settings: Any) -> bool:
        base, traces = env.unwrapped, self._current_traces()
        traces.rollout = None
        if isinstance(base, BatchedVecEnv) and base.accelerator is not None:
            need = need_for_arrays(self, callback) if traces.learning else "it is outside `learn`"
            traces.rollout = f"through NumPy: {need}" if need else "on the device"
            if not need:
                return self._collect_on_device(base, callback)
        return super()._collect(env, callback, *settings)

    def _collect_on_device(self, env: BatchedVecEnv, callback: BaseCallback) -> bool:
        """The host catches up with the device at the end, or at each step for a callback."""
        buffer, first_step, silent = self.rollout_buffer, self.num_timesteps, is_silent(callback)
        self._start_rollout(env, callback, buffer)
        calls = cast(DeviceCalls, self._policy_calls())
        calls.check()
        collector = DeviceCollector(env, calls, buffer, self._last_obs, self._last_episode_starts)
        self._last_obs = None  # If the rollout fails, the next `learn` resets the env.
        for step in range(self.n_steps):
            if self.use_sde and self.sde_sample_freq > 0 and step % self.sde_sample_freq == 0:
                with unvalidated():
                    self._reset_noise(env)
            collector.step()
            if silent and step + 1 < self.n_steps:
                continue
            for transitions, ended in collector.catch_up():
                self.num_timesteps += transitions
                self._update_info_buffer(ended, np.ones(len(ended), dtype=bool))
            self._last_obs = collector.finite_observation()
            self._last_episode_starts = collector.starts
            if not callback.on_step():
                self._count_episode_steps(buffer.episode_starts[: step + 1])
                return False
        self._estimate_on_device(collector.finish(first_step))
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        """Update on what the rollout buffer holds now."""
        policy, rollout = self._trained_policy(), self._latest_rollout()
        calls = self._policy_calls()
        with calls.lock:
            set_mode(policy, True)
            self._update_learning_rate(policy.optimizer)
            self._refresh_loss()
            if rollout.mask is not None and not rollout.mask.any():
                return
            latest = latest_results(policy)
            with self._own_generators():
                self._update(rollout)
            vars(policy.action_dist).update(latest)
            self._update_statistics()

        self.logger.record("train/explained_variance", rollout.explained_variance())
        if "log_std" in policy._parameters and self.variance != "state":
            std = np.exp(policy.log_std.numpy(force=True))
            self.logger.record("train/std", float(std.sum()) / std.size)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    @torch.no_grad()
    def _for_each_step(self, rollout: Rollout, function: Callable[[Any], Tensor]) -> Any:
        """A function of batches, over the whole rollout and with the policy as it was to act."""
        policy, rows = self._trained_policy(), rollout.rows()
        count = rollout.buffer.rewards.size
        size = piece_size(rows.values(), count) or 1024
        batches: Any = as_tensordict(rows).split(size if self.trace else count)
        batches = batches if rollout.is_private else (batch.clone() for batch in batches)
        set_mode(policy, False)
        with nullcontext() if self.device.type == "cpu" else unvalidated():
            results = torch.cat([function(batch.to(self.device)) for batch in batches])
        set_mode(policy, True)
        results = results.unflatten(0, rollout.buffer.rewards.shape)
        return results if isinstance(rollout, DeviceRollout) else results.numpy(force=True)

    def _record(self, history: Sequence[Stats], names: Mapping[str, str | None]) -> None:
        """Log each statistic's mean, under the name that `names` gives it or else its own."""
        for stat in history[0].keys() if history else ():
            if name := names.get(stat, None if stat in _BUILT_IN_STATS else stat):
                total = sum([stats[stat] for stats in history])
                sign = -1 if name == "entropy_loss" else 1
                self.logger.record(f"train/{name}", sign * total / len(history))

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        traces = self._current_traces()
        is_only_update = traces.first_update and self._current_progress_remaining == 0
        traces.first_update = False
        if is_only_update and any(x["lr"] < 1e-12 for x in self.policy.optimizer.param_groups):
            # A schedule that ends at 0 would waste the call, so it stands where the call began.
            self._update_current_progress_remaining(
                self._num_timesteps_at_start, self._total_timesteps
            )
            super()._update_learning_rate(optimizers)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots, and a linear schedule would then go below zero.
        self._current_progress_remaining = max(1.0 - num_timesteps / float(total_timesteps), 0.0)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_chooses_device"]

    def _own_features(self) -> list[str]:
        features = [name for name, value in extensions_of(self).items() if value != "fixed"]
        groups = ["critic_learning_rate"] if self._has_critic_group else []
        return [*super()._own_features(), *features, *groups]
