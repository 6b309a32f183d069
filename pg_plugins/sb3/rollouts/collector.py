"""Acts, steps the env and fills the buffer, as Stable-Baselines3's `collect_rollouts` does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import obs_as_tensor

from pg_plugins.functional.errors import is_finite
from pg_plugins.sb3.envs.batched import map_arrays
from pg_plugins.sb3.inspection import is_silent, is_stock, set_mode
from pg_plugins.sb3.policies.context import MEMORY, as_states, blank_memory, is_recurrent
from pg_plugins.sb3.policy_calls import PolicyCalls, env_actions, with_batch_axis
from pg_plugins.sb3.rollouts import writer
from pg_plugins.sb3.rollouts.buffer import BufferRollout
from pg_plugins.sb3.rollouts.context_history import ContextHistory, critic_context
from pg_plugins.sb3.rollouts.evaluation import BatchedEvaluation
from pg_plugins.sb3.rollouts.horizons import FixedSteps
from pg_plugins.sb3.rollouts.time_limits import TimeLimits

Memory = Sequence[np.ndarray]  # a recurrent policy's states; any other policy has none
# Where the envs are: their observation, which of them are at an episode's start, and the memory.
Position = tuple[Any, np.ndarray, Memory]
# Gives the discount for a time limit's value, or None if that value is to be added later.
Discount = Callable[[], float | None]


class Collector:
    """Collects one rollout: call `start`, then `step` and `store` for each step, then `finish`.

    A callback runs between `step` and `store`, and may edit what `latest` shows it. Only the actor
    runs at each step, unless something may need the values there and then. On a small env, each
    further function that a step calls costs a few percent, so `step` and `store` call few.

    Args:
        callback: Is never called here, but any callback may change the policy.
        context: Is needed for a policy with masks or memory.
        user_env: Whether the env runs code that may change the policy.

    Attributes:
        calls: The policy's. Replace them if the policy is replaced.
        latest: The latest step's variables, under the names that a callback's `locals` has.
    """

    def __init__(
        self,
        calls: PolicyCalls,
        env: Any,
        buffer: RolloutBuffer,
        horizon: FixedSteps,
        callback: BaseCallback,
        context: ContextHistory | None,
        user_env: bool,
    ) -> None:
        self.calls, self._env, self.buffer, self.horizon = calls, env, buffer, horizon
        self._context, self._user_env = context, user_env
        self._has_callback = not is_silent(callback)
        # Where no layer reads the mode and no user's code runs, skipping `policy.eval()` saves a
        # tenth of a short rollout.
        may_change = self._has_callback or user_env or not calls.is_all_known
        self._is_unchanged = not may_change and calls.forward.holds()
        if not self._is_unchanged:
            set_mode(calls.policy, False)
        buffer.reset()
        self.path: str | None = None  # where the rollout stays, if its env is on an accelerator
        self._limits, self.latest = TimeLimits(), dict[str, Any]()
        self._unsquashed: list[np.ndarray] = []  # each step's actions before squashing, if any
        self._later: BatchedEvaluation | None = None
        self._evaluation: Sequence[Any] = ()  # the latest values and log-probabilities, if known
        self._memory: Memory = ()

    @property
    def status(self) -> dict[str, str]:
        return ({"rollout": self.path} if self.path else {}) | {"act": self.calls.latest.status}

    def start(self, position: Position, timestep: int, is_passive: bool) -> Position:
        """Returns the position for the first step. Errors count their steps from `timestep`.

        A callback that `is_passive` neither changes the policy nor reads its values.
        """
        self._stock_add = is_stock(self.buffer, "add")
        self._shows_values = not (is_passive and self._stock_add)
        observation, starts, memory = position
        policy, n_envs = self.calls.policy, self._env.num_envs
        self._first_timestep = self._timestep = timestep
        if not self._is_unchanged:
            self.calls.check()
        observation = writer.finite_copy(observation, None, self._timestep)
        fills_buffer = not self.horizon.varies and self.horizon.n_steps == self.buffer.buffer_size
        if self._stock_add and fills_buffer:
            masks = self._context and self._context.masks
            self._later = BatchedEvaluation.if_possible(
                self.calls, self.buffer, observation, masks, self._user_env
            )
        # If no code can see the rollout half done, its draws and its writing are done in bulk.
        is_unseen = self._later and not (self._has_callback or self._user_env)
        self._unwritten: list[writer.Step] | None = [] if is_unseen else None
        self.calls.draw_ahead(self.horizon.n_steps if is_unseen and not self._context else 0)
        if not is_recurrent(policy):
            memory = []
        elif not memory or len(memory[0]) != n_envs:
            memory = [blank_memory(policy, n_envs)[key].cpu().numpy() for key in MEMORY]
        return observation, starts, memory

    def step(self, position: Position, space: Any) -> tuple[int, Any, Any]:
        """Act in the action `space`. Returns how many steps count, their infos and done flags."""
        observation, starts, memory = position
        calls, later, watched = self.calls, self._later, self._shows_values
        if watched:
            calls.check()
            self.latest["obs_tensor"] = obs_as_tensor(observation, self.buffer.device)
        context = self._context.step(memory, starts) if self._context else ()
        outputs = calls.act(observation, context, watched or not later, watched)
        actions = self._actions = outputs[0]
        if calls.squashes:
            self._unsquashed.append(outputs[1])
        if watched or not later:
            self._evaluation, self._memory = outputs[2:4], outputs[4:]
        clipped = env_actions(calls.policy, space, actions) if isinstance(space, Box) else actions
        if later and later.copies_inputs:
            later.note(actions, context)

        _, _, dones, infos = self._outcome = self._env.step(clipped)
        if self._has_callback or watched:
            self._show(clipped, starts)
        count = len(dones)
        if not self.horizon.counts_all:
            count, infos = self.horizon.count(dones, infos)
        self._timestep += count
        return count, infos, dones

    def store(self, observation: Any, starts: np.ndarray, gamma: Discount) -> Position:
        """Write the latest step, which began at `observation`. Returns the position after it."""
        buffer, actions = self.buffer, self._actions
        following, rewards, dones, _ = self._outcome
        if self._user_env and not self._shows_values:
            self._notice_changes(observation)
        if True in dones.tolist():
            self._value_time_limits(gamma)
        if self._unwritten is not None:
            self._unwritten.append((observation, actions, rewards, starts))
            buffer.pos += 1
        elif self._stock_add:
            writer.write_step(buffer, observation, actions, rewards, starts, self._evaluation)
        else:
            context = self._context.for_buffer(buffer) if self._context else {}
            buffer.add(observation, _column(actions), rewards, starts, *self._evaluation, **context)
        following = writer.finite_copy(following, actions, self._timestep)
        starts = dones.copy() if self.horizon.counts_all else self.horizon.starts(dones)
        return following, starts, self._memory

    def stop(self) -> Position:
        """The position after the latest step, if the rollout ends without storing it."""
        following, _, dones, _ = self._outcome
        return following, self.horizon.starts(dones), self._memory

    def finish(self, observation: Any, starts: np.ndarray, memory: Memory) -> BufferRollout:
        """The rollout, with all of its values. Raises `NotFinite` if it is unfit to learn from."""
        calls, buffer = self.calls, self.buffer
        if self._shows_values:
            calls.check()
        if self._unwritten:
            writer.write_steps(buffer, self._unwritten)
        rollout = BufferRollout({}, self.horizon.finish(buffer), buffer=buffer)
        rollout.time_limits, rollout.last_starts = self._limits, starts
        rollout.last_inputs = [*calls.parts(observation), *critic_context(memory, starts)]
        rollout.last_values = self._last_values = calls.values(*rollout.last_inputs)
        if self._context:
            self._context.finish(buffer)
        if self._unsquashed:
            rollout.entries["unsquashed_action"] = np.stack(self._unsquashed)
            rollout.squashed = buffer.actions.copy()
        if self._later:
            self._later.fill(self._unsquashed, has_values=self._shows_values)
        writer.require_finite(buffer, self._first_timestep)
        return rollout

    def final_variables(self) -> dict[str, Any]:
        """`latest`, as it is at the end of Stable-Baselines3's rollout."""
        buffer, latest, device = self.buffer, self.latest, self.buffer.device
        if not self._shows_values:  # Copies, since views would keep this rollout beside the next.
            seen = map_arrays(
                lambda rows, like: rows[buffer.pos - 1].reshape(like.shape).copy(),
                *(buffer.observations, latest["new_obs"]),
            )
            latest["obs_tensor"] = obs_as_tensor(seen, device)
            latest["log_probs"] = torch.tensor(buffer.log_probs[buffer.pos - 1], device=device)
        values = torch.as_tensor(self._last_values[:, None], device=device)
        actions = _column(latest["actions"])
        last_env = {"idx": buffer.n_envs - 1, "done": latest["dones"][-1]}
        return latest | last_env | {"values": values, "actions": actions, "n_steps": buffer.pos}

    def _show(self, clipped: np.ndarray, starts: np.ndarray) -> None:
        latest, device = self.latest, self.buffer.device
        latest["actions"], latest["clipped_actions"] = self._actions, clipped
        latest["new_obs"], latest["rewards"], latest["dones"], latest["infos"] = self._outcome
        if self.buffer.pos:  # SB3's loop over the envs has left these, a step ago.
            latest["idx"], latest["done"] = len(starts) - 1, bool(starts[-1])
        if self._context:
            latest["action_masks"] = self._context.masks
        if not self._shows_values:
            return
        self._evaluation = [torch.as_tensor(array, device=device) for array in self._evaluation]
        latest["values"], latest["log_probs"] = self._evaluation
        if self._memory:
            latest["lstm_states"] = as_states(self._memory, device)
            latest["episode_starts"] = torch.tensor(starts, dtype=torch.float32, device=device)

    def _notice_changes(self, observation: Any) -> None:
        """If the env has changed the policy, evaluate the steps so far with the old one."""
        if self._later and not self._later.is_current(self.calls):
            writer.write_observation(self.buffer, observation)
            self._later.fill(self._unsquashed, has_values=False)
            self._later = None
        if not self._later:
            self.calls.check()

    def _value_time_limits(self, gamma: Discount) -> None:
        _, rewards, dones, infos = self._outcome
        calls, limits = self.calls, self._limits
        for env in dones.nonzero()[0].tolist():
            final = infos[env].get("terminal_observation")
            if final is None or not infos[env].get("TimeLimit.truncated", False):
                continue
            calls.check()
            parts = calls.parts(with_batch_axis(calls.policy, final)[0])
            if not all(map(is_finite, parts)):
                raise writer.not_finite("final observation", env, self._timestep)
            memory = [states[env : env + 1] for states in self._memory]
            place = self.buffer.pos, env
            limits.inputs[place] = [*parts, *critic_context(memory, np.zeros(1))]
            limits.waiting[place] = calls.values(*limits.inputs[place])[0]
        if limits.waiting and (discount := gamma()) is not None:
            limits.add_to(rewards, discount)


def _column(actions: np.ndarray) -> np.ndarray:
    return actions.reshape(-1, 1) if actions.ndim == 1 else actions
