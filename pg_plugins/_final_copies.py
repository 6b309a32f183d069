"""Makes an env copy each episode's last observation, which its reset might write over.

Worker processes import this module, so it must not bring in torch.
"""

import sys
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any


def copy_final_observations(env: Any) -> None:
    """Change ``env.step`` in place: a wrapper would hide the env's attributes from its owner."""
    if getattr(env.step, "func", None) is not _step:
        vars(env)["step"] = partial(_step, env.step)


def copy_in_worker() -> None:
    """Do so for the env of the worker that calls this, which passes its env to nothing."""
    copy_final_observations(sys._getframe(1).f_locals["env"])


def _step(step: Callable[[Any], Any], action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
    observation, reward, terminated, truncated, info = step(action)
    if terminated or truncated:
        observation = deepcopy(observation)
    return observation, reward, terminated, truncated, info
