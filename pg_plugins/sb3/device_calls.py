"""The calls of a policy that lives on an accelerator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pg_plugins.functional.transfers import on_host
from pg_plugins.sb3.policy_calls import Given, Observation, PolicyCalls
from pg_plugins.tracing import Traced
from pg_plugins.tracing.validation import unvalidated


class DeviceCalls(PolicyCalls):
    """The methods that end in `on_device` take and give tensors."""

    def __init__(self, policy: ActorCriticPolicy, trace: bool, unsquashed: bool) -> None:
        super().__init__(policy, trace, unsquashed)
        self._acting = Traced(self._act_unchecked, [], device=policy.device, stays_on_device=True)
        self._valuing = self._acting.alongside(self._value)

    def act(
        self, observation: Observation, given: Given, with_values: bool, watched: bool
    ) -> list[Any]:
        outputs = self.act_on_device(observation, given)
        return on_host(outputs if with_values else outputs[:2])

    def act_on_device(self, observation: Any, given: Given = ()) -> list[Any]:
        """As `act` with values."""
        self.latest = self._acting
        return list(self.with_noise(self._acting.unchecked, observation, self._keys, given))

    def values_on_device(self, *parts: Any) -> Tensor:
        return self._valuing.unchecked(*parts)[0]

    def reset_noise(self, n_envs: int) -> None:
        with unvalidated():
            super().reset_noise(n_envs)

    def _noise(self, distribution: Any) -> list[Any]:
        return [distribution.exploration_mat, distribution.exploration_matrices]

    def _act_unchecked(self, *tensors: Tensor) -> Sequence[Tensor | None]:
        with _UncheckedDraws():
            return self._forward(*tensors)


class _UncheckedDraws(TorchFunctionMode):
    """Makes the same random draws as torch, without its checks of their arguments.

    On CUDA, a check of probabilities that fails ends all use of the device by the process, and a
    check of deviations waits for the device. A NaN still shows, in the action's log-probability.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and function in (torch.multinomial, torch.bernoulli):
            args = args[0].nan_to_num(1.0), *args[1:]
        if (
            function is torch.normal
            and list(map(torch.is_tensor, args)) == [True] * 2
            and not kwargs
        ):
            mean, std = torch.broadcast_tensors(*args)
            return mean.new_empty(mean.shape).normal_().mul_(std).add_(mean)
        return function(*args, **kwargs or {})
