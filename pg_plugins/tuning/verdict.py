"""The winner against the defaults, in the terms of Agarwal et al. (2021), arXiv 2108.13264."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from pg_plugins.reports.statistics import MIN_SEEDS, Estimate, interquartile_mean, resamples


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
        picks = resamples(count)
        (a, b), (many_a, many_b) = interquartile_mean(scores), interquartile_mean(scores[:, picks])
        pairs = (a, many_a), (b, many_b), (a - b, many_a - many_b)
        ours, theirs, gain = (Estimate.from_bootstrap(*pair, count) for pair in pairs)
        return cls(ours, theirs, gain, count)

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
