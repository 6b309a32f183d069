"""Runs a TorchRL value estimator on steps whose values are known already."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.objectives.value import ValueEstimatorBase

from pg_plugins.estimators import GAE, KStepTD, MonteCarlo
from pg_plugins.optim.batches import Arrays
from pg_plugins.tracing import Traced
from pg_plugins.training.batching import padded, piece_size
from pg_plugins.training.rollout import MASK, flat

Q_VALUE = "state_action_value"
NEXT_VALUE = ("next", "state_value")


class Estimation:
    """Call it with entries of shape `[steps, envs, ...]` for their advantages and value targets.

    Besides what the estimator reads of the observations and actions, the entries are `"reward"`,
    `"done"`, `"terminated"`, `"state_value"` and `NEXT_VALUE`, and perhaps `MASK`.

    Args:
        ignored: See :class:`pg_plugins.tracing.Traced`.
    """

    def __init__(
        self,
        estimator: ValueEstimatorBase,
        device: torch.device,
        trace: bool,
        ignored: Collection[str] = (),
    ) -> None:
        self.estimator = estimator
        _ = estimator.tensor_keys  # Or TorchRL sets them in the first call, which prevents tracing.
        ignored = {*ignored, "value_network"}
        # These only watch the estimator. `alongside` gives each the function to call.
        self._traced = Traced(tuple, [estimator], ignored=ignored, device=device, enabled=trace)
        self._plain = Traced(tuple, [], device=device, enabled=False)
        self._on_device = Traced(tuple, [], device=device, stays_on_device=True)
        self._latest = self._traced

    @property
    def status(self) -> dict[str, str]:
        return {"advantage": self._latest.status}

    @property
    def reads_observations(self) -> bool:
        stock = type(self.estimator) in (GAE, KStepTD, MonteCarlo)
        return not stock or vars(self.estimator).get("baseline") not in (None, "mean", "value")

    def __call__(self, steps: Arrays, pad: bool = False) -> list[Any]:
        """With `pad`, masked steps round the length up, so that a few traces serve all lengths."""
        runner = self._traced
        length, envs = steps["reward"].shape
        if isinstance(steps["state_value"], Tensor):
            runner = self._on_device
        elif self.reads_observations and piece_size(map(flat, steps.values()), length * envs):
            runner = self._plain  # Padding and a trace would each copy the images.
        elif pad:
            steps = padded(steps, np.arange(length))
        self._latest = runner.alongside(self._estimate, tuple(steps))

        # TorchRL's estimators take no argument that stops them from calling their networks again.
        attributes = vars(self.estimator)
        names = ["value_network", "q_network"] if Q_VALUE in steps else ["value_network"]
        networks = {name: attributes[name] for name in names}
        attributes.update(dict.fromkeys(names))
        try:
            return [result[:length] for result in self._latest(*steps.values())]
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
