"""Runs a TorchRL value estimator on a rollout, traced, and puts its results in the buffer."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.objectives.value import ValueEstimatorBase

from pg_plugins.estimators import GAE, KStepTD, MonteCarlo
from pg_plugins.sb3.policy_calls import SCRATCH
from pg_plugins.sb3.rollouts.images import piece_size
from pg_plugins.sb3.rollouts.rollout import MASK, Arrays, Rollout, flat, padded_size
from pg_plugins.tracing import Traced

Q_VALUE = "state_action_value"


class Estimation:
    """The estimator is shown the values from collection, and so does not call the critic again."""

    def __init__(self, estimator: ValueEstimatorBase, device: torch.device, trace: bool) -> None:
        self.estimator = estimator
        self._guard = self.latest = Traced(
            tuple, [estimator], ignored=SCRATCH | {"value_network"}, device=device, enabled=trace
        )
        self._plain = Traced(tuple, [], device=device, enabled=False)

    def __call__(self, rollout: Rollout, last_values: np.ndarray, more: Arrays, pad: bool) -> None:
        """`more` has the `"reward"` and `"done"` of each step, and may have other entries.

        With `pad`, masked steps round the length up.
        """
        buffer = rollout.buffer
        next_values = np.concatenate([buffer.values[1:], last_values[None]])
        terminated = more["done"].copy()
        for at, value in rollout.truncations.items():
            next_values[at], terminated[at] = value, False
        inputs = (rollout.observations() if self._reads_observations() else {}) | more
        inputs["action"], inputs["action_log_prob"] = buffer.actions, buffer.log_probs
        inputs["state_value"], inputs["next", "state_value"] = buffer.values, next_values
        inputs["terminated"] = terminated
        if rollout.mask is not None:
            inputs[MASK] = rollout.mask
        steps = len(next_values)
        # Padding and a trace would each copy the images.
        as_they_are = self._reads_observations() and piece_size(
            map(flat, rollout.observations().values()), next_values.size
        )
        if pad and not as_they_are:
            times = np.arange(padded_size(steps))
            inputs = {key: x.take(times, 0, mode="clip") for key, x in inputs.items()}
            inputs[MASK][steps:] = False
        advantages, returns = self._call(inputs, self._plain if as_they_are else self._guard)
        buffer.advantages, buffer.returns = advantages[:steps], returns[:steps]

    @torch.no_grad()
    def on_device(self, tensors: dict[NestedKey, Tensor]) -> None:
        """Add the advantages and the returns to a rollout's tensors, which stay where they are."""
        with self._without_networks(tensors):
            results = self._estimate(tuple(tensors), *tensors.values())
        tensors["advantage"], tensors["value_target"] = (x.contiguous() for x in results)

    def _reads_observations(self) -> bool:
        stock = type(self.estimator) in (GAE, KStepTD, MonteCarlo)
        return not stock or vars(self.estimator).get("baseline") not in (None, "mean", "value")

    def _call(self, inputs: Arrays, guard: Traced) -> list[np.ndarray]:
        self.latest = guard.alongside(self._estimate, tuple(inputs))
        with self._without_networks(inputs):
            return self.latest(*inputs.values())

    @contextmanager
    def _without_networks(self, keys: Collection[NestedKey]) -> Iterator[None]:
        attributes = vars(self.estimator)
        networks = {"value_network": attributes["value_network"]}
        if Q_VALUE in keys:
            networks["q_network"] = attributes["q_network"]
        attributes.update(dict.fromkeys(networks))
        try:
            yield
        finally:
            attributes.update(networks)

    def _estimate(self, keys: Sequence[NestedKey], *tensors: Tensor) -> list[Tensor]:
        steps, envs = tensors[0].shape[:2]
        batch = TensorDict({}, [envs, steps], names=["env", "time"])
        for key, tensor in zip(keys, tensors, strict=True):
            # TorchRL has time last, and a trailing axis on each step's numbers.
            is_number = tensor.ndim == 2 and key not in ("action_log_prob", MASK)
            key = ("next", key) if key in ("reward", "done", "terminated") else key
            batch[key] = tensor.transpose(0, 1)[..., None] if is_number else tensor.transpose(0, 1)
        batch = self.estimator(batch)
        outputs = (batch[key] for key in ("advantage", "value_target"))
        return [output.reshape(envs, steps).T.float() for output in outputs]
