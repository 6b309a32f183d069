"""Every call of a policy without gradients, traced: arrays in, arrays out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, as_tensor, no_grad
from torch.nn import Conv2d

from pg_plugins.sb3.envs.batched import map_arrays
from pg_plugins.sb3.inspection import critic_layers, is_row_wise, set_mode, squashes_exactly
from pg_plugins.sb3.policies import context
from pg_plugins.sb3.policies.views import exact_log_prob, policy_actions
from pg_plugins.sb3.rollouts.images import piece_size
from pg_plugins.tracing import Traced, threads_for

Observation = np.ndarray | dict[str, np.ndarray]
Given = Sequence[np.ndarray]  # a context, in the order of `context_keys`

_NOISE = ("exploration_mat", "exploration_matrices")
# What SB3's distribution objects overwrite at every call, and the noise, which is an input.
SCRATCH = frozenset(
    {"distribution", "_latent_sde", "_outputs", "weights_dist", "unsquashed", *_NOISE}
)
_FEW_ROWS, _ROWS_AT_ONCE = 64, 1024
_SMALL_POLICY = 100_000  # parameters


class PolicyCalls:
    """Call `check` whenever other code may have changed the policy.

    With `unsquashed`, a squashed action's log-probability is exact, and needs that form of it.
    """

    def __init__(self, policy: ActorCriticPolicy, trace: bool, unsquashed: bool) -> None:
        self.policy, self._trace, self._keeps_unsquashed = policy, trace, unsquashed
        space = policy.observation_space
        self._keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
        self.actor_keys = getattr(policy, "actor_keys", self._keys)
        self.context_keys = context.context_keys(policy)
        traced = partial(Traced, ignored=SCRATCH, device=policy.device, enabled=trace)
        self.forward = self.latest = traced(self._forward, [policy])
        self._act = self.forward.alongside(self._action_alone)
        self._values = self.forward.alongside(self._value)
        self._evaluate = self.forward.alongside(self._evaluation)
        predicting = partial(
            traced, unused=critic_layers(policy), prepare=partial(set_mode, policy, False)
        )
        self._sample = predicting(partial(self._prediction, False), [policy])
        self._mode = self.latest_prediction = self._sample.alongside(self._prediction, True)
        self._noise_tensors: list[Tensor] = []
        self._noise_arrays: list[np.ndarray] = []
        self._inspect()

    def check(self) -> None:
        if not self.forward.check():
            self._inspect()

    def act(self, observation: Observation, given: Given, with_values: bool) -> list[Any]:
        """Actions, their unsquashed forms or None; then values, log-probabilities and memory."""
        traced = self.latest = self.forward if with_values else self._act
        return self._with_noise(traced.unchecked, observation, self._keys, given)

    def predict(self, observation: Observation, given: Given, deterministic: bool) -> list[Any]:
        """Actions, and then any memory of the actor's."""
        traced = self.latest_prediction = self._mode if deterministic else self._sample
        return self._with_noise(traced, observation, self.actor_keys, given)

    def predict_in_pieces(self, observation: Observation, count: int, rows: int) -> np.ndarray:
        """The likeliest actions for `count` observations, `rows` at a time, with no context."""
        predict = partial(self.predict, given=(), deterministic=True)
        [actions] = _in_pieces(predict, observation, count, rows)
        self.policy.action_dist.distribution = _OnDemand(self, observation, ())  # type: ignore[assignment]
        return actions

    def values(self, *rows: np.ndarray) -> np.ndarray:
        """From the parts of observations, and then any memory."""
        if len(rows[0]) > _FEW_ROWS:
            return self._over_rollout(self._values, rows)[0]
        return self._values.unchecked(*rows)[0]

    def evaluate(self, *rows: np.ndarray) -> Sequence[np.ndarray]:
        """Values and log-probabilities, from observations, context, actions and unsquashed ones."""
        return self._over_rollout(self._evaluate, rows)

    def parts(self, observation: Any) -> Sequence[np.ndarray]:
        return _parts(observation, self._keys)

    def _over_rollout(self, traced: Traced, rows: tuple[np.ndarray, ...]) -> Sequence[np.ndarray]:
        count = len(rows[0])
        size = piece_size(rows, count) or _ROWS_AT_ONCE
        with threads_for(min(count, size) * self._size):
            if count <= size:
                return traced.unchecked(*rows)
            return _in_pieces(lambda piece: traced.unchecked(*piece), rows, count, size)

    def _inspect(self) -> None:
        self.row_wise = self._trace and is_row_wise(self.policy)
        self._squashes = self._keeps_unsquashed and squashes_exactly(self.policy)
        self._size = sum(parameter.numel() for parameter in self.policy.parameters())
        # Whether a step's time goes to overhead, so that the actor may as well run twice.
        convolves = any(isinstance(module, Conv2d) for module in self.policy.modules())
        self.is_small = self._size < _SMALL_POLICY and not convolves

    def _with_noise(
        self, call: Any, observation: Observation, keys: Any, given: Given
    ) -> list[Any]:
        distribution, inputs = self.policy.action_dist, (*_parts(observation, keys), *given)
        if "exploration_mat" in distribution.__dict__:  # gSDE
            inputs = (*inputs, *self._noise(distribution))
        distribution.distribution = _OnDemand(self, observation, given)  # type: ignore[assignment]
        return call(*inputs)

    def _noise(self, distribution: Any) -> list[np.ndarray]:
        tensors = [getattr(distribution, name) for name in _NOISE]
        if list(map(id, tensors)) != list(map(id, self._noise_tensors)):
            self._noise_tensors = tensors
            self._noise_arrays = [tensor.numpy(force=True) for tensor in tensors]
        return self._noise_arrays

    def _split(
        self, tensors: Sequence[Tensor], keys: Any
    ) -> tuple[PyTorchObs, context.Context, Sequence[Tensor]]:
        """The observation, the context, and the rest."""
        rest = iter(tensors)
        observation = next(rest) if keys is None else dict(zip(keys, rest, strict=False))
        return observation, dict(zip(self.context_keys, rest, strict=False)), list(rest)

    @contextmanager
    def _exploring(self, noise: Sequence[Tensor]) -> Iterator[None]:
        state, given = vars(self.policy.action_dist), dict(zip(_NOISE, noise, strict=False))
        own = {name: state[name] for name in given}
        state.update(given)
        try:
            yield
        finally:
            # A policy that has drawn new noise keeps it.
            state.update({name: own[name] for name in given if state[name] is given[name]})

    def _forward(self, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        observation, given, noise = self._split(tensors, self._keys)
        with self._exploring(noise):
            actions, values, log_probs, *memory = context.act(self.policy, observation, given)
            if not self._squashes:
                return actions, None, values, log_probs, *memory
            unsquashed = _unsquashed(self.policy.action_dist)
        return actions, unsquashed, values, exact_log_prob(self.policy, unsquashed), *memory

    def _action_alone(self, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        return self._forward(*tensors)[:2]

    def _prediction(self, deterministic: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        observation, given, noise = self._split(tensors, self.actor_keys)
        with self._exploring(noise):
            actions, *memory = context.predict(self.policy, observation, given, deterministic)
        return actions.reshape((-1, *self.policy.action_space.shape)), *memory  # type: ignore[misc]

    def _value(self, *tensors: Tensor) -> tuple[Tensor]:
        return (context.values(self.policy, *self._split(tensors, self._keys)[:2]).flatten(),)

    def _evaluation(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        observation, given, (actions, *unsquashed) = self._split(tensors, self._keys)
        policy, actions = self.policy, policy_actions(self.policy, actions)
        values, log_probs, _ = context.evaluate(policy, observation, given, actions)
        return values.flatten(), exact_log_prob(policy, *unsquashed) if unsquashed else log_probs


def _parts(observation: Any, keys: Sequence[str] | None) -> Sequence[np.ndarray]:
    return (observation,) if keys is None else [observation[key] for key in keys]


def _in_pieces(call: Callable[[Any], list[Any]], batch: Any, count: int, rows: int) -> list[Any]:
    """The outputs of `call` for a batch of `count` rows, which it is given `rows` at a time."""
    cuts = (itemgetter(slice(start, start + rows)) for start in range(0, count, rows))
    pieces = [call(map_arrays(cut, batch)) for cut in cuts]
    return [np.concatenate(outputs) for outputs in zip(*pieces, strict=True)]


def _unsquashed(action_dist: Any) -> Tensor:
    """The latest sample, as it was before the squashing."""
    if isinstance(action_dist, StateDependentNoiseDistribution):
        return action_dist.distribution.mean + action_dist.get_noise(action_dist._latent_sde)
    return action_dist.unsquashed


class _OnDemand:
    """Stands for `policy.action_dist.distribution`, which a replay does not build."""

    __slots__ = ("_calls", "_given", "_observation", "_real")

    def __init__(self, calls: PolicyCalls, observation: Observation, given: Given) -> None:
        self._calls, self._observation, self._given, self._real = calls, observation, given, None

    def _built(self) -> Any:
        if self._real is None:
            policy, keys = self._calls.policy, self._calls.context_keys
            tensors = (as_tensor(array, device=policy.device) for array in self._given)
            given = dict(zip(keys, tensors, strict=True))
            with no_grad():
                observation, _ = policy.obs_to_tensor(self._observation)
                self._real = context.distribution(policy, observation, given).distribution
        return self._real

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._built(), name)

    def __getitem__(self, index: Any) -> Any:
        return self._built()[index]

    def __len__(self) -> int:
        return len(self._built())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()
