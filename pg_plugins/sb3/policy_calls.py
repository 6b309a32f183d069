"""Every call of a policy without gradients, traced: arrays in, arrays out."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor
from torch.nn import Conv2d
from torch.nn.parameter import is_lazy

from pg_plugins.sb3.inspection import is_row_wise, squashes_exactly
from pg_plugins.sb3.policies import context
from pg_plugins.sb3.policies.views import exact_log_prob, policy_actions
from pg_plugins.tracing import Traced, threads_for
from pg_plugins.tracing.known import is_known
from pg_plugins.tracing.trees import builder, flatten
from pg_plugins.tracing.validation import unvalidated
from pg_plugins.training.batching import PIECE_ROWS, in_pieces, piece_size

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
_FEW_ROWS = 64
_SMALL_POLICY = 100_000  # parameters
_LOCKS: WeakKeyDictionary[ActorCriticPolicy, RLock] = WeakKeyDictionary()


class PolicyCalls:
    """Calls a policy on arrays. Call `check` whenever other code may have changed the policy.

    Args:
        unsquashed: Whether to also give a squashed action as it was sampled, from which its
            log-probability can be computed exactly.

    Attributes:
        lock: Is held by whichever thread is using the policy, which keeps state between its calls.
    """

    def __init__(self, policy: ActorCriticPolicy, trace: bool, unsquashed: bool) -> None:
        self.policy, self.trace, self._keeps_unsquashed = policy, trace, unsquashed
        self.lock = _LOCKS.setdefault(policy, RLock())
        space = policy.observation_space
        self._keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
        self.actor_keys = getattr(policy, "actor_keys", self._keys)
        self.context_keys = context.context_keys(policy)
        self.forward = self.latest = Traced(
            self._forward,
            [policy],
            ignored=SCRATCH,
            shows_ignored=True,
            device=policy.device,
            enabled=trace,
        )
        self._act = self.forward.alongside(self._action_alone)
        self._unseen = self.forward.alongside(self._forward)
        self._values = self.forward.alongside(self._value)
        self._evaluate = self.forward.alongside(self._evaluation)
        self._weight, self._device = next(policy.parameters(), torch.empty(0)), policy.device
        self._noise_tensors: list[Tensor] = []
        self._noise_arrays: list[np.ndarray] = []
        self._inspect()

    def match(self, policy: ActorCriticPolicy, trace: bool) -> bool:
        """Whether these are the calls for that policy, on the device where it is now."""
        return policy is self.policy and trace == self.trace and self._weight.device == self._device

    def check(self) -> None:
        if not self.forward.check():
            self._inspect()

    def act(
        self, observation: Observation, given: Given, with_values: bool, watched: bool
    ) -> list[Any]:
        """Actions, their unsquashed forms or None; then values, log-probabilities and memory.

        If it is `watched`, the policy's `action_dist` is left as a call of `forward` leaves it.
        """
        traced = self.latest = (
            self.forward if watched else self._unseen if with_values else self._act
        )
        with self.lock:
            if self.takes_one_array:
                return traced.unchecked(observation)  # type: ignore[arg-type]
            return self.with_noise(traced.unchecked, observation, self._keys, given)

    def draw_ahead(self, steps: int) -> None:
        """For so many calls of `act` without values. See `Traced.draw_ahead`."""
        with self.lock:
            self._act.draw_ahead(steps)

    @torch.no_grad()
    def reset_noise(self, n_envs: int) -> None:
        with self.lock, unvalidated() if self.is_all_known else nullcontext():
            self.policy.reset_noise(n_envs)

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

    def parts(self, observation: Any) -> Sequence[Any]:
        """The observation itself, or each entry of a Dict's, in order."""
        return _parts(observation, self._keys)

    def _over_rollout(self, traced: Traced, rows: tuple[np.ndarray, ...]) -> Sequence[np.ndarray]:
        count, size = len(rows[0]), _piece_size(rows)
        with self.lock, threads_for(min(count, size) * self._size, self.trace):
            if count <= size or not self.trace:
                return traced.unchecked(*rows)
            return in_pieces(traced.unchecked, rows, size)

    def _inspect(self) -> None:
        self.squashes = self._keeps_unsquashed and squashes_exactly(self.policy)
        has_noise = "exploration_mat" in vars(self.policy.action_dist)
        self.takes_one_array = not (self._keys or self.context_keys or has_noise)
        self.evaluable: dict[Any, bool] = {}  # what `can_evaluate` has said of each size of rollout
        for name in ("row_wise", "is_small", "weight_blocks", "_size"):
            vars(self).pop(name, None)

    @cached_property
    def row_wise(self) -> bool:
        """Whether the policy may be called on other rows, and at another time, than SB3 would."""
        return self.trace and is_row_wise(self.policy)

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
    def weight_blocks(self) -> list[Tensor]:
        """The bytes of the policy's parameters and buffers."""
        storages = (
            x.untyped_storage() for x in (*self.policy.parameters(), *self.policy.buffers())
        )
        return [torch.empty(0, dtype=torch.uint8, device="cpu").set_(x) for x in storages]

    @cached_property
    def _size(self) -> int:
        return sum(x.numel() for x in self.policy.parameters() if not is_lazy(x))

    def with_noise(self, call: Any, observation: Observation, keys: Any, given: Given) -> Any:
        """`call` of the observation's `keys`, the context and any exploration noise, as arrays."""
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

    def prediction(self, deterministic: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Actions and then any memory of the actor's, from the inputs that `with_noise` passes."""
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
    """The state of `action_dist`. Put it back after calls with gradients, which stop `deepcopy`."""
    state = vars(policy.action_dist)
    names = ["distribution", "_latent_sde"] if "weights_dist" in state else ["distribution"]
    return {name: state.get(name) for name in names}


def detach_noise(policy: ActorCriticPolicy) -> None:
    """gSDE draws its first noise with a graph, which nothing uses and which stops `deepcopy`."""
    state = vars(policy.action_dist)
    for name in state.keys() & {"weights_dist", *_NOISE}:
        shape = flatten(state[name], tensors := list[Tensor]())
        state[name] = builder(shape)(map(Tensor.detach, tensors))


def env_actions(policy: ActorCriticPolicy, space: Any, actions: np.ndarray) -> np.ndarray:
    """The policy's actions, scaled or clipped to the bounds of `space`."""
    if not isinstance(space, spaces.Box):
        return actions
    if policy._squash_output:
        return policy.unscale_action(actions)
    # With as many axes as the actions, the bounds take NumPy's quick loop for a single env.
    return np.minimum(np.maximum(actions, space.low[None]), space.high[None])


def with_batch_axis(policy: ActorCriticPolicy, observation: Any) -> tuple[Observation, bool]:
    """The observation with a leading axis, and whether it came with one."""
    space: Any = policy.observation_space
    if is_known(policy.obs_to_tensor):
        if type(observation) is not dict and type(observation) is not OrderedDict:
            if found := _as_given(observation, space):
                return found
        elif type(space) is spaces.Dict:
            parts = {key: _as_given(x, space.spaces.get(key)) for key, x in observation.items()}
            kinds = {part and part[1] for part in parts.values()}
            if len(kinds) == 1 and None not in kinds:
                return {key: part[0] for key, part in parts.items()}, kinds.pop()  # type: ignore[index,return-value]
    tensors, is_batch = policy.obs_to_tensor(observation)
    if isinstance(tensors, dict):
        return {key: part.numpy(force=True) for key, part in tensors.items()}, is_batch
    return tensors.numpy(force=True), is_batch


def _as_given(array: Any, space: Any) -> tuple[np.ndarray, bool] | None:
    """`with_batch_axis`, for an array that needs no conversion."""
    if type(array) is np.ndarray and type(space) is spaces.Box:
        if array.shape == space._shape:
            return array[None], False
        if array.shape[1:] == space._shape:
            return array, True
    return None


def _parts(observation: Any, keys: Sequence[str] | None) -> Sequence[np.ndarray]:
    return (observation,) if keys is None else [observation[key] for key in keys]


def _piece_size(rows: Sequence[np.ndarray]) -> int:
    return piece_size(rows, len(rows[0])) or PIECE_ROWS


def _unsquashed(action_dist: Any) -> Tensor:
    """The latest sample, as it was before the squashing."""
    if isinstance(action_dist, StateDependentNoiseDistribution):
        return action_dist.distribution.mean + action_dist.get_noise(action_dist._latent_sde)
    return action_dist.unsquashed
