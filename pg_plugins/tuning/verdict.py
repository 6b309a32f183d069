"""The winner against the defaults, in the terms of Agarwal et al. (2021), arXiv 2108.13264."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

MIN_SEEDS = 5  # With fewer, a bootstrap interval is far too narrow to decide on.
_RESAMPLES = 5000


def interquartile_mean(scores: ArrayLike) -> np.ndarray:
    """The mean of the middle half, along the last axis."""
    ordered = np.sort(scores)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(-1)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.5g} [{self.low:.5g}, {self.high:.5g}]"


@dataclass(frozen=True)
class Verdict:
    tuned: Estimate
    defaults: Estimate
    gain: Estimate
    seeds: int

    @classmethod
    def from_scores(cls, tuned: ArrayLike, defaults: ArrayLike) -> Self:
        """Both ran on the same seeds, so the seeds are resampled in pairs."""
        scores = np.array([tuned, defaults])
        count = scores.shape[1]
        picks = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
        (a, b), (many_a, many_b) = interquartile_mean(scores), interquartile_mean(scores[:, picks])
        gain = _estimate(a - b, many_a - many_b, count)
        return cls(_estimate(a, many_a, count), _estimate(b, many_b, count), gain, count)

    @property
    def conclusion(self) -> str:
        if self.seeds < MIN_SEEDS:
            return f"Too few test seeds for a verdict: it takes {MIN_SEEDS}"
        if self.gain.low > 0:
            return "The tuned settings beat the defaults"
        if self.gain.high < 0:
            return "The tuned settings did worse than the defaults"
        return "No clear difference from the defaults"

    def __str__(self) -> str:
        return (
            f"{self.conclusion}.\n"
            f"Interquartile mean [95% interval] on {self.seeds} held-out seeds:\n"
            f"  tuned     {self.tuned}\n  defaults  {self.defaults}\n  gain      {self.gain}"
        )


def _estimate(value: float, resampled: np.ndarray, count: int) -> Estimate:
    """The bootstrap interval, widened to match Student's t: with few seeds it is too narrow."""
    z, freedom = NormalDist().inv_cdf(0.975), max(count - 1, 1)
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    tail = NormalDist().cdf(-t * (count / freedom) ** 0.5)
    return Estimate(float(value), *np.quantile(resampled, [tail, 1 - tail]).tolist())
