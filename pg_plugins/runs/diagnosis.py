"""What the log of a run that ended badly shows, and which setting to try."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from pg_plugins.runs.log import RETURN, STEPS, Table
from pg_plugins.runs.settings import Settings

_OBSERVATIONS = "rollout/largest_observation"
_REWARDS = "rollout/reward_rms"
_PARTS = 10  # A curve is judged by the medians of this many stretches, since a row is noisy.


def record_scales(model: Any) -> None:
    """Log the size of the latest rollout's rewards and of its observations, images aside."""
    buffer, space = model.rollout_buffer, model.observation_space
    is_dict = isinstance(space, spaces.Dict)
    parts = [(space[k], buffer.observations[k]) for k in space] if is_dict else []
    sizes = [
        max(float(rows.max()), -float(rows.min()))
        for part, rows in parts or [(space, buffer.observations)]
        if isinstance(part, spaces.Box) and not is_image_space(part)
    ]
    if sizes:
        model.logger.record(_OBSERVATIONS, max(sizes))
    model.logger.record(_REWARDS, float(np.sqrt(np.square(buffer.rewards, dtype=float).mean())))


def diagnose(
    log: Table, settings: Settings, actions: spaces.Space, solved: bool | None
) -> list[str]:
    """At most two sentences, with the likeliest cause first, or none if the run went well.

    `solved` says whether the final score came close to the env's threshold, if it has one.
    """
    return [] if solved else list(islice(_findings(log, settings, actions, solved), 2))


def _findings(
    log: Table, settings: Settings, actions: spaces.Space, solved: bool | None
) -> Iterator[str]:
    arguments, returns = settings.arguments, _stretches(log, RETURN)
    if log.rows and not returns:
        yield (
            f"No episode ended in {int(log.rows[-1][STEPS]):,} steps. Try more --steps, or a time "
            "limit such as --set env_kwargs.max_episode_steps=1000"
        )
    fell = stalled = False
    if len(returns) == _PARTS:
        first, peak, last = returns[0], max(returns), returns[-1]
        fell = peak - last > max(0.3 * (peak - min(returns)), 0.1 * abs(peak))
        stalled = last - first <= 0.1 * abs(first)
    is_bad = fell or stalled or solved is False or not returns

    # A run that seems to do well may still be held back by numbers that are far out of scale.
    limit = 100 if is_bad else 1000
    scales = (
        (_OBSERVATIONS, "Observations are huge, up to", "normalize_observations"),
        (_REWARDS, "Rewards are huge, about", "normalize_rewards"),
    )
    huge = [
        f"{words} {size:.3g}. Try --set {setting}=true"
        for column, words, setting in scales
        if (size := max(_stretches(log, column), default=0)) > limit and not arguments.get(setting)
    ]
    yield from huge
    if fell:
        yield (
            f"The return fell from a peak of {peak:.4g} to {last:.4g}. "
            f"Try {_smaller_steps(settings)}"
        )
    if not is_bad or len(log.rows) < _PARTS:
        return
    causes = [*_vanished_entropy(log, settings, actions), *_useless_critic(log, settings)]
    yield from causes
    if stalled and not (fell or huge or causes):
        yield (
            f"The return did not rise: it went from {first:.4g} to {last:.4g}. "
            "Try more --steps, or search for settings with `pg-plugins tune`"
        )


def _vanished_entropy(log: Table, settings: Settings, actions: spaces.Space) -> Iterator[str]:
    if not (entropy := [-loss for loss in log.column("train/entropy_loss").values()]):
        return
    last = -_stretches(log, "train/entropy_loss")[-1]
    if isinstance(actions, spaces.Box):  # Its entropy has no floor: has the spread shrunk tenfold?
        vanished = last < max(entropy) - math.log(10) * spaces.flatdim(actions)
    else:
        vanished = last < max(0.05 * max(entropy), 0.01)
    if vanished:
        advice = _smaller_steps(settings)
        if (weight := settings.arguments.get("ent_coef")) is not None:
            advice += f" or --set ent_coef={max(0.01, 3 * weight):.2g}"
        yield f"The entropy vanished, to {last:.2g}, so the policy stopped exploring. Try {advice}"


def _useless_critic(log: Table, settings: Settings) -> Iterator[str]:
    explained = _stretches(log, "train/explained_variance")[_PARTS // 2 :]
    if log.column("train/value_loss") and explained and max(explained) < 0.05:
        is_scaled = settings.arguments.get("normalize_rewards")
        advice = "critic_learning_rate=3e-3" if is_scaled else "normalize_rewards=true"
        yield (
            f"The critic explains nothing: its explained variance is {explained[-1]:.2g}. "
            f"Try --set {advice}"
        )


def _smaller_steps(settings: Settings) -> str:
    # A natural gradient's step is set by its KL divergence, and the rate is only the critic's.
    name = "target_kl" if "cg_damping" in settings.arguments else "learning_rate"
    size = settings.arguments.get(name)
    return f"--set {name}={size / 3:.2g}" if isinstance(size, int | float) else f"a lower {name}"


def _stretches(log: Table, column: str) -> list[float]:
    values = np.array(list(log.column(column).values()))
    parts = np.array_split(values[~np.isnan(values)], _PARTS)
    return [float(np.median(part)) for part in parts if len(part)]
