"""Writes the steps of one rollout into the buffer, and refuses numbers that are not finite."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from pg_plugins.functional.errors import NotFinite, is_finite
from pg_plugins.sb3.inspection import is_stock
from pg_plugins.sb3.policy_calls import Given, Observation, PolicyCalls
from pg_plugins.sb3.predicting import as_batch
from pg_plugins.sb3.rollouts.carrying import Carrying
from pg_plugins.sb3.rollouts.evaluation import LaterEvaluation
from pg_plugins.sb3.rollouts.horizons import FixedSteps
from pg_plugins.sb3.rollouts.rollout import Rollout

if TYPE_CHECKING:
    from pg_plugins.sb3.collecting import Collecting

_MAX_ENVS_EVALUATED_LATER = 32  # with more, a step is a large enough batch by itself
_PLAIN_FLOATS = (np.float32, np.float64)


class Recording:
    def __init__(
        self,
        model: Collecting,
        buffer: RolloutBuffer,
        horizon: FixedSteps,
        carrying: Carrying | None,
    ) -> None:
        self._model, self.buffer, self._horizon, self._carrying = model, buffer, horizon, carrying
        self._stock_add = is_stock(buffer, "add")
        self._is_dict = isinstance(buffer.observations, dict)
        self._first_step, self._n_envs = model.num_timesteps, buffer.n_envs
        self.masks: list[np.ndarray] = []
        self._transitions: np.ndarray | None = None
        self._unsquashed: list[np.ndarray] = []
        self._rollout = Rollout(buffer)
        self._later: LaterEvaluation | None = None

    def plan_evaluation(self, calls: PolicyCalls, meddles: bool) -> LaterEvaluation | None:
        """What will compute the values and log-probabilities at the end, if nothing could tell."""
        buffer, model = self.buffer, self._model
        few = self._n_envs <= _MAX_ENVS_EVALUATED_LATER and not self._horizon.varies
        if not (few and self._stock_add and calls.row_wise and calls.is_small):
            return None
        exact = buffer.actions.dtype in _PLAIN_FLOATS or type(model.action_space) is not spaces.Box
        for stored, seen in zip(
            *map(calls.parts, (buffer.observations, model._last_obs)), strict=True
        ):
            exact &= stored.dtype in (seen.dtype, *_PLAIN_FLOATS)
        masks = self._carrying.masks if self._carrying else None
        later = LaterEvaluation(calls, buffer, masks, meddles)
        self._later = later if exact and later.is_possible() else None
        return self._later

    def catch_up(self, unsquashed: np.ndarray | None) -> None:
        """The env has changed the policy in the latest step. Evaluate all up to that one now."""
        buffer, later, self._later = self.buffer, self._later, None
        assert later is not None
        self._store_observation()
        steps = [*self._unsquashed, *([] if unsquashed is None else [unsquashed])]
        buffer.values[...], buffer.log_probs[...] = later.results(steps)

    def count(self, dones: np.ndarray) -> int:
        """How many transitions the latest step made."""
        if not self._horizon.masks:
            return self._n_envs
        self._transitions = self._horizon.transitions()
        self.masks.append(self._horizon.counted(self._transitions, dones))
        return int(np.count_nonzero(self._transitions))

    def counted_infos(self, infos: Sequence[dict[str, Any]]) -> Any:
        if not self.masks:
            return infos
        return [info if counts else {} for info, counts in zip(infos, self.masks[-1], strict=True)]

    def starts(self, dones: np.ndarray) -> np.ndarray:
        """The envs whose next step continues no episode."""
        return dones.copy() if self._transitions is None else dones | ~self._transitions

    def checked(self, observation: Any, actions: np.ndarray | None = None) -> Observation:
        """A copy of an observation, since an env may write the next one over it."""
        if not self._is_dict:
            if not is_finite(observation):
                self._refuse("observation", observation, actions)
            return observation.copy()
        for key, part in observation.items():
            if not is_finite(part):
                self._refuse(f"observation {key!r}", part, actions)
        return {key: part.copy() for key, part in observation.items()}

    def bootstrap(
        self, calls: PolicyCalls, rewards: np.ndarray, dones: np.ndarray, infos: Sequence[Any]
    ) -> None:
        """Add the last state's discounted value to the reward of each truncated episode."""
        for env in np.flatnonzero(dones).tolist():
            final = infos[env].get("terminal_observation")
            if final is None or not infos[env].get("TimeLimit.truncated", False):
                continue
            calls.check()
            parts = calls.parts(as_batch(calls.policy, final)[0])
            if not all(map(is_finite, parts)):
                raise not_finite("final observation", env, self._model.num_timesteps)
            if self._carrying:
                parts = [*parts, *self._carrying.latest(np.zeros(1), slice(env, env + 1))]
            at, value = (self.buffer.pos, env), calls.values(*parts)[0]
            self._rollout.truncations[at], self._rollout.final_inputs[at] = value, parts
            rewards[env] += self._model._bootstrap_factor() * value

    def add(
        self,
        actions: np.ndarray,
        unsquashed: np.ndarray | None,
        rewards: np.ndarray,
        evaluation: Sequence[Any],
    ) -> None:
        """Write a step. `evaluation` is its values and log-probabilities, if they are known."""
        model, buffer, at = self._model, self.buffer, self.buffer.pos
        if unsquashed is not None:
            self._unsquashed.append(unsquashed)
        if not self._stock_add:
            actions = actions.reshape(-1, 1) if actions.ndim == 1 else actions
            step: Any = model._last_obs, actions, rewards, model._last_episode_starts, *evaluation
            buffer.add(*step, **self._carrying.for_buffer(buffer) if self._carrying else {})
            return
        self._store_observation()
        buffer.actions[at] = actions.reshape(self._n_envs, -1)
        buffer.rewards[at] = rewards
        buffer.episode_starts[at] = model._last_episode_starts
        if evaluation:
            values, log_probs = (
                x if type(x) is np.ndarray else x.cpu().numpy() for x in evaluation
            )
            buffer.values[at], buffer.log_probs[at] = values.ravel(), log_probs
        buffer.pos = at + 1
        buffer.full = buffer.pos == buffer.buffer_size

    def _store_observation(self) -> None:
        buffer, observation = self.buffer, self._model._last_obs
        if self._is_dict:
            for key, rows in buffer.observations.items():  # type: ignore[attr-defined]
                rows[buffer.pos] = observation[key].reshape(rows.shape[1:])
        else:
            buffer.observations[buffer.pos] = observation.reshape(buffer.observations.shape[1:])

    def finish(self, has_values: bool, last_inputs: Given) -> Rollout:
        buffer = self.buffer
        self._horizon.finish(buffer)
        if self._carrying:
            self._carrying.finish(buffer)
        rollout = replace(self._rollout, last_inputs=last_inputs)
        if self.masks:
            rollout.mask = np.stack(self.masks)
            buffer.rewards[~rollout.mask] = 0
        if self._unsquashed:
            rollout.extras["unsquashed_action"] = np.stack(self._unsquashed)
            rollout.squashed = buffer.actions.copy()
        if self._later and (not has_values or self._later.is_possible()):
            self._keep(self._later.results(self._unsquashed), has_values)
        self._require_finite(value=buffer.values, reward=buffer.rewards, log_prob=buffer.log_probs)
        return rollout

    def latest_observation(self) -> Observation:
        """A copy: a view in a callback's `locals` would keep this rollout beside the next."""
        rows, at, like = self.buffer.observations, self.buffer.pos - 1, self._model._last_obs
        if isinstance(rows, dict):
            return {key: part[at].reshape(like[key].shape).copy() for key, part in rows.items()}
        return rows[at].reshape(like.shape).copy()

    def _require_finite(self, **quantities: np.ndarray) -> None:
        for name, array in quantities.items():
            if not is_finite(array):
                step, env = np.argwhere(~np.isfinite(array))[0].tolist()
                raise not_finite(name, env, self._first_step + (step + 1) * self._n_envs)

    def _keep(self, results: Sequence[np.ndarray], has_values: bool) -> None:
        buffer = self.buffer
        for stored, result in zip((buffer.values, buffer.log_probs), results, strict=True):
            # The two ways differ in rounding, and a callback that only watches must not change
            # the run. So a step keeps its own number only where a callback has changed something.
            if has_values:
                same = np.abs(result - stored) <= 1e-5 * (1 + np.abs(stored))
                result = np.where(same, result, stored)
            stored[...] = result

    def _refuse(self, quantity: str, array: np.ndarray, actions: np.ndarray | None) -> None:
        if actions is not None and not is_finite(actions):
            quantity, array = "action that the policy chose", actions
        self._model._last_obs = None  # so that the next `learn` resets the env
        env = np.argwhere(~np.isfinite(array))[0, 0].item()
        raise not_finite(quantity, env, self._model.num_timesteps)


def not_finite(quantity: str, env: int, step: int) -> NotFinite:
    return NotFinite(
        f"The {quantity} is NaN or infinite in env {env} at step {step}. "
        "The weights are those of the last update."
    )
