"""Schedules as data, and a stand-in for functions that were left in the file."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

SAMPLES = 1025


class Unavailable:
    """Takes the place of a function that could not be loaded safely, and says so when called."""

    def __init__(self, message: str) -> None:
        self.message = message
        self.loading = True

    def __call__(self, *args: Any, **kwargs: Any) -> float:
        if self.loading:
            # The policy asks for a learning rate; the optimiser's saved state then replaces it.
            return 1e-3
        raise RuntimeError(self.message)


def as_data(schedule: Any) -> Any:
    """The schedule in a form that holds no code, and that SB3 reads without pg_plugins."""
    if isinstance(schedule, FloatSchedule) and type(schedule) is FloatSchedule:
        return FloatSchedule(as_data(schedule.value_schedule))
    if (
        not callable(schedule)
        or type(schedule) in (ConstantSchedule, LinearSchedule, Unavailable)
        or (isinstance(schedule, partial) and schedule.func is np.interp)
    ):
        return schedule
    return _sampled(copy.copy(schedule))  # A copy, in case the schedule counts its calls.


def _sampled(schedule: Callable[[float], float]) -> partial[Any]:
    progress = np.linspace(0, 1, SAMPLES)
    values = np.array([_value(schedule, p) for p in progress[::-1].tolist()])[::-1]
    defined = np.isfinite(values)
    progress, values = progress[defined], values[defined]
    # Two points reproduce `lambda p: rate * p` to the last bit; many points would not.
    ends = [0, -1]
    if np.array_equal(np.interp(progress, progress[ends], values[ends]), values):
        progress, values = progress[ends], values[ends]
    return partial(np.interp, xp=progress, fp=values)


def _value(schedule: Callable[[float], float], progress: float) -> float:
    """NaN where the schedule is undefined, as 1 / p is at 0: that is no reason to lose a model."""
    try:
        return float(schedule(progress))
    except (ArithmeticError, ValueError):
        return np.nan
