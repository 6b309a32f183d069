"""Scores over seeds, in the terms of Agarwal et al. (2021), arXiv 2108.13264."""

import math
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

MIN_SEEDS = 5  # With fewer, a bootstrap interval is far too narrow to decide on.
_RESAMPLES = 5000
_Z = NormalDist().inv_cdf(0.975)


def interquartile_mean(scores: ArrayLike) -> np.ndarray:
    """The mean of the middle half, along the last axis."""
    ordered = np.sort(scores)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(-1)


def lower_tail(scores: ArrayLike) -> np.ndarray:
    """The mean of the worst quarter, rounded up to whole scores, along the last axis."""
    ordered = np.sort(scores)
    return ordered[..., : math.ceil(ordered.shape[-1] / 4)].mean(-1)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_bootstrap(cls, value: float, resampled: np.ndarray, count: int) -> Self:
        """The bootstrap interval, widened to match Student's t: with few seeds it is too narrow."""
        z, freedom = _Z, max(count - 1, 1)
        t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
        tail = NormalDist().cdf(-t * (count / freedom) ** 0.5)
        return cls(float(value), *np.quantile(resampled, [tail, 1 - tail]).tolist())

    def __str__(self) -> str:
        return f"{self.value:.5g} [{self.low:.5g}, {self.high:.5g}]"


@cache
def resamples(count: int) -> np.ndarray:
    """Rows of `count` indices, drawn with replacement. They are the same at each call."""
    return np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))


def typical_score(scores: ArrayLike) -> Estimate:
    """The interquartile mean of one score for each seed."""
    scores = np.asarray(scores)
    resampled = interquartile_mean(scores[resamples(len(scores))])
    return Estimate.from_bootstrap(float(interquartile_mean(scores)), resampled, len(scores))


def chance_to_beat(ours: ArrayLike, theirs: ArrayLike) -> Estimate:
    """The probability that a run of ours scores more than one of theirs. A tie counts as half.

    A bootstrap would claim certainty whenever the scores do not overlap, however few they are.
    So the interval holds each probability that is within 1.96 of its own standard errors of the
    estimate, as Wilson's does for a proportion, with Hanley and McNeil's variance.
    """
    wins = (np.sign(np.asarray(ours)[:, None] - np.asarray(theirs)) + 1) / 2
    value, p = float(wins.mean()), np.linspace(0, 1, 10_001)
    others = np.mean(wins.shape) - 1
    variance = p * (1 - p) * (1 + others * ((1 - p) / (2 - p) + p / (1 + p))) / wins.size
    plausible = p[(p - value) ** 2 <= _Z**2 * variance]
    return Estimate(value, float(plausible[0]), float(plausible[-1]))
