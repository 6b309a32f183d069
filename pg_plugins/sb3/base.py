"""The base class of every algorithm: Stable-Baselines3's methods, each calling a part it owns."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BasePolicy,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from pg_plugins._torch import CHILDREN, COMPILED_CHILD, PARAMETERS
from pg_plugins.estimators import GAE
from pg_plugins.functional.errors import NotFinite
from pg_plugins.objectives import PolicyGradientLoss
from pg_plugins.optim import GradientStep
from pg_plugins.ranks import ALONE, is_launched, join, local_device, own_rank
from pg_plugins.sb3 import checkpoints, modules, torchrl_losses
from pg_plugins.sb3.advantages import Advantages
from pg_plugins.sb3.critic_rate import add_critic_group, set_critic_rate
from pg_plugins.sb3.device_calls import DeviceCalls
from pg_plugins.sb3.devices import is_quicker_on_cpu, need_for_arrays
from pg_plugins.sb3.distributed import output
from pg_plugins.sb3.distributed.statistics import explained_variance
from pg_plugins.sb3.distributed.team import Team
from pg_plugins.sb3.envs import adapting
from pg_plugins.sb3.envs.plain import PlainVecEnv
from pg_plugins.sb3.envs.quick_step import quicken_step
from pg_plugins.sb3.generators import Generators
from pg_plugins.sb3.inspection import is_passive, is_silent, is_stock, runs_foreign_code, set_mode
from pg_plugins.sb3.modules import Recipe
from pg_plugins.sb3.policies.extensions import Variance, extended
from pg_plugins.sb3.policies.features import env_action_space, extensions_of
from pg_plugins.sb3.policies.heads import Family
from pg_plugins.sb3.policies.masks import MaskFormat
from pg_plugins.sb3.policies.memory import RECURRENT_POLICIES
from pg_plugins.sb3.policies.native import TorchRLPolicy
from pg_plugins.sb3.policies.simple import LinearPolicy, TabularPolicy
from pg_plugins.sb3.policies.views import ActorView, CriticView, QView, is_row_wise_loss
from pg_plugins.sb3.policy_calls import SCRATCH, PolicyCalls, detach_noise, latest_results
from pg_plugins.sb3.predictor import Predictor
from pg_plugins.sb3.rollouts.buffer import BufferRollout
from pg_plugins.sb3.rollouts.collector import Collector, Memory
from pg_plugins.sb3.rollouts.context_history import ContextHistory
from pg_plugins.sb3.rollouts.device_collector import DeviceCollector
from pg_plugins.sb3.rollouts.horizons import FixedSteps
from pg_plugins.sb3.rollouts.old_policy import remember_policy
from pg_plugins.sb3.settings import check_settings, refuse_arguments
from pg_plugins.sb3.torchrl_losses import TORCHRL_LOSSES, LossAdapter
from pg_plugins.sb3.translator import Spaces, Translator
from pg_plugins.training import Learner, Rollout

_ACTION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_SB3_ARGUMENTS = {
    *("policy", "env", "learning_rate", "n_steps", "gamma", "gae_lambda", "ent_coef", "vf_coef"),
    *("max_grad_norm", "use_sde", "sde_sample_freq", "stats_window_size", "tensorboard_log"),
    *(
        "rollout_buffer_class",
        "rollout_buffer_kwargs",
        "policy_kwargs",
        "verbose",
        "seed",
        "device",
    ),
}
# These attributes hold traces or belong to a call under way, so no copy of a model has them.
_TRANSIENT = {
    "_traced_policy",
    "_rollout_collector",
    "_rollout_learner",
    "_action_predictor",
    "_learn_call",
    "_ranks",
    "_team",
}
# `load` builds these again from the settings.
_REBUILT = {
    *(
        "actor",
        "critic",
        "advantage_module",
        "loss_module",
        "_loss_adapter",
        "_views",
        "_setting_changes",
        "_advantage_stage",
    ),
    *("_own_generators", "_space_translator", "_mask_format", "_rollout", "_chooses_device"),
}


@dataclass
class _LearnCall:
    """What is known of the call of `learn` that is under way."""

    is_first_update: bool
    runs_user_code: dict[int, bool] = field(
        default_factory=dict
    )  # by the env's id; see `Collector`


class _LearningRate:
    """An attribute that Stable-Baselines3 reads only once. Here, assigning to it takes effect."""

    def __set__(self, model: Algorithm, rate: float | Schedule) -> None:
        if "lr_schedule" in vars(model):
            model.lr_schedule = FloatSchedule(rate)
        vars(model)["learning_rate"] = rate


class Algorithm(OnPolicyAlgorithm):
    """The base of every algorithm. By itself, it takes one policy-gradient step on each rollout.

    A subclass has a constructor, and replaces any of :meth:`choose_estimator`, :meth:`choose_loss`
    and :meth:`learn_from`.

    Every algorithm takes the keyword arguments here. Those that are not Stable-Baselines3's:

    Args:
        loss_class: Replaces the algorithm's loss, and is built with the same arguments. One of
            TorchRL's gets those that it takes, under its own names.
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
        distributed: Train one model with the other processes that torchrun started.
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
    #: The name under ``train/`` of each statistic that has another than its own. None hides one.
    logged_as: ClassVar[dict[str, str | None]] = {
        "entropy": "entropy_loss",
        "loss_objective": "policy_loss",
        "value_error": "value_loss",
        **dict.fromkeys(("loss", "loss_critic", "loss_entropy", "loss_kl")),
    }
    actor: ActorView  #: The policy as a TorchRL actor.
    critic: CriticView  #: The policy as a TorchRL critic.
    advantage_module: ValueEstimatorBase  #: The estimator.
    loss_module: LossModule  #: The loss.
    learning_rate = _LearningRate()  # type: ignore[assignment]

    # The settings that may be functions of the progress remaining.
    _schedules: ClassVar[tuple[str, ...]] = (
        *("learning_rate", "lr_schedule", "critic_learning_rate"),
        *("clip_range", "clip_range_vf"),
    )
    # Those that may be None.
    _optional_settings: ClassVar[set[str]] = {"seed", "critic_learning_rate", "_stats_window_size"}
    _unused_settings: ClassVar[tuple[str, ...]] = ()  # Those that the algorithm refuses.

    # These parts are made at first use, and again if what they were given has been replaced.
    _traced_policy: PolicyCalls | None = None
    _advantage_stage: Any = None
    _rollout_collector: Collector | None = None
    _loss_adapter: LossAdapter | None = None
    _rollout_learner: Learner | None = None
    _action_predictor: Predictor | None = None
    _rollout: BufferRollout | None = None  # the latest
    _learn_call: _LearnCall | None = None
    _team: Team | None = None  # A model that is not distributed has none.
    _ranks = ALONE

    _last_obs: Any
    _last_episode_starts: Any
    _memory: Memory = ()
    _env_spaces: Spaces | None = None  # the env's own, unless they are the policy's
    _has_critic_group = False  # A loaded optimiser needs the saved groups, whatever the rates.

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        gamma: float = 0.99,
        gae_lambda: float | None = 0.95,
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
        distributed: bool = False,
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
        self.distributed = distributed
        verbose = 0 if distributed is True and join().rank else verbose
        env = maybe_make_env(env, verbose)
        policy = adapting.fitting_policy(policy, self.policy_aliases, env)
        policy_kwargs = dict(policy_kwargs or {})
        given = locals()
        arguments = {name: given[name] for name in _SB3_ARGUMENTS}
        super().__init__(
            **arguments, _init_setup_model=False, supported_action_spaces=_ACTION_SPACES
        )
        self._own_generators = Generators(self.device)
        if _init_setup_model:
            self._setup_model()
            self._group_parameters()
            if team := self._join_team():
                team.meet(self)

    # What makes an algorithm the one that it is.

    def choose_estimator(self) -> Recipe:
        """The estimator's class, and its arguments besides ``gamma`` and the critic."""
        return GAE, {"lmbda": self.rollout_buffer.gae_lambda}

    def choose_loss(self) -> Recipe:
        """The loss's class, and its own arguments. They are asked for again before each update.

        It also gets the actor, the critic, ``entropy_coeff``, ``critic_coeff`` and
        ``normalize_advantage``. An argument that has changed is assigned to the loss's attribute.
        """
        return PolicyGradientLoss, {}

    def learn_from(self, rollout: Rollout, learner: Learner) -> Mapping[str, float]:
        """Update on a rollout that has its advantages. Returns the numbers to log."""
        return learner.update(rollout)

    def now(self, schedule: float | Schedule | None) -> Any:
        """A schedule's value at this point of training. A number or None stays as it is."""
        progress = self._current_progress_remaining
        return None if schedule is None else FloatSchedule(schedule)(progress)

    # Learning and predicting.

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
        with self._learning(total_timesteps, reset_num_timesteps):
            return super().learn(
                total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar
            )

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        """Fill the buffer and estimate its advantages. Returns False if a callback says to stop."""
        assert self._last_obs is not None, "No previous observation was provided"
        quicken_step(env, self.trace)
        env, use_masking = self._space_translator.to_plain(env), use_masking and self.use_masking
        variables = locals()  # A callback finds these in its `locals`, as in Stable-Baselines3.
        with self._own_generators.in_use(self.seed):
            self._update_observation_statistics()  # in case an overridden `train` has not
            horizon = self._horizon(env, rollout_buffer, n_rollout_steps)
            collector = self._new_collector(env, rollout_buffer, horizon, callback, use_masking)
            if self._team:
                collect = partial(self._collect, collector, callback, variables)
                rollout = self._team.collect(self, collect)
            else:
                rollout = self._collect(collector, callback, variables)
            if rollout is None:
                return False
            self._estimate(rollout, pad=horizon.varies)
            if not is_silent(callback):
                callback.update_locals(variables | collector.final_variables())
                callback.on_rollout_end()
        return True

    def train(self) -> None:
        """Update on what the rollout buffer holds now."""
        calls, rollout = self._policy_calls(), self._latest_rollout()
        policy, rollout.is_private = calls.policy, calls.is_all_known
        with calls.lock:
            set_mode(policy, True)
            self._update_learning_rate(policy.optimizer)
            changed = self._setting_changes.of("loss", self._loss_recipe()[1], self.loss_kwargs)
            modules.update_loss(loss := self._loss_to_train(), changed, self.loss_class is None)
            team, has_rows = self._team, rollout.mask is None or bool(rollout.mask.any())
            if not (team.begin_update(self, has_rows) if team else has_rows):
                return
            latest = latest_results(policy)
            if isinstance(loss, LossAdapter) and (
                team or rollout.mask is not None or "step_weight" in rollout.entries
            ):
                loss.take_over_normalizing()
            with self._own_generators.in_use(self.seed):
                remember_policy(self.loss_module, rollout, policy, self.trace)
                statistics = self.learn_from(rollout, self._current_learner()) or {}
            self._n_updates += 1
            vars(policy.action_dist).update(latest)
            self._update_observation_statistics()
            if team:
                team.copy_weights(self)

        for stat, value in statistics.items():
            if logged := self.logged_as.get(stat, stat):
                self.logger.record(f"train/{logged}", -value if stat == "entropy" else value)
        fit = explained_variance(team.ranks, rollout) if team else rollout.explained_variance()
        self.logger.record("train/explained_variance", fit)
        if "log_std" in vars(policy)[PARAMETERS] and self.variance != "state":
            std = np.exp(policy.log_std.numpy(force=True))
            self.logger.record("train/std", float(std.sum()) / std.size)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """Return the env's own action for one of its observations, or for a batch of them.

        A recurrent policy also returns the `state` to pass to the next call. A model with
        `use_masking` takes no action that `action_masks` forbids.
        """
        calls = self._policy_calls()
        if self._action_predictor is None:
            self._action_predictor = Predictor(
                calls, self._space_translator.codec, self._mask_format
            )
        return self._action_predictor.predict(
            observation, state, episode_start, deterministic, action_masks
        )

    @property
    def fast_path(self) -> dict[str, str]:
        """Each stage that has run: "traced" and any islands, "fused", or "eager" and why."""
        report: dict[str, str] = {}
        for part in (
            self._rollout_collector,
            self._action_predictor,
            self._advantage_stage,
            self._rollout_learner,
        ):
            report |= part.status if part else {}
        return {stage: path for stage, path in report.items() if "not run yet" not in path}

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        plain = self._wrap_env(env, self.verbose)
        own = self._space_translator.to_own(plain)
        super().set_env(plain, force_reset)
        self.env = own
        quicken_step(own, self.trace)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._own_generators.adopt_global_states(self.seed)
            if self._team:
                self._team.has_own_stream = False

    # Saving and loading.

    def save(
        self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save as SB3 does. If anything fails, the file that was at `path` stays whole.

        Of a distributed model's ranks, only rank 0 writes to a path. None waits for another.
        """
        is_shared = self.distributed and output.is_path(path)
        if not (is_shared and (self._ranks.rank or own_rank())):
            checkpoints.save(self, path, self._to_save(exclude, include), self._own_features())
        if is_shared and self._team and not self._learn_call:
            output.note_save(self._ranks, path)

    def _to_save(
        self, exclude: Iterable[str] | None, include: Iterable[str] | None
    ) -> dict[str, Any]:
        left_out = {*(exclude or ()), *self._excluded_save_params()}.difference(include or ())
        every = vars(self) | self._advantage_stage.to_save()
        every["_generator_states"] = self._own_generators.to_save()
        return {name: value for name, value in every.items() if name not in left_out}

    @classmethod
    def load(
        cls,
        path: Any,
        env: Any = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        trust: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Load as SB3 does, but run no code from the file unless `trust` is true.

        With `distributed=True`, all ranks load rank 0's file together. Without that argument, each
        process reads its own, and a distributed model stays so if torchrun started the process.
        """
        if is_joint := bool(kwargs.get("distributed")):
            path = output.read_on_first(join(), path)
        output.wait_for_save(path)
        sb3_load = partial(
            super().load,
            device=device,
            print_system_info=print_system_info,
            force_reset=force_reset,
        )
        model = checkpoints.load(cls, sb3_load, path, custom_objects, trust, env, kwargs)
        model.distributed = model.distributed and is_launched()
        if is_joint:
            model._join_team()
        return model

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """Load weights in place, from a dictionary or from a file that passes `load`'s checks."""
        output.wait_for_save(load_path_or_dict)
        parameters = checkpoints.parameters(self, load_path_or_dict, complete=exact_match)
        super().set_parameters(parameters, exact_match, device)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _TRANSIENT}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_TRANSIENT, *_REBUILT]

    def _own_features(self) -> list[str]:
        """The features in use that stock SB3 lacks."""
        features = self._space_translator.features()
        features += [name for name, value in extensions_of(self).items() if value != "fixed"]
        return features + ["critic_learning_rate"] * self._has_critic_group

    # Setting up, which `load` does too once it has put the file's attributes in place.

    def _check_settings(self) -> None:
        check_settings(self)

    def _setup_model(self) -> None:
        self._check_settings()
        if self._chooses_device and self.device.type != "cpu" and is_quicker_on_cpu(self):
            self.device = torch.device("cpu")
            if self.verbose >= 1:
                print("Using cpu device instead: it is quicker for so small a network")
        if self.distributed:
            self.device = local_device(self.device)
        # A new model shares its spaces with the plain env, and a loaded one has the file's.
        if isinstance(self.env, PlainVecEnv) and self.action_space is self.env.action_space:
            self._env_spaces = self.env.venv.observation_space, self.env.venv.action_space
        vars(self).pop("_space_translator", None)
        self._mask_format = MaskFormat(env_action_space(self)) if self.use_masking else None
        if self.env is not None:
            self.env = self._space_translator.to_own(self.env)
            quicken_step(self.env, self.trace)

        self._own_generators = Generators(self.device)
        # Stable-Baselines3 builds the policy from these two attributes, and takes no arguments.
        plain, extensions = (self.policy_class, self.policy_kwargs), extensions_of(self)
        self.policy_class = extended(self.policy_class, extensions)
        self.policy_kwargs = self.policy_kwargs | ({"extensions": extensions} if extensions else {})
        try:
            super()._setup_model()
        finally:
            self.policy_class, self.policy_kwargs = plain
        detach_noise(self.policy)
        self._build_modules()
        is_resumed = self._own_generators.resume(
            vars(self).pop("_generator_states", None), self.seed
        )
        if is_resumed and self.env is not None and self._last_obs is not None:
            self.env.unwrapped._reset_seeds()  # Otherwise its next reset would seed it afresh.

    def _maybe_recommend_cpu(self, *arguments: Any, **options: Any) -> None:
        """Stable-Baselines3 warns of every MLP on a GPU, but only a small one is slower there."""
        if self.device.type != "cpu" and is_quicker_on_cpu(self):
            super()._maybe_recommend_cpu(*arguments, **options)

    @cached_property
    def _space_translator(self) -> Translator:
        return Translator(self._env_spaces, (self.observation_space, self.action_space))

    def _build_modules(self) -> None:
        policy, self._setting_changes = self.policy, modules.SettingChanges()
        self.actor, self.critic = ActorView(policy), CriticView(policy)
        q = {"q_network": QView(policy)} if "q_network" in extensions_of(self) else {}
        self._views = [self.actor, self.critic, *q.values()]

        kind, settings = self.choose_estimator()
        required = {"gamma": self.rollout_buffer.gamma, "value_network": self.critic, **q}
        settings = modules.torchrl_estimator_settings(self.actor, self.n_steps) | settings
        estimator = self.advantage_module = modules.build_estimator(
            self.advantage_class or kind, settings, required | self.advantage_kwargs, self.device
        )
        modules.refuse_misfits(estimator, policy, self.discount_gradient)
        self._advantage_stage = Advantages(self.actor, self.advantage_class is None, vars(self))
        self._update_estimator()

        kind, settings = self._loss_recipe()
        if issubclass(kind := self.loss_class or kind, TORCHRL_LOSSES):
            loss = torchrl_losses.build(kind, policy, settings | q, self.loss_kwargs)
            self._views += [loss.actor_network, loss.critic_network]
        else:
            networks = self.actor, self.critic if modules.needs_critic(estimator) else None
            loss = kind(*networks, **settings | q | self.loss_kwargs)
        self.loss_module = loss.to(self.device)
        self._setting_changes.of("loss", settings)
        modules.adopt_parameters(policy, loss)
        if self._has_critic_group:
            add_critic_group(policy)

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return adapting.in_plain_spaces(env, verbose, monitor_wrapper)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        if self.env is not None:  # A subclass may have a `collect_rollouts` of its own.
            quicken_step(self.env, self.trace)
        if (team := self._join_team()) and self.env is not None:
            team.start(self, total_timesteps=total_timesteps, reset=reset_num_timesteps)
        resets = reset_num_timesteps or self._last_obs is None
        result = super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, *args, **kwargs
        )
        if resets and self._space_translator.codec is not None:
            self._last_obs = self._space_translator.codec.encode(self._last_obs)
        return result

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        if self._team:
            callback, progress_bar = output.callback_for(self._ranks, callback, progress_bar), False
        return super()._init_callback(callback, progress_bar)

    def _join_team(self) -> Team | None:
        self._ranks = ranks = join() if self.distributed else ALONE
        if not (self._team and self._team.ranks is ranks):
            self._team = Team(ranks) if ranks.size > 1 else None
        return self._team

    @contextmanager
    def _learning(self, total_timesteps: int, reset_num_timesteps: bool) -> Iterator[None]:
        # A call that goes on to the end of an earlier one's budget keeps that one's schedule.
        goes_on = total_timesteps + self.num_timesteps == self._total_timesteps
        self._learn_call = _LearnCall(is_first_update=reset_num_timesteps or not goes_on)
        try:
            with self._own_generators.in_use(self.seed):
                yield
            self._ranks.barrier()  # Every rank then finds what rank 0's callbacks have saved.
        finally:
            self._learn_call, rollout = None, self._rollout
            if rollout and rollout.is_on_device and rollout.is_current_for(self.rollout_buffer):
                rollout.move_to_buffer()

    # Collecting.

    def _policy_calls(self) -> PolicyCalls:
        """The calls of `self.policy`, which users may replace, compile or move."""
        policy: Any = vars(self.policy)[CHILDREN].get(COMPILED_CHILD, self.policy)
        if self._traced_policy is None or not self._traced_policy.match(policy, self.trace):
            if self._views and self._views[0].module is not policy:
                for view in self._views:
                    view.module = policy
            torchrl_losses.reread_parameters(vars(self).get("loss_module"), policy)
            kind = DeviceCalls if self.trace and policy.device.type != "cpu" else PolicyCalls
            # An overridden `train` needs SB3's log-probabilities, not those from before the tanh.
            self._traced_policy = kind(policy, self.trace, unsquashed=is_stock(self, "train"))
            self._action_predictor = None
        return self._traced_policy

    def _horizon(self, env: VecEnv, buffer: RolloutBuffer, n_steps: int) -> FixedSteps:
        return FixedSteps(env, n_steps)

    def _new_collector(
        self,
        env: VecEnv,
        buffer: RolloutBuffer,
        horizon: FixedSteps,
        callback: BaseCallback,
        use_masking: bool,
    ) -> Collector:
        calls, user_env = (
            self._policy_calls(),
            self._learn_call.runs_user_code if self._learn_call else {},
        )
        if id(env) not in user_env:
            user_env[id(env)] = runs_foreign_code(env) or not is_stock(self, "_update_info_buffer")
        has_context = bool(calls.context_keys)
        context = ContextHistory(env, self._mask_format, use_masking) if has_context else None
        is_on_device = getattr(env.unwrapped, "accelerator", None) is not None
        need = need_for_arrays(self, calls.policy, callback) if is_on_device else None
        kind = DeviceCollector if is_on_device and not need else Collector
        self._rollout_collector = kind(
            calls, env, buffer, horizon, callback, context, user_env[id(env)]
        )
        if is_on_device:
            self._rollout_collector.path = f"through NumPy: {need}" if need else "on the device"
        return self._rollout_collector

    def _collect(
        self, collector: Collector, callback: BaseCallback, variables: Any
    ) -> BufferRollout | None:
        """This process's rollout, or None if its callback says to stop."""
        with self._own_generators.saving_from_here() if self.use_sde else nullcontext():
            if self.use_sde:
                collector.calls.reset_noise(collector.buffer.n_envs)
            callback.on_rollout_start()
        try:
            if not self._take_steps(collector, callback, variables):
                return None
        except NotFinite:
            self._last_obs = None  # so that the next `learn` resets the env
            raise
        return collector.finish(self._last_obs, self._last_episode_starts, self._memory)

    def _take_steps(self, collector: Collector, callback: BaseCallback, variables: Any) -> bool:
        policy, buffer, silent = self.policy, collector.buffer, is_silent(callback)
        # Rewards are normalised at the end, and a time limit's value is on the scale of the result.
        advantages = self._current_advantages()
        bootstraps = advantages.takes_bootstrapped_rewards(buffer) and not self.normalize_rewards
        collector.calls = self._policy_calls()
        position = self._last_obs, self._last_episode_starts, self._memory
        position = collector.start(position, self.num_timesteps, is_passive(callback))
        self._last_obs, self._last_episode_starts, self._memory = position

        def gamma() -> float | None:
            return self.advantage_kwargs.get("gamma", self.gamma) if bootstraps else None

        pace = self._team.pace if self._team else 1
        for n_steps in collector.horizon:
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                collector.calls.reset_noise(buffer.n_envs)
            count, infos, dones = collector.step(position, self.action_space)
            self.num_timesteps += count * pace
            if not silent:
                callback.update_locals(variables | collector.latest | {"n_steps": n_steps})
                if not callback.on_step():
                    # The env has moved on, so a later `learn` must start from where it is now.
                    starts = np.array([*buffer.episode_starts[:n_steps], self._last_episode_starts])
                    advantages.discount_weights(starts, self.gamma)  # This counts each env's t on.
                    self._last_obs, self._last_episode_starts, self._memory = collector.stop()
                    return False
            self._update_info_buffer(infos, dones)
            if not silent or self.policy is not policy:
                collector.calls = self._policy_calls()
            position = collector.store(self._last_obs, self._last_episode_starts, gamma)
            self._last_obs, self._last_episode_starts, self._memory = position
        return True

    # Estimating advantages.

    def _estimate(self, rollout: BufferRollout, pad: bool) -> None:
        self._rollout = rollout
        self._update_estimator()
        self._set_step_weights(rollout)
        advantages = self._current_advantages()
        if self.normalize_rewards:
            advantages.normalize_rewards(rollout, self.gamma)
        advantages.estimate(rollout, self.advantage_kwargs.get("gamma", self.gamma), pad)

    def _current_advantages(self) -> Advantages:
        return self._advantage_stage.using(
            self.advantage_module, self.device, self.trace, self._ranks
        )

    def _update_estimator(self) -> None:
        # Stable-Baselines3's users set these two on the model or on the buffer.
        discounts = {"gamma": self.gamma, "gae_lambda": self.gae_lambda}
        vars(self.rollout_buffer).update(self._setting_changes.of("buffer", discounts))
        settings = {"gamma": self.rollout_buffer.gamma} | self.choose_estimator()[1]
        changed = self._setting_changes.of("estimator", settings, self.advantage_kwargs)
        modules.update_estimator(self.advantage_module, changed)

    def _set_step_weights(self, rollout: BufferRollout) -> None:
        """Give the steps their weights in the policy's objective, if they are not all 1."""
        if self.discount_gradient:
            starts = rollout.buffer.episode_starts
            rollout.entries["step_weight"] = self._advantage_stage.discount_weights(
                starts, self.gamma
            )

    # Updating.

    def _latest_rollout(self) -> BufferRollout:
        """The buffer, with what our collector knows about it unless another one filled it."""
        assert self.rollout_buffer.full, "The rollout buffer is not full: collect a rollout first."
        if self._rollout is None or not self._rollout.is_current_for(self.rollout_buffer):
            self._rollout = BufferRollout(buffer=self.rollout_buffer)
            self._set_step_weights(self._rollout)
        return self._rollout

    def _loss_to_train(self) -> Any:
        """`loss_module`, in an adapter if it is one of TorchRL's."""
        if not isinstance(loss := self.loss_module, TORCHRL_LOSSES):
            return loss
        if not (self._loss_adapter and self._loss_adapter.loss is loss):
            self._loss_adapter = LossAdapter(loss, self._loss_recipe()[1])
        return self._loss_adapter

    def _current_learner(self) -> Learner:
        step = self._rollout_learner and self._rollout_learner.step
        given = self._loss_to_train(), self.policy.optimizer, self.trace
        if not (
            self._rollout_learner
            and step
            and (step.loss_module, step.optimizer, step.trace) == given
        ):
            self._rollout_learner = self._build_learner(trace=self.trace, ignored=SCRATCH)
        self._rollout_learner.step.max_grad_norm = self.max_grad_norm
        self._rollout_learner.ranks = self._ranks
        return self._rollout_learner

    def _build_learner(self, **tracing: Any) -> Learner:
        policy = self.actor.module  # Stable-Baselines3 clips all of its gradients, used or not.
        step = GradientStep(self._loss_to_train(), policy.optimizer, clipped=policy, **tracing)
        return Learner(step, is_row_wise_loss)

    def _loss_recipe(self) -> Recipe:
        kind, settings = self.choose_loss()
        vf_coef = self.vf_coef if modules.needs_critic(self.advantage_module) else 0.0
        shared = {"entropy_coeff": self.ent_coef, "critic_coeff": vf_coef}
        return kind, shared | {"normalize_advantage": self.normalize_advantage} | settings

    def _update_observation_statistics(self) -> None:
        """Add the latest rollout's observations to the policy's statistics, once."""
        rollout = self._rollout
        if self.normalize_observations and rollout is not None and not rollout.observed:
            extractor: Any = self.policy.features_extractor
            extractor.normalizer.update(rollout.rows(), rollout.mask, self._ranks)
            rollout.observed = True

    def _group_parameters(self) -> None:
        self._has_critic_group |= self.critic_learning_rate is not None
        if self._has_critic_group:
            add_critic_group(self._policy_calls().policy)

    def _update_learning_rate(self, optimizers: Any) -> None:
        optimizer, run = (
            self.policy.optimizer,
            self._learn_call or _LearnCall(is_first_update=False),
        )
        is_first, run.is_first_update = run.is_first_update, False
        self._group_parameters()
        super()._update_learning_rate(optimizers)
        if (critic_rate := self.now(self.critic_learning_rate)) is not None:
            self.logger.record("train/critic_learning_rate", critic_rate)
        set_critic_rate(optimizer, critic_rate)
        is_only_update = is_first and self._current_progress_remaining == 0
        if is_only_update and any(group["lr"] < 1e-12 for group in optimizer.param_groups):
            # A schedule that ends at 0 would waste the call, so it stands where the call began.
            start, end = self._num_timesteps_at_start, self._total_timesteps
            self._update_current_progress_remaining(start, end)
            Algorithm._update_learning_rate(self, optimizers)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots, and a linear schedule would then go below zero.
        self._current_progress_remaining = max(1.0 - num_timesteps / float(total_timesteps), 0.0)
