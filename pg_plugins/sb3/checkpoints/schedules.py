"""Schedules as data, and a stand-in for functions that were left in the file."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

# The last rollout may overshoot the budget, and the progress remaining is then negative.
_PROGRESS = np.linspace(-1, 1, 2049)
_FAR = 2.0**200
_building = ContextVar("building", default=False)


class Unavailable:
    """Takes the place of a function that could not be loaded safely, and says so when called."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, *args: Any, **kwargs: Any) -> float:
        if _building.get():
            # The policy asks for a learning rate; the optimiser's saved state then replaces it.
            return 1e-3
        raise RuntimeError(self.message)


@contextmanager
def building() -> Iterator[None]:
    """Let a model be set up although some of its schedules are unavailable."""
    token = _building.set(True)
    try:
        yield
    finally:
        _building.reset(token)


def as_data(schedule: Any) -> Any:
    """The schedule in a form that holds no code, and that SB3 reads without pg_plugins."""
    if type(schedule) is FloatSchedule:
        return FloatSchedule(as_data(schedule.value_schedule))
    if not callable(schedule) or type(schedule) in (ConstantSchedule, LinearSchedule, Unavailable):
        return schedule
    return _sampled(copy.copy(schedule))  # A copy, in case the schedule counts its calls.


def _sampled(schedule: Callable[[float], float]) -> partial[Any]:
    """A line, if that gives every sample to the last bit, or else the samples."""
    with np.errstate(all="ignore"):
        values = np.array([_value(schedule, p) for p in _PROGRESS[::-1].tolist()])[::-1]
    defined = np.isfinite(values)
    if not defined.any():
        raise ValueError("it gives no number for any progress")
    if defined.all() and abs(np.diff(values, 2)).max() <= 1e-14 * abs(values).max():
        # A difference of samples is rounded; far away, the intercept vanishes beside the slope.
        end = _value(schedule, 0.0)
        line = partial(np.polyval, [(_value(schedule, _FAR) - end) / _FAR, end])
        if np.array_equal(line(_PROGRESS), values):
            return line
    return partial(np.interp, xp=_PROGRESS[defined], fp=values[defined])


def _value(schedule: Callable[[float], float], progress: float) -> float:
    """NaN where the schedule is undefined, as 1 / p is at 0: that is no reason to lose a model."""
    try:
        return float(schedule(progress))
    except Exception:
        return np.nan
