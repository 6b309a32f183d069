"""Turns schedules into data, and keeps `load` from calling those that may have state."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from pg_plugins.sb3.checkpoints.sampling import sampled
from pg_plugins.sb3.checkpoints.sandbox import OutOfBounds, Sandbox

# A policy asks for a learning rate as it is built; the optimiser's saved state then replaces it.
_ANY_RATE = 1e-3
_building = ContextVar("building", default=False)


class Unavailable:
    """Takes the place of a function that could not be loaded safely, and says so when called."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, *args: Any, **kwargs: Any) -> float:
        if _building.get():
            return _ANY_RATE
        raise RuntimeError(self.message)


class _SkippedWhileBuilding:
    def __init__(self, schedule: Callable[[float], float]) -> None:
        self.schedule = schedule

    def __call__(self, progress: float) -> float:
        return _ANY_RATE if _building.get() else self.schedule(progress)


def resting(schedule: Any) -> Any:
    """Wrap a schedule that may have state, so that building a model does not call it."""
    return schedule if is_data(schedule) else _SkippedWhileBuilding(schedule)


def woken(schedule: Any) -> Any:
    """Undo `resting`, also where the model has since put the result in a `FloatSchedule`."""
    if type(schedule) is FloatSchedule and type(schedule.value_schedule) is _SkippedWhileBuilding:
        schedule.value_schedule = unwrapped(schedule.value_schedule.schedule)
    return schedule.schedule if type(schedule) is _SkippedWhileBuilding else schedule


@contextmanager
def building() -> Iterator[None]:
    """Let a model be set up although some of its schedules are unavailable or resting."""
    token = _building.set(True)
    try:
        yield
    finally:
        _building.reset(token)


def unwrapped(schedule: Any) -> Any:
    return schedule.value_schedule if type(schedule) is FloatSchedule else schedule


def is_data(schedule: Any) -> bool:
    """Whether the schedule holds neither state nor any code of the user's."""
    inner = unwrapped(schedule)
    if type(inner) is partial:
        return inner.func in (np.interp, np.polyval)
    return not callable(inner) or type(inner) in (ConstantSchedule, LinearSchedule, Unavailable)


def is_function(schedule: Any) -> bool:
    """Whether the schedule is a function, as opposed to an object or one of its methods."""
    return isinstance(unwrapped(schedule), FunctionType | partial)


def is_flat(samples: Any) -> bool:
    inner = unwrapped(samples)
    return type(inner) is partial and inner.func is np.polyval and inner(0.0) == inner(1.0)


def as_data(schedule: Any) -> Any:
    """The schedule in a form that SB3 reads without pg_plugins, or None if it may have state.

    Only a copy is called. The schedule has state if that changes, or reaches outside itself.
    """
    if is_data(schedule):
        return schedule
    inner, sandbox, random_state = unwrapped(schedule), Sandbox(), torch.get_rng_state()
    if isinstance(inner, FunctionType) and not inspect.signature(inner).parameters:
        raise ValueError("it gives no number for any progress, because it takes no argument")

    def has_state() -> bool:
        return sandbox.has_changed() or not torch.equal(torch.get_rng_state(), random_state)

    try:
        twin = sandbox.copy(inner)
        twin(0.5)  # Most state shows at once, and would make the sampling slow.
        data = None if has_state() else sampled(twin)
        if data is None or has_state():
            return None
    except Exception, OutOfBounds:
        return None
    finally:
        torch.set_rng_state(random_state)
    return data if inner is schedule else FloatSchedule(data)
