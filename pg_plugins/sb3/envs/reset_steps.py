"""Keeps the steps that an env spends on its reset out of the state of SB3's wrappers."""

import inspect
from collections.abc import Iterable

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    StackedObservations,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)


def hide_from_wrappers(base: VecEnv, dones: np.ndarray, reset_steps: np.ndarray) -> None:
    """Prepare the wrappers that are about to receive a step of ``base``.

    A reset step starts from the final observation, which comes with ``dones``, and has no reward.
    The wrappers end up as they would be over an env that resets within the step.
    """
    for wrapper in _calling_wrappers(base):
        if isinstance(wrapper, VecFrameStack):
            _clear(wrapper.stacked_obs, reset_steps)
        elif isinstance(wrapper, VecMonitor):
            wrapper.episode_lengths[reset_steps] -= 1
        elif isinstance(wrapper, VecNormalize) and wrapper.training:
            _skip_once(wrapper.ret_rms, reset_steps)
            if wrapper.norm_obs:
                moments = wrapper.obs_rms
                for part in moments.values() if isinstance(moments, dict) else [moments]:
                    _skip_once(part, dones)


def _calling_wrappers(base: VecEnv) -> Iterable[VecEnvWrapper]:
    """The wrappers whose ``step_wait`` is calling that of ``base``, read from the call stack.

    There is no explicit way to get them. SB3's wrappers never tell an env that they wrap it, and
    they may be stepped by code that is not ours, such as SB3's own ``evaluate_policy``.
    """
    frame, found = inspect.currentframe(), {}
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "step_wait":
            caller = frame.f_locals.get("self")
            if isinstance(caller, VecEnvWrapper) and caller.unwrapped is base:
                found[id(caller)] = caller  # twice on the stack if it calls `super`
    return found.values()


def _clear(stack: StackedObservations, rows: np.ndarray) -> None:
    if hasattr(stack, "sub_stacked_observations"):
        for part in stack.sub_stacked_observations.values():
            _clear(part, rows)
    else:
        stack.stacked_obs[rows] = 0


def _skip_once(moments: RunningMeanStd, rows: np.ndarray) -> None:
    """Leave ``rows`` out of the next update. Nothing stays behind to end up in a pickle."""

    def update(batch: np.ndarray) -> None:
        del moments.update
        if not rows.all():
            moments.update(batch[~rows])

    vars(moments)["update"] = update
