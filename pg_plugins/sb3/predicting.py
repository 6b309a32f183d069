"""`predict`, through the traced policy."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from pg_plugins.functional.errors import NotFinite
from pg_plugins.sb3.policy_calls import Observation, PolicyCalls

MAX_TRACED_BATCH = 256  # past this, torch is as fast, and each new size would cost a trace


def predict(calls: PolicyCalls, observation: Any, deterministic: bool) -> np.ndarray | None:
    """What `policy.predict` gives, or None where that must be called itself."""
    policy = calls.policy
    if type(observation) is tuple and len(observation) == 2 and isinstance(observation[1], dict):
        return None  # what Gymnasium's `reset` returns: SB3 explains the mistake
    batch, is_batch = as_batch(policy, observation)
    parts = calls.parts(batch)
    for part in parts:
        if not is_finite(part):
            raise NotFinite("The observation given to `predict` contains NaN or infinity.")
    custom = type(policy).predict is not BasePolicy.predict or "predict" in policy.__dict__
    if custom or len(parts[0]) > MAX_TRACED_BATCH:
        return None
    actions = calls.predict(batch, deterministic)
    if not is_finite(actions):
        raise NotFinite("The action is NaN or infinite: the observation or a weight is too large.")
    actions = env_actions(policy, policy.action_space, actions)
    return actions if is_batch else actions[0, ...]


def env_actions(policy: ActorCriticPolicy, space: spaces.Space, actions: np.ndarray) -> np.ndarray:
    """The policy's actions, scaled or clipped to the bounds of `space`."""
    if not isinstance(space, spaces.Box):
        return actions
    if policy._squash_output:
        return policy.unscale_action(actions)
    return np.minimum(np.maximum(actions, space.low), space.high)


def is_finite(array: np.ndarray) -> bool:
    if array.dtype.kind != "f":
        return True
    # Either total is much quicker than NumPy's reductions. If it overflows, look properly.
    total = sum(array.ravel().tolist()) if array.size <= 32 else np.vdot(array, array)
    return math.isfinite(total) or bool(np.isfinite(array).all())


def as_batch(policy: ActorCriticPolicy, observation: Any) -> tuple[Observation, bool]:
    """The observation with a leading axis, and whether it came with one."""
    space = policy.observation_space
    stock = type(policy).obs_to_tensor is BasePolicy.obs_to_tensor
    if stock and type(observation) is np.ndarray and type(space) is spaces.Box:
        if observation.shape == space.shape:
            return observation[None], False
        if observation.shape[1:] == space.shape:
            return observation, True
    tensors, is_batch = policy.obs_to_tensor(observation)
    if isinstance(tensors, dict):
        return {key: part.numpy(force=True) for key, part in tensors.items()}, is_batch
    return tensors.numpy(force=True), is_batch
