"""Builds a model's TorchRL parts around its policy, and keeps them in step with its settings."""

import inspect
from abc import abstractmethod
from typing import Any

import torch
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from pg_plugins.estimators import GAE, MonteCarlo
from pg_plugins.functional.distributions import parameters
from pg_plugins.functional.natural_gradient import reached_by
from pg_plugins.functional.transfers import has_float64
from pg_plugins.sb3.inspection import set_mode
from pg_plugins.sb3.policies.context import is_recurrent
from pg_plugins.sb3.policies.extensions import extended
from pg_plugins.sb3.policies.features import extensions_of
from pg_plugins.sb3.policies.native import TorchRLPolicy, blank_observation
from pg_plugins.sb3.policies.views import ActorView, CriticView, QView
from pg_plugins.sb3.policy_calls import latest_results
from pg_plugins.sb3.settings import BadSetting, require

Recipe = tuple[type, dict[str, Any]]


class Parts(OnPolicyAlgorithm):
    """An algorithm names its loss and its estimator, with the present values of their settings."""

    actor: ActorView  #: The policy as a TorchRL actor.
    critic: CriticView  #: The policy as a TorchRL critic.
    advantage_module: ValueEstimatorBase  #: The estimator.
    loss_module: LossModule  #: The loss.

    loss_class: type[LossModule] | None
    loss_kwargs: dict[str, Any]
    advantage_class: type[ValueEstimatorBase] | None
    advantage_kwargs: dict[str, Any]
    critic_learning_rate: float | Schedule | None
    discount_gradient: bool
    _has_critic_group = False  # A loaded optimiser needs the saved groups, whatever the rates.

    @abstractmethod
    def _loss(self) -> Recipe:
        """The loss's class, and its arguments as they are at this point of training."""

    def _estimator(self) -> Recipe:
        """The estimator's class, and its arguments besides gamma and the critic."""
        return GAE, {"lmbda": self.rollout_buffer.gae_lambda}

    def _excluded_save_params(self) -> list[str]:
        parts = ["actor", "critic", "advantage_module", "loss_module", "_views", "_given"]
        return [*super()._excluded_save_params(), *parts]

    def _setup_model(self) -> None:
        for name, base in (("loss_class", LossModule), ("advantage_class", ValueEstimatorBase)):
            kind = getattr(self, name)
            holds = kind is None or (isinstance(kind, type) and issubclass(kind, base))
            require(holds, name, f"a subclass of TorchRL's {base.__name__}", kind)
        plain: Any = self.policy_class, self.policy_kwargs
        extensions = extensions_of(self)
        self.policy_class = extended(plain[0], extensions)
        if extensions:
            self.policy_kwargs = self.policy_kwargs | {"extensions": extensions}
        try:
            super()._setup_model()
        finally:
            self.policy_class, self.policy_kwargs = plain
        self._given: dict[tuple[str, str], Any] = {}  # the latest settings that the parts got
        self._given["buffer", "gamma"] = self.gamma
        self._given["buffer", "gae_lambda"] = self.gae_lambda
        self._build_parts("q_network" in extensions)
        if self._has_critic_group:
            self._split_optimizer()

    def _build_parts(self, has_q: bool) -> None:
        self.actor, self.critic = ActorView(self.policy), CriticView(self.policy)
        q = {"q_network": QView(self.policy)} if has_q else {}
        self._views = [self.actor, self.critic, *q.values()]

        default, settings = self._estimator()
        kind = self.advantage_class or default
        settings = {name: value for name, value in settings.items() if _takes(kind, name)}
        given = settings | {"gamma": self.gamma}
        self._given |= {("estimator", name): value for name, value in given.items()}
        settings |= {"gamma": self.gamma, "value_network": self.critic, **q}
        estimator = kind(**settings | self.advantage_kwargs)
        estimator = estimator if has_float64(self.device) else estimator.float()
        self.advantage_module = estimator.to(self.device)
        if self.discount_gradient and getattr(estimator, "weights", None) == "trajectory":
            raise BadSetting(
                "`discount_gradient` cannot go with whole-trajectory weights, which hold "
                "gamma^t already."
            )

        if is_recurrent(self.policy) and getattr(estimator, "baseline", None) == "optimal":
            raise BadSetting(
                "The optimal baseline cannot go with a recurrent policy: it needs the gradient "
                "of each step by itself."
            )

        needs_critic = not isinstance(estimator, MonteCarlo) or estimator.baseline == "value"
        if needs_critic and isinstance(self.policy, TorchRLPolicy) and self.policy.critic is None:
            raise BadSetting(f"{type(estimator).__name__} needs a `critic` in policy_kwargs.")
        default, settings = self._loss()
        networks = self.actor, self.critic if needs_critic else None
        loss = (self.loss_class or default)(*networks, **settings | q | self.loss_kwargs)
        self.loss_module = loss.to(self.device)
        self._given |= {("loss", name): value for name, value in settings.items()}

        # A loss's own parameters are trained and saved with the policy's.
        known = set(self.policy.parameters())
        if own := [parameter for parameter in loss.parameters() if parameter not in known]:
            self.policy.loss_parameters = nn.ParameterList(own)
            self.policy.optimizer.add_param_group({"params": own})

    def _trained_policy(self) -> ActorCriticPolicy:
        """`self.policy`, which users may replace or compile. The views follow it."""
        policy: Any = self.policy._modules.get("_orig_mod", self.policy)
        if self._views[0]._modules["module"] is not policy:
            for view in self._views:
                view.module = policy
        return policy

    def _refresh_loss(self) -> None:
        for name, value in self._loss()[1].items():
            if self._changed("loss", name, value) and name not in self.loss_kwargs:
                setattr(self.loss_module, name, value)

    def _refresh_estimator(self) -> None:
        # Stable-Baselines3's users set these two on the model or on the buffer.
        for name in ("gamma", "gae_lambda"):
            if self._changed("buffer", name, getattr(self, name)):
                setattr(self.rollout_buffer, name, getattr(self, name))
        estimator = self.advantage_module
        for name, value in (("gamma", self.rollout_buffer.gamma), *self._estimator()[1].items()):
            if self._changed("estimator", name, value) and name not in self.advantage_kwargs:
                if isinstance(held := getattr(estimator, name, None), Tensor):
                    held.fill_(value)
                elif hasattr(estimator, name):
                    vars(estimator)[name] = value

    def _now(self, schedule: float | Schedule | None) -> float | None:
        """A schedule's value at this point of training."""
        return (
            None if schedule is None else FloatSchedule(schedule)(self._current_progress_remaining)
        )

    def _changed(self, part: str, name: str, value: Any) -> bool:
        """Only changes are passed on, so that what a user sets on a part itself stays."""
        previous, self._given[part, name] = self._given.get((part, name), value), value
        return previous is not value and previous != value

    def _actor_parameters(self) -> list[Tensor]:
        """The trainable parameters on which the action distribution depends."""
        policy = self._trained_policy()
        training, latest = policy.training, latest_results(policy)
        set_mode(policy, False)
        with torch.enable_grad():
            batch = TensorDict({"observation": blank_observation(policy)}, [1])
            outputs = parameters(self.actor.get_dist(batch), [1])
            weights = reached_by(outputs, list(policy.parameters()))
        vars(policy.action_dist).update(latest)
        set_mode(policy, training)
        return weights

    def _split_optimizer(self) -> None:
        """Give the critic a parameter group, if it has a learning rate, unless it has one."""
        optimizer = self.policy.optimizer
        groups = optimizer.param_groups
        self._has_critic_group |= self.critic_learning_rate is not None
        if not self._has_critic_group or any("critic" in group for group in groups):
            return
        first, actor = groups[0], set(self._actor_parameters())
        critic = [p for p in first["params"] if p.requires_grad and p not in actor]
        first["params"] = [p for p in first["params"] if p in actor or not p.requires_grad]
        optimizer.add_param_group(first | {"params": critic, "critic": True})

    def _update_learning_rate(self, optimizers: Any) -> None:
        self._split_optimizer()
        super()._update_learning_rate(optimizers)
        critic_rate = self._now(self.critic_learning_rate)
        if critic_rate is not None:
            self.logger.record("train/critic_learning_rate", critic_rate)
        for group in self.policy.optimizer.param_groups:
            name = "learning_rate"
            if critic_rate is not None and "critic" in group:
                name, group["lr"] = "critic_learning_rate", critic_rate
            # A schedule that ends at 0 may round to just below it.
            require(group["lr"] > -1e-12, name, "at least 0 throughout training", group["lr"])


def _takes(kind: type, name: str) -> bool:
    """Whether the constructor has this argument, or may pass it on to a base that has."""
    for base in kind.__mro__:
        arguments = inspect.signature(base.__init__).parameters  # type: ignore[misc]
        if name in arguments or all(a.kind is not a.VAR_KEYWORD for a in arguments.values()):
            return name in arguments
    return False
