"""Keeps the ranks' models alike at the start of `learn`, after a rollout and after an update."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from stable_baselines3.common.logger import Logger
from tensordict import TensorDict
from torch.nn.parameter import is_lazy

from pg_plugins.ranks import Ranks
from pg_plugins.sb3.distributed import likeness
from pg_plugins.sb3.distributed.statistics import EnvMoments, EpisodeWindow
from pg_plugins.sb3.envs.seeds import SEED_LIMIT, fitting_seed
from pg_plugins.sb3.inspection import is_stock, set_mode
from pg_plugins.sb3.policies.native import blank_observation
from pg_plugins.sb3.settings import BadSetting

_COUNTERS = ("num_timesteps", "_n_updates", "ep_info_buffer", "ep_success_buffer")


class Team:
    """One rank's part in a run. Every rank calls the same methods in the same order.

    Attributes:
        has_own_stream: Whether the model's random numbers have parted from rank 0's.
        pace: About how many steps all ranks take for each one that this rank takes.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.has_own_stream, self.pace = ranks, False, 1
        self._env_moments = EnvMoments(None, ranks)
        self._has_collected = self._has_trained = False

    def meet(self, model: Any, **arguments: Any) -> None:
        """Refuse models or `arguments` that differ, and give every rank what rank 0 has learned."""
        ranks = self.ranks
        _create_lazy_weights(model)
        likeness.require_same(ranks.gather(likeness.of_model(model) | arguments))
        self.copy_weights(model)
        optimizer, moments = model.policy.optimizer, model._advantage_stage.reward_moments
        counters = {name: getattr(model, name) for name in _COUNTERS}
        own = _on_cpu(optimizer.state_dict())
        state, counters, moments = ranks.broadcast((own, counters, vars(moments)))
        if ranks.rank:
            if not _is_same(own, state):  # Loading would cost a new trace of its step.
                optimizer.load_state_dict(state)
            vars(model).update(counters, verbose=0)
            vars(model._advantage_stage.reward_moments).update(moments)
            model.set_logger(Logger(None, []))

    def start(self, model: Any, **arguments: Any) -> None:
        """Prepare for a call of `learn`, before it resets the envs."""
        self.meet(model, **arguments)
        self._has_collected = self._has_trained = False
        self._env_moments = EnvMoments(model.get_vec_normalize_env(), self.ranks)
        env = model.env.unwrapped
        if self.ranks.rank and not self.has_own_stream:
            spare_seed = model._own_generators.branch(self.ranks.rank) % SEED_LIMIT
            model._last_obs = None  # A checkpoint has the observation of rank 0's envs.
            if env._seeds[0] is None:  # They may have been seeded alike, and reset already.
                model.env.seed(fitting_seed(spare_seed, env.num_envs))
        self.has_own_stream = True

        everyones = self.ranks.gather(list(env._seeds))
        self.pace = sum(map(len, everyones)) // env.num_envs
        seeds = [seed for own in everyones for seed in set(own) - {None}]
        if len(set(seeds)) < len(seeds):  # Number the envs on, as if one process had them all.
            model.env.seed(min(seeds) + sum(map(len, everyones[: self.ranks.rank])))

    def collect(self, model: Any, take_steps: Callable[[], Any]) -> Any:
        """Returns this rank's rollout, or None if a callback on any rank says to stop.

        The ranks meet once, at the end. So one that stops or fails waits for the others' rollouts.
        """
        if self._has_collected and not (self._has_trained or is_stock(model, "train")):
            raise _bypassed("train")
        start, episodes, rollout, error = model.num_timesteps, EpisodeWindow(model), None, None
        try:
            rollout = take_steps()
        except Exception as caught:
            error = caught
        count = (model.num_timesteps - start) // self.pace
        own = rollout is not None, count, episodes.new(), self._env_moments.now()
        everyones = self.ranks.gather_or_raise((*own, likeness.of_settings(model)), error)
        go_on, counts, ended, moments, settings = zip(*everyones, strict=True)
        likeness.require_same(settings)
        model.num_timesteps, self._has_collected = start + sum(counts), True
        episodes.merge(ended)
        self._env_moments.merge(moments)
        if rollout is not None and not all(go_on):  # This counts each env's t on.
            model._advantage_stage.discount_weights(rollout.buffer.episode_starts, model.gamma)
        return rollout if all(go_on) else None

    def begin_update(self, model: Any, has_rows: bool) -> bool:
        """Returns whether any rank has something to learn from."""
        if model._learn_call and not (self._has_collected or is_stock(model, "collect_rollouts")):
            raise _bypassed("collect_rollouts")
        self._has_trained = True
        return self.ranks.any(has_rows)

    def copy_weights(self, model: Any) -> None:
        """Take rank 0's. Batch statistics differ between ranks, and rounding between machines."""
        modules = model.policy, model.loss_module
        tensors = chain.from_iterable((*x.parameters(), *x.buffers()) for x in modules)
        self.ranks.copy_from_first(x for x in dict.fromkeys(tensors) if not is_lazy(x))


def _create_lazy_weights(model: Any) -> None:
    """Otherwise each rank would draw its own at its first step."""
    policy = model.policy
    if any(map(is_lazy, policy.parameters())):
        training, batch = policy.training, {"observation": blank_observation(policy)}
        set_mode(policy, False)
        with torch.no_grad(), model._own_generators.in_use(model.seed):
            model.actor.get_dist(TensorDict(batch, [1]))
            model.critic(TensorDict(batch, [1]))
        set_mode(policy, training)


def _on_cpu(state: Any) -> Any:
    """An unpickled tensor would go to the sender's accelerator."""
    if isinstance(state, dict):
        return {key: _on_cpu(value) for key, value in state.items()}
    return state.cpu() if isinstance(state, torch.Tensor) else state


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_same(first[k], second[k]) for k in first)
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first, second)
    return repr(first) == repr(second)


def _bypassed(method: str) -> BadSetting:
    return BadSetting(
        f"With `distributed=True`, your `{method}` must call `super().{method}`, which keeps the "
        "ranks together. To change the update, replace `choose_loss` or `learn_from`."
    )
