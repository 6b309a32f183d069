"""The inputs and outputs of an exported file: their names, and random values for them."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces

from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.envs.structure import KeyPath, children, choice_counts, is_composite, leaves
from pg_plugins.sb3.policies.context import is_recurrent
from pg_plugins.sb3.policies.features import env_action_space
from pg_plugins.sb3.policies.memory import PairedGRU

MASKS, EPISODE_START = "action_masks", "episode_start"
_LARGEST_BOUND = 1e4  # Envs often give float32's largest number when they mean no bound.


class Ports:
    """Names the file's arrays.

    Attributes:
        states: The recurrent inputs. They are ``[layers, batch, size]``, as `predict` has them.
        outputs: The parts of the action, and then the next states.
    """

    def __init__(self, model: Algorithm, observation_space: spaces.Space) -> None:
        self._policy: Any = model.policy
        self._observation_space, self.action_space = observation_space, env_action_space(model)
        self._choices = choice_counts(self.action_space) if model.use_masking else []
        self.states: list[str] = []
        if is_recurrent(self._policy):
            has_cells = not isinstance(self._policy.lstm_actor, PairedGRU)
            self.states = ["hidden_state", "cell_state"][: 1 + has_cells]
        self.outputs = [_name(("action", *path)) for path, _ in leaves(self.action_space)]
        self.outputs += [f"next_{name}" for name in self.states]

        others = [MASKS] * bool(self._choices) + [EPISODE_START] * bool(self.states)
        taken = {"", *self.outputs, *self.states, *others}
        keys = getattr(self._policy, "actor_keys", None)
        self._observations = {
            path: _name(("observation", *path) if _name(path) in taken else path)
            for path, _ in leaves(observation_space)
            if keys is None or _name(path) in keys
        }

    def batch_axis(self, name: str) -> int:
        return int(name in self.states or name in (f"next_{state}" for state in self.states))

    def observation(self, inputs: Mapping[str, Any]) -> Any:
        """The inputs in the env's structure, with zeros for what only the critic sees."""

        def part(space: Any, path: KeyPath) -> Any:
            if is_composite(space):
                parts = {key: part(child, (*path, key)) for key, child in children(space).items()}
                return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
            if path in self._observations:
                return inputs[self._observations[path]]
            return np.zeros((1, *space.shape), space.dtype)

        return part(self._observation_space, ())

    def random_inputs(self, rows: int) -> dict[str, np.ndarray]:
        """A batch of every input, in the file's order. Each call gives the same one."""
        generator = np.random.default_rng(rows)
        inputs = {
            self._observations[path]: _samples(leaf, rows, generator)
            for path, leaf in leaves(self._observation_space)
            if path in self._observations
        }
        if self._choices:
            draws = [generator.random((rows, count)) for count in self._choices]
            inputs[MASKS] = np.hstack([x >= np.median(x, 1, keepdims=True) for x in draws])
        if self.states:
            layers, _, size = self._policy.lstm_hidden_state_shape
            for name in self.states:
                inputs[name] = generator.uniform(-1, 1, (layers, rows, size)).astype(np.float32)
            inputs[EPISODE_START] = np.arange(rows) % 3 == 1
        return inputs


def _name(path: KeyPath) -> str:
    return "/".join(map(str, path))


def _samples(space: Any, rows: int, generator: np.random.Generator) -> np.ndarray:
    if isinstance(space, spaces.Box):
        low, high = (np.array(bound, np.float64) for bound in (space.low, space.high))
        is_bounded = np.maximum(abs(low), abs(high)) <= _LARGEST_BOUND
        centre = np.clip(0, low, high)
        near = np.maximum(low, centre - 3), np.minimum(high, centre + 3)
        low, high = np.where(is_bounded, (low, high), near)
        values = generator.uniform(low, high, (rows, *space.shape))
        return (values if space.low.dtype.kind == "f" else values.round()).astype(space.dtype)
    space = deepcopy(space)  # The env's own has a generator, which must stay as it is.
    space.seed(int(generator.integers(2**31)))
    return np.array([space.sample() for _ in range(rows)], space.dtype)
