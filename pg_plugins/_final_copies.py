"""Makes an env copy each episode's last observation, which its reset might write over.

Worker processes import this module, so it must not bring in torch.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium

METHOD = "_copy_final_observations"


def copy_final_observations(env: Any) -> None:
    """Change ``env.step`` in place: a wrapper would hide the env's attributes from its owner."""
    if getattr(env.step, "func", None) is not _step:
        vars(env)["step"] = partial(_step, env, vars(env).get("step"))


def add_method() -> None:
    """Give every env in this process `copy_final_observations` as the method `METHOD`."""
    setattr(gymnasium.Env, METHOD, copy_final_observations)


def _step(env: Any, own_step: Callable[[Any], Any] | None, action: Any) -> tuple[Any, ...]:
    # The class is asked for its step each time, so that a later patch of it runs.
    outcome = type(env).step(env, action) if own_step is None else own_step(action)
    observation, reward, terminated, truncated, info = outcome
    if terminated or truncated:
        observation = deepcopy(observation)
    return observation, reward, terminated, truncated, info
