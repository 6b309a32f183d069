"""Joins the statistics that each rank gathers during a rollout."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from pg_plugins.functional.transfers import on_host
from pg_plugins.ranks import Moments, Ranks
from pg_plugins.training import Rollout


class EpisodeWindow:
    """A model's latest episodes and their successes. Make one at the start of a rollout."""

    def __init__(self, model: Any) -> None:
        self._windows = model.ep_info_buffer, model.ep_success_buffer
        # Old entries are told from new ones by identity, which equal booleans would share.
        self._before = list(model.ep_info_buffer), list(map(float, model.ep_success_buffer))
        _refill(model.ep_success_buffer, self._before[1])

    def new(self) -> list[list[Any]]:
        """What this rank has added since."""
        old = {id(entry) for entries in self._before for entry in entries}
        return [[entry for entry in window if id(entry) not in old] for window in self._windows]

    def merge(self, everyones: Sequence[list[list[Any]]]) -> None:
        """The ranks' entries take turns, so that a short window is not one rank's alone."""
        for window, before, *lists in zip(self._windows, self._before, *everyones, strict=True):
            timed = [((n + 1) / len(new), x) for new in lists for n, x in enumerate(new)]
            _refill(window, before + [x for _, x in sorted(timed, key=lambda pair: pair[0])])


class EnvMoments:
    """The running statistics of a `VecNormalize`, if there is one. They start as rank 0's."""

    def __init__(self, env: VecNormalize | None, ranks: Ranks) -> None:
        self._env = env
        self._set(ranks.broadcast(self.now()))

    def now(self) -> list[Moments]:
        return [Moments(x.mean.copy(), x.var.copy(), x.count) for x in self._running()]

    def merge(self, everyones: Sequence[list[Moments]]) -> None:
        """Each rank's statistics hold the agreed ones, which must count only once."""
        merged = []
        for agreed, *parts in zip(self._agreed, *everyones, strict=True):
            repeats = agreed._replace(n=agreed.n * (1 - len(parts)))
            has_grown = any(part.n > agreed.n for part in parts)
            merged.append(Moments.pooled([*parts, repeats]) if has_grown else parts[0])
        self._set(merged)

    def _set(self, moments: list[Moments]) -> None:
        self._agreed = moments
        for running, (mean, var, n) in zip(self._running(), moments, strict=True):
            running.mean, running.var, running.count = np.array(mean), np.array(var), n

    def _running(self) -> list[Any]:
        if self._env is None:
            return []
        seen = vars(self._env).get("obs_rms", {})
        return [self._env.ret_rms, *(seen.values() if isinstance(seen, dict) else [seen])]


def explained_variance(ranks: Ranks, rollout: Rollout) -> float:
    """As `BufferRollout.explained_variance`, over the steps of all ranks."""
    steps, counted = rollout.steps(), ... if rollout.mask is None else rollout.mask
    returns, values = (on_host(steps[k])[counted].ravel() for k in ("value_target", "state_value"))
    spread, unexplained = ranks.pooled(Moments.of(np.stack([returns, returns - values], 1))).var
    return float(1 - unexplained / spread) if spread else math.nan


def _refill(window: Any, entries: list[Any]) -> None:
    window.clear()
    window.extend(entries)
