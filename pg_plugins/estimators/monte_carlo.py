"""Monte Carlo estimation: REINFORCE's weights and baselines."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey, expand_as_right
from torch import Tensor

from pg_plugins.estimators.base import Estimator
from pg_plugins.estimators.critics import input_keys
from pg_plugins.estimators.time_first import TimeFirstView
from pg_plugins.functional.baselines import fingerprint, optimal_baseline, time_baseline
from pg_plugins.functional.returns import episode_starts, reward_to_go, trajectory_return

Weights = Literal["reward_to_go", "trajectory"]
NamedBaseline = Literal["mean", "value", "optimal"]
Baseline = NamedBaseline | Callable[[Any], Any] | None


class MonteCarlo(Estimator):
    """``A_t = G_t - b`` or ``R(tau) - b`` (Williams, 1992), for batches of whole episodes.

    It never bootstraps: a truncated episode is worth the rewards that it got. The value target is
    always the reward-to-go ``G_t``.

    Args:
        weights: ``"reward_to_go"``, or ``"trajectory"`` for the whole episode's return, which
            holds the outer ``gamma^t`` already.
        baseline: ``None``, or

            - ``"mean"``: the other episodes' mean return, or reward-to-go at the same ``t``.
            - ``"value"``: the critic's ``V(s_t)``.
            - ``"optimal"``: the other episodes' mean at the same ``t``, weighted by the entry
              ``"score_norm"`` (see :func:`score_norms`). The more of them have the same
              ``"observation"`` there, the more it relies on those alone.
            - A function from ``N`` observations to ``N`` numbers.

    :class:`Estimator` describes the other arguments.
    """

    @dataclass
    class _AcceptedKeys(Estimator._AcceptedKeys):
        observation: NestedKey = "observation"
        score_norm: NestedKey = "score_norm"

    default_keys = _AcceptedKeys
    bootstraps = False
    baseline: Baseline

    def __init__(
        self,
        *,
        gamma: float | Tensor,
        value_network: TensorDictModuleBase | None = None,
        weights: Weights = "reward_to_go",
        baseline: Baseline = None,
        **options: Any,
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **options)
        if weights not in get_args(Weights):
            raise ValueError(f"weights must be one of {get_args(Weights)}, got {weights!r}.")
        if not (baseline is None or callable(baseline) or baseline in get_args(NamedBaseline)):
            raise ValueError(
                f"baseline must be None, a function or one of {get_args(NamedBaseline)}, "
                f"got {baseline!r}."
            )
        self.weights = weights
        self.__dict__["baseline"] = baseline  # like the critic, a module here is not a submodule

    def _target(self, rollout: TimeFirstView) -> Tensor:
        return reward_to_go(rollout.reward, rollout.done, rollout.discount(self.gamma))

    def _advantage_and_target(self, rollout: TimeFirstView) -> tuple[Tensor, Tensor]:
        returns = target = self._target(rollout)
        if self.weights == "trajectory":
            returns = trajectory_return(rollout.reward, rollout.done, self.gamma)
        if self.baseline is None:
            return returns.clone(), target
        return rollout.zero_padding(returns - self._baseline(rollout, returns)), target

    def _baseline(self, rollout: TimeFirstView, returns: Tensor) -> Tensor:
        if callable(self.baseline):
            return self._call(self.baseline, rollout)
        if self.baseline == "value":
            return rollout.value
        if self.baseline == "optimal":
            norms = rollout.read(self.tensor_keys.score_norm).to(returns.dtype)
            states = expand_as_right(self._states(rollout), returns)
            return _over_rows(optimal_baseline, rollout, returns, norms, rollout.done, states)
        counted = torch.ones_like(returns)
        if self.weights == "trajectory":  # an episode counts once, however long it is
            counted = episode_starts(rollout.done).to(returns.dtype)
        return _over_rows(
            time_baseline, rollout, returns, rollout.zero_padding(counted), rollout.done
        )

    def _call(self, function: Callable[[Any], Any], rollout: TimeFirstView) -> Tensor:
        reward = rollout.restore(rollout.reward)
        steps = rollout.data.batch_size.numel()
        seen = rollout.data[self.tensor_keys.observation]
        given = function(seen.flatten(0, rollout.data.ndim - 1))
        baseline = torch.as_tensor(given, dtype=reward.dtype, device=reward.device)
        if baseline.ndim == 0:
            return baseline
        if len(baseline) != steps or baseline.numel() != reward.numel():
            raise ValueError(
                f"The baseline must return one number for each reward, but for {steps} "
                f"observations it returned shape {list(baseline.shape)}."
            )
        return rollout.time_first(baseline.reshape(reward.shape))

    def _states(self, rollout: TimeFirstView) -> Tensor:
        seen, shape = rollout.data[self.tensor_keys.observation], rollout.data.batch_size
        parts: Any = [seen] if isinstance(seen, Tensor) else seen.values(True, leaves_only=True)
        return rollout.time_first(fingerprint(part.reshape(*shape, -1) for part in parts))

    def _input_keys(self) -> list[NestedKey]:
        keys, needed = self.tensor_keys, []
        if self.value_network is not None or self.baseline == "value":
            needed += input_keys(self.value_network, keys.value)
        if self.baseline == "optimal":
            needed += [keys.observation, keys.score_norm]
        if callable(self.baseline):
            needed += [keys.observation]
        return needed


def _over_rows(baseline: Callable[..., Tensor], rollout: TimeFirstView, *entries: Tensor) -> Tensor:
    """Call a function of `pg_plugins.functional.baselines`, with all batch dimensions as one."""
    shape = entries[0].shape
    rows = (shape[0], -1, *shape[rollout.data.ndim :])
    return baseline(*(entry.reshape(rows) for entry in entries)).reshape(shape)
