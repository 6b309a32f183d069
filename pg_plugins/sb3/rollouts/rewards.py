"""Running normalisation of rewards."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.running_mean_std import RunningMeanStd

from pg_plugins.functional.returns import forward_scan
from pg_plugins.sb3.policies.normalization import CLIP, EPSILON


def normalize_rewards(
    state: dict[str, Any], buffer: RolloutBuffer, mask: np.ndarray | None, gamma: float
) -> None:
    """Divide the buffer's rewards by the spread of the discounted return so far, and clip them.

    `state` carries that spread, and each env's running return, from rollout to rollout.
    """
    rewards, starts = buffer.rewards, buffer.episode_starts
    moments = state.setdefault("moments", RunningMeanStd())
    terms, decay = rewards.astype(np.float64), gamma * (starts == 0)
    if len(carried := state.get("returns", ())) == rewards.shape[1]:
        terms[0] += decay[0] * carried
    returns = forward_scan(torch.from_numpy(terms), torch.from_numpy(decay)).numpy()
    state["returns"] = returns[-1].copy()
    if len(counted := returns.ravel() if mask is None else returns[mask]):
        moments.update(counted)
    rewards[...] = (rewards / np.sqrt(moments.var + EPSILON)).clip(-CLIP, CLIP)
