"""Numbers that are not finite."""

import math

import numpy as np


class NotFinite(ValueError):
    """A reward, an observation or an update was NaN or infinite. The weights are still good."""


def is_finite(array: np.ndarray) -> bool:
    if array.dtype.kind != "f":
        return True
    # A finite total proves it quickly. The slow check is for a total that may have overflowed.
    total = sum(array.ravel().tolist()) if array.size <= 32 else np.vdot(array, array)
    return math.isfinite(total) or bool(np.isfinite(array).all())
