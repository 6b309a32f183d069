"""Every call of a policy without gradients, traced: arrays in, arrays out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from operator import itemgetter
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Size, Tensor, cat
from torch.distributions import Distribution
from torch.nn import Conv2d
from torch.nn.parameter import is_lazy

from pg_plugins.sb3.envs.batched import map_arrays
from pg_plugins.sb3.inspection import is_row_wise, set_mode, squashes_exactly
from pg_plugins.sb3.policies import context
from pg_plugins.sb3.policies.views import exact_log_prob, policy_actions
from pg_plugins.sb3.rollouts.images import piece_size
from pg_plugins.tracing import Traced, threads_for
from pg_plugins.tracing.trees import builder, flatten

Observation = np.ndarray | dict[str, np.ndarray]
Given = Sequence[np.ndarray]  # a context, in the order of `context_keys`

_NOISE = ("exploration_mat", "exploration_matrices")
# What SB3's distribution objects overwrite at every call, and the noise, which is an input.
SCRATCH = frozenset(
    {
        "distribution",
        "_latent_sde",
        "_outputs",
        "weights_dist",
        "unsquashed",
        "gaussian_actions",
        *_NOISE,
    }
)
_FEW_ROWS, _ROWS_AT_ONCE = 64, 1024
_SMALL_POLICY = 100_000  # parameters
_LOCKS: WeakKeyDictionary[ActorCriticPolicy, RLock] = WeakKeyDictionary()


class PolicyCalls:
    """Call `check` whenever other code may have changed the policy.

    With `unsquashed`, a squashed action's log-probability is exact, and needs that form of it.

    Attributes:
        lock: Is held by whichever thread is using the policy, which keeps state between its calls.
    """

    def __init__(self, policy: ActorCriticPolicy, trace: bool, unsquashed: bool) -> None:
        self.policy, self._trace, self._keeps_unsquashed = policy, trace, unsquashed
        self.lock = _LOCKS.setdefault(policy, RLock())
        space = policy.observation_space
        self._keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
        self.actor_keys = getattr(policy, "actor_keys", self._keys)
        self.context_keys = context.context_keys(policy)
        traced = partial(Traced, ignored=SCRATCH, device=policy.device, enabled=trace)
        self.forward = self.latest = traced(self._forward, [policy], shows_ignored=True)
        self._act = self.forward.alongside(self._action_alone)
        self._unseen = self.forward.alongside(self._forward)
        self._values = self.forward.alongside(self._value)
        self._evaluate = self.forward.alongside(self._evaluation)
        predicting = partial(traced, shows_ignored=True, prepare=partial(set_mode, policy, False))
        self._sample = self.latest_prediction = predicting(
            partial(self._prediction, False), [policy]
        )
        self._mode = self._sample.alongside(self._prediction, True, shows_ignored=True)
        self.latest_count = 0  # the rows of the latest large batch that was given to `predict`
        self._noise_tensors: list[Tensor] = []
        self._noise_arrays: list[np.ndarray] = []
        self._inspect()

    def check(self) -> None:
        if not self.forward.check():
            self._inspect()

    def act(
        self, observation: Observation, given: Given, with_values: bool, watched: bool
    ) -> list[Any]:
        """Actions, their unsquashed forms or None; then values, log-probabilities and memory.

        If it is `watched`, the policy is left with its distribution.
        """
        traced = self.latest = (
            self.forward if watched else self._unseen if with_values else self._act
        )
        with self.lock:
            return self._with_noise(traced.unchecked, observation, self._keys, given)

    def predict(self, observation: Observation, given: Given, deterministic: bool) -> list[Any]:
        """Actions, and then any memory of the actor's."""
        traced = self.latest_prediction = self._mode if deterministic else self._sample
        own = map_arrays(np.ndarray.copy, observation)  # The policy may write to it.
        outputs = self._with_noise(traced, own, self.actor_keys, given)
        if self.policy.training:  # No layer has read its mode, so no guard has seen to that.
            set_mode(self.policy, False)
        return outputs

    def predict_in_pieces(self, observation: Observation, count: int, rows: int) -> Any:
        """`predict` of the likeliest actions for `count` observations, `rows` at a time.

        None where that could be told from one call on them all.
        """
        set_mode(self.policy, False)
        self._mode.check()
        if not is_row_wise(self.policy):
            return None
        first = map_arrays(itemgetter(slice(rows)), observation)
        if not self._with_noise(self._mode.has_no_islands, first, self.actor_keys, ()):
            return None
        action_dist, distributions = self.policy.action_dist, []

        def predict(piece: Observation) -> list[Any]:
            actions = self.predict(piece, (), deterministic=True)
            distributions.append(action_dist.distribution)
            return actions

        outputs = _in_pieces(predict, observation, count, rows)
        action_dist.distribution = _joined(distributions)
        return outputs

    def values(self, *rows: np.ndarray) -> np.ndarray:
        """From the parts of observations, and then any memory."""
        if len(rows[0]) > _FEW_ROWS:
            return self._over_rollout(self._values, rows)[0]
        with self.lock:
            return self._values.unchecked(*rows)[0]

    def evaluate(self, *rows: np.ndarray) -> Sequence[np.ndarray]:
        """Values and log-probabilities, from observations, context, actions and unsquashed ones."""
        return self._over_rollout(self._evaluate, rows)

    def can_evaluate(self, *rows: np.ndarray) -> bool:
        """Whether `evaluate` on such rows would run no code but the libraries'."""
        size = _piece_size(rows)
        pieces = (
            [x[start : start + size] for x in rows] for start in (0, len(rows[0]) // size * size)
        )
        with self.lock:
            return all(self._evaluate.has_no_islands(*piece) for piece in pieces if len(piece[0]))

    def parts(self, observation: Any) -> Sequence[np.ndarray]:
        return _parts(observation, self._keys)

    def _over_rollout(self, traced: Traced, rows: tuple[np.ndarray, ...]) -> Sequence[np.ndarray]:
        count, size = len(rows[0]), _piece_size(rows)
        with self.lock, threads_for(min(count, size) * self._size, self._trace):
            if count <= size or not self._trace:
                return traced.unchecked(*rows)
            return _in_pieces(lambda piece: traced.unchecked(*piece), rows, count, size)

    def _inspect(self) -> None:
        self.squashes = self._keeps_unsquashed and squashes_exactly(self.policy)
        self.evaluable: dict[Any, bool] = {}  # what `can_evaluate` has said of each size of rollout
        for name in ("row_wise", "is_small", "memory", "_size"):
            vars(self).pop(name, None)

    @cached_property
    def row_wise(self) -> bool:
        """Whether the policy may be called on other rows, and at another time, than SB3 would."""
        return self._trace and is_row_wise(self.policy)

    @property
    def is_all_known(self) -> bool:
        """Whether the policy is row-wise, and no foreign code has been met in acting."""
        return self.row_wise and not self.latest.met_foreign_code

    @cached_property
    def is_small(self) -> bool:
        """Whether a step's time goes to overhead, so that the actor may as well run twice."""
        convolves = any(isinstance(module, Conv2d) for module in self.policy.modules())
        return self._size < _SMALL_POLICY and not convolves and self.policy.device.type == "cpu"

    @cached_property
    def memory(self) -> list[memoryview]:
        """The bytes of the policy's parameters and buffers."""
        storages = (
            x.untyped_storage() for x in (*self.policy.parameters(), *self.policy.buffers())
        )
        return [
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(x).numpy().data for x in storages
        ]

    @cached_property
    def _size(self) -> int:
        return sum(x.numel() for x in self.policy.parameters() if not is_lazy(x))

    def _with_noise(self, call: Any, observation: Observation, keys: Any, given: Given) -> Any:
        distribution, inputs = self.policy.action_dist, (*_parts(observation, keys), *given)
        if "exploration_mat" in distribution.__dict__:  # gSDE
            inputs = (*inputs, *self._noise(distribution))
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
            if not self.squashes:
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


def latest_results(policy: ActorCriticPolicy) -> dict[str, Any]:
    """What to put back after a call with gradients, since a graph would stop `deepcopy`."""
    state = vars(policy.action_dist)
    names = ["distribution", "_latent_sde"] if "weights_dist" in state else ["distribution"]
    return {name: state.get(name) for name in names}


def detach_noise(policy: ActorCriticPolicy) -> None:
    """gSDE draws its first noise with a graph, which nothing uses and which stops `deepcopy`."""
    state = vars(policy.action_dist)
    for name in state.keys() & {"weights_dist", *_NOISE}:
        shape = flatten(state[name], tensors := list[Tensor]())
        state[name] = builder(shape)(map(Tensor.detach, tensors))


def _parts(observation: Any, keys: Sequence[str] | None) -> Sequence[np.ndarray]:
    return (observation,) if keys is None else [observation[key] for key in keys]


def _in_pieces(call: Callable[[Any], list[Any]], batch: Any, count: int, rows: int) -> list[Any]:
    """The outputs of `call` for a batch of `count` rows, which it is given `rows` at a time."""
    cuts = (itemgetter(slice(start, start + rows)) for start in range(0, count, rows))
    pieces = [call(map_arrays(cut, batch)) for cut in cuts]
    return [np.concatenate(outputs) for outputs in zip(*pieces, strict=True)]


def _piece_size(rows: Sequence[np.ndarray]) -> int:
    return piece_size(rows, len(rows[0])) or _ROWS_AT_ONCE


def _joined(parts: Sequence[Any], axes: int = 0) -> Any:
    """One torch distribution for the rows of all of these. Their tensors have `axes` or more."""
    first = parts[0]
    if isinstance(first, list | tuple) and not isinstance(first, Size):
        return type(first)(_joined(each, axes) for each in zip(*parts, strict=True))
    if not isinstance(first, Distribution):
        return cat(parts) if isinstance(first, Tensor) and first.ndim >= axes else first  # type: ignore[arg-type]
    whole, axes = copy(first), len(first.batch_shape)
    vars(whole).update(
        {name: _joined([vars(x)[name] for x in parts], axes) for name in vars(first)}
    )
    whole._batch_shape = Size([sum(x.batch_shape[0] for x in parts), *first.batch_shape[1:]])
    return whole


def _unsquashed(action_dist: Any) -> Tensor:
    """The latest sample, as it was before the squashing."""
    if isinstance(action_dist, StateDependentNoiseDistribution):
        return action_dist.distribution.mean + action_dist.get_noise(action_dist._latent_sde)
    return action_dist.unsquashed
