"""Gives a rollout its advantages and its critic's targets."""

from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.running_mean_std import RunningMeanStd
from torchrl.objectives.value import ValueEstimatorBase

from pg_plugins.estimators import GAE, KStepTD, MonteCarlo, QMinusV, score_norms
from pg_plugins.functional.returns import discount_weight, episode_step, forward_scan
from pg_plugins.optim.batches import Arrays
from pg_plugins.ranks import ALONE, Moments, Ranks
from pg_plugins.sb3.inspection import is_stock, set_mode
from pg_plugins.sb3.policies.normalization import CLIP, EPSILON
from pg_plugins.sb3.policies.views import ActorView, is_row_wise_view, observation_keys
from pg_plugins.sb3.policy_calls import SCRATCH, PolicyCalls
from pg_plugins.sb3.rollouts.buffer import BufferRollout
from pg_plugins.sb3.rollouts.time_limits import TimeLimits
from pg_plugins.training.batching import for_each_row, piece_size
from pg_plugins.training.estimation import NEXT_VALUE, Q_VALUE, Estimation
from pg_plugins.training.rollout import MASK, flat
from pg_plugins.training.sharing import side_by_side

_OVER_EPISODES = ("mean", "optimal")  # These baselines come from the batch's other episodes.


class Advantages:
    """Runs the estimator, or the `compute_returns_and_advantage` of a buffer that has its own.

    Args:
        buffer_may_override: Whether such a buffer takes the estimator's place.
        attributes: The model's, from which any that `to_save` gave are taken out.
    """

    _estimation: Any = None
    _estimator: ValueEstimatorBase
    _trace: bool
    _ranks = ALONE

    def __init__(
        self, actor: ActorView, buffer_may_override: bool, attributes: dict[str, Any]
    ) -> None:
        self._actor, self._buffer_may_override = actor, buffer_may_override
        self._episode_steps = attributes.pop("_episode_steps", None)  # each env's t
        self._reward_statistics = attributes.pop("_reward_statistics", None) or {}

    def to_save(self) -> dict[str, Any]:
        """What carries over to the next rollout."""
        names = "_episode_steps", "_reward_statistics"
        return {name: vars(self)[name] for name in names}

    def __getstate__(self) -> dict[str, Any]:
        # Neither traces nor a process group can be copied.
        return {k: x for k, x in vars(self).items() if k not in ("_estimation", "_ranks")}

    @property
    def reward_moments(self) -> RunningMeanStd:
        """Those of the discounted returns so far."""
        return self._reward_statistics.setdefault("moments", RunningMeanStd())

    @property
    def status(self) -> dict[str, str]:
        return self._estimation.status if self._estimation else {}

    def using(
        self, estimator: ValueEstimatorBase, device: torch.device, trace: bool, ranks: Ranks
    ) -> Self:
        self._ranks = ranks
        if not self._estimation or self._estimator is not estimator or self._trace != trace:
            self._estimator, self._device, self._trace = estimator, device, trace
            self._estimation = Estimation(estimator, device, trace, SCRATCH)
        return self

    def takes_bootstrapped_rewards(self, buffer: RolloutBuffer) -> bool:
        """Whether a time limit's value should go into the reward, as in Stable-Baselines3.

        Monte Carlo returns never bootstrap, and a user's estimator gets the env's own rewards.
        """
        if type(self._estimator) in (GAE, KStepTD, QMinusV):
            return True
        return self._buffer_overrides(buffer) and not isinstance(self._estimator, MonteCarlo)

    def discount_weights(self, starts: np.ndarray, gamma: float) -> np.ndarray:
        """`gamma^t` for each of some steps, which go on from those of the previous call."""
        begins, carried = torch.from_numpy(starts != 0), self._episode_steps
        if carried is None or carried.shape != starts.shape[1:]:
            carried = np.zeros(starts.shape[1:], dtype=np.int64)
        done, first = begins.roll(-1, 0), torch.from_numpy(carried) * ~begins[0]
        self._episode_steps = episode_step(done, first)[-1].numpy() + 1
        return discount_weight(done, gamma, first, torch.float64).float().numpy()

    def normalize_rewards(self, rollout: BufferRollout, gamma: float) -> None:
        """Divide the rewards by the spread of the discounted return so far, and clip them."""
        state, rewards = self._reward_statistics, rollout.buffer.rewards
        moments = self.reward_moments
        terms, decay = rewards.astype(np.float64), gamma * (rollout.buffer.episode_starts == 0)
        if len(carried := state.get("returns", ())) == rewards.shape[1]:
            terms[0] += decay[0] * carried
        returns = forward_scan(torch.from_numpy(terms), torch.from_numpy(decay)).numpy()
        state["returns"] = returns[-1].copy()
        counted = returns.ravel() if rollout.mask is None else returns[rollout.mask]
        if (seen := self._ranks.pooled(Moments.of(counted))).n:
            moments.update_from_moments(*seen)
        rewards[...] = (rewards / np.sqrt(moments.var + EPSILON)).clip(-CLIP, CLIP)

    def estimate(self, rollout: BufferRollout, gamma: float, pad: bool) -> None:
        """Estimate from the values that were collected. See `Estimation` for `pad`."""
        buffer, limits = rollout.buffer, rollout.time_limits
        if self.takes_bootstrapped_rewards(buffer):
            limits.add_to(buffer.rewards, gamma)
        self._estimate(rollout, buffer, rollout.last_values, limits, pad)
        if not isinstance(self._estimator, MonteCarlo):  # Callbacks expect SB3's rewards.
            limits.add_to(buffer.rewards, gamma)

    def estimate_again(self, rollout: BufferRollout, calls: PolicyCalls, gamma: float) -> None:
        """Estimate from the critic as it is now. The buffer keeps its values and rewards."""
        buffer, limits = copy(rollout.buffer), rollout.time_limits
        if not rollout.last_inputs or buffer.generator_ready:
            raise ValueError(
                "`recompute_advantages` needs a rollout that our collector made, in a buffer "
                "whose `get` has not rearranged it."
            )
        set_mode(calls.policy, False)
        calls.check()
        context = rollout.context()
        seen = *calls.parts(buffer.observations), *(context[key] for key in calls.context_keys)
        if not calls.is_all_known:  # The policy may write to what it is given.
            seen = tuple(map(np.copy, seen))
        buffer.values = calls.values(*map(flat, seen)).reshape(buffer.values.shape)
        buffer.rewards = buffer.rewards.copy()
        # A reward has gamma * V_old in it already, so it gains gamma * (V_new - V_old).
        values = {at: calls.values(*inputs)[0] for at, inputs in limits.inputs.items()}
        renewed = TimeLimits({at: value - limits.added.get(at, 0) for at, value in values.items()})
        if limits.added:
            renewed.add_to(buffer.rewards, gamma)
        self._estimate(rollout, buffer, calls.values(*rollout.last_inputs), renewed, pad=False)
        set_mode(calls.policy, True)

    def _buffer_overrides(self, buffer: RolloutBuffer) -> bool:
        return self._buffer_may_override and not is_stock(buffer, "compute_returns_and_advantage")

    def _estimate(
        self,
        rollout: BufferRollout,
        buffer: RolloutBuffer,
        last_values: Any,
        limits: TimeLimits,
        pad: bool,
    ) -> None:
        """`buffer` has the values and rewards to use. The results go into the rollout."""
        done = np.concatenate([buffer.episode_starts[1:], rollout.last_starts[None]]) != 0
        if self._buffer_overrides(buffer):
            values = torch.as_tensor(last_values[:, None], device=self._device)
            buffer.compute_returns_and_advantage(values, done[-1])
            results = [buffer.advantages, buffer.returns]
        else:
            steps = self._inputs(rollout) | {"reward": buffer.rewards, "done": done}
            steps["state_value"] = rollout.entries.get("state_value", buffer.values)
            steps = _with_next_values(steps, last_values, limits)
            if self._ranks.size > 1 and vars(self._estimator).get("baseline") in _OVER_EPISODES:
                results = side_by_side(self._ranks, partial(self._estimation, pad=pad), steps)
            else:
                results = self._estimation(steps, pad)
        if rollout.is_on_device:
            rollout.entries["advantage"], rollout.entries["value_target"] = results
        else:
            rollout.buffer.advantages, rollout.buffer.returns = results

    def _inputs(self, rollout: BufferRollout) -> Arrays:
        steps = rollout.steps()
        keys: list[Any] = ["action", "action_log_prob"]
        if self._estimation.reads_observations:
            keys = [*observation_keys(rollout.buffer.observation_space), *keys]
        inputs = {key: steps[key] for key in keys} | self._from_networks(rollout)
        return inputs if rollout.mask is None else inputs | {MASK: rollout.mask}

    def _from_networks(self, rollout: BufferRollout) -> Arrays:
        """What the estimator cannot work out itself, or not without making floats of all images."""
        estimator, shape = self._estimator, rollout.buffer.rewards.shape
        optimal = vars(estimator).get("baseline") == "optimal"
        q: Any = estimator.q_network if type(estimator) is QMinusV else None
        if not optimal and (q is None or rollout.is_on_device):
            return {}
        rows = rollout.masked_rows()
        size = piece_size(rows.values(), rollout.size) if self._trace else None
        if not (optimal or (size and is_row_wise_view(q))):
            return {}

        def numbers(batch: Any) -> Any:
            return (score_norms(self._actor, batch) if optimal else q(batch)[Q_VALUE]).cpu()

        found = for_each_row(numbers, rows, size or rollout.size, self._device)
        return {"score_norm" if optimal else Q_VALUE: found.reshape(shape)}


def _with_next_values(steps: Arrays, last_values: Any, limits: TimeLimits) -> Arrays:
    """An episode is terminated at its end, unless the value of its time limit is still waiting."""
    join: Any = torch.cat if torch.is_tensor(last_values) else np.concatenate
    following = steps[NEXT_VALUE] = join([steps["state_value"][1:], last_values[None]])
    steps["terminated"] = steps["done"].copy()
    if limits.waiting:
        places, values = tuple(np.transpose(list(limits.waiting))), list(limits.waiting.values())
        following[places] = following.new_tensor(values) if torch.is_tensor(following) else values
        steps["terminated"][places] = False
    return steps
