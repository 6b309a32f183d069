"""Turns a function of the progress remaining into a line or a table of samples."""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

# In Stable-Baselines3 the last rollout may overshoot the budget, and the progress is then negative.
_GRID = np.linspace(1, -1, 2049).tolist()
_NEAR_THE_ENDS = [end for k in range(11, 40) for end in (1 - 2.0**-k, 2.0**-k)]
_FAR = 2.0**200
_TOLERANCE = 1e-4
_NARROWEST = 1e-20
_MAX_SAMPLES = 50_000


def sampled(schedule: Callable[[float], float]) -> partial[Any]:
    """A line, if that gives every sample to the last bit, or else the samples."""
    with np.errstate(all="ignore"):
        progress, values = np.array(sorted(_samples(schedule).items())).T
        # A difference of samples is rounded; far away, the intercept vanishes beside the slope.
        end = _value(schedule, 0.0)
        if np.allclose(values, end + (values[-1] - end) * progress, 0, 1e-9 * abs(values).max()):
            line = partial(np.polyval, [(_value(schedule, _FAR) - end) / _FAR, end])
            if np.array_equal(line(progress), values):
                return line
    kept = np.isfinite(values)
    if not kept.any():
        raise ValueError("it gives no number for any progress")
    kept[1:-1] &= (values[1:-1] != values[:-2]) | (values[1:-1] != values[2:])
    return partial(np.interp, xp=progress[kept], fp=values[kept])


def _samples(schedule: Callable[[float], float]) -> dict[float, float]:
    """Halves each gap of the grid until the schedule is straight in it, so corners are kept."""
    samples = {p: _value(schedule, p) for p in _GRID}
    floor = 1e-9 * max(map(abs, filter(np.isfinite, samples.values())), default=0)
    samples |= {p: _value(schedule, p) for p in _NEAR_THE_ENDS}
    gaps = deque(pairwise(sorted(p for p in samples if p >= 0)))
    while gaps and len(samples) < _MAX_SAMPLES:
        left, right = gaps.popleft()
        middle, start, end = (left + right) / 2, samples[left], samples[right]
        if middle in (left, right) or right - left < _NARROWEST:
            continue
        allowed = floor + _TOLERANCE * min(abs(start), abs(end))
        # Test two points: at the middle alone, an even number of stairs looks like a slope.
        for share in (0.5, 0.381966):
            value = _value(schedule, left + share * (right - left))
            if abs(value - start - share * (end - start)) > allowed:
                samples[middle] = _value(schedule, middle)
                gaps += (left, middle), (middle, right)
                break
    return samples


def _value(schedule: Callable[[float], float], progress: float) -> float:
    """The value, or NaN where it is undefined (as 1 / p is at 0), so that saving succeeds."""
    try:
        return float(schedule(progress))
    except ArithmeticError, ValueError:
        return np.nan
    except Exception:
        if 1e-3 < progress < 1 - 1e-3:
            raise
        return np.nan
