"""The winner against the defaults, in the terms of Agarwal et al. (2021), arXiv 2108.13264."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from pg_plugins.reports.statistics import (
    MIN_SEEDS,
    Estimate,
    interquartile_mean,
    lower_tail,
    resamples,
)

Curves = list[list[float] | None]  # One for each seed; None where the run diverged.

MIDDLE, TAIL = "Interquartile mean", "Mean of the worst quarter"
STATISTICS = {MIDDLE: interquartile_mean, TAIL: lower_tail}


@dataclass(frozen=True)
class Dependability:
    """How the runs of some seeds ended. A run that diverged ended at minus infinity."""

    worst: float
    solved: int | None  # How many ended at or above the threshold, if there is one.

    @classmethod
    def from_curves(cls, curves: Curves, solved_at: float | None) -> Self:
        finals = [curve[-1] if curve else -math.inf for curve in curves]
        return cls(min(finals), None if solved_at is None else sum(x >= solved_at for x in finals))

    def texts(self, seeds: int) -> tuple[str, str]:
        """The worst seed, and the share that solved."""
        worst = "diverged" if self.worst == -math.inf else f"{self.worst:.5g}"
        return worst, "unknown" if self.solved is None else f"{self.solved} of {seeds}"


@dataclass(frozen=True)
class Verdict:
    tuned: Estimate
    defaults: Estimate
    gain: Estimate
    seeds: int
    statistic: str = MIDDLE  # What the three estimates are of.
    solved_at: float | None = None
    dependability: dict[str, Dependability] = field(default_factory=dict)  # "tuned", "defaults"

    @classmethod
    def from_scores(cls, tuned: ArrayLike, defaults: ArrayLike, statistic: str = MIDDLE) -> Self:
        """Both ran on the same seeds, so the seeds are resampled in pairs."""
        scores, over_seeds = np.array([tuned, defaults]), STATISTICS[statistic]
        count = scores.shape[1]
        (a, b), (many_a, many_b) = over_seeds(scores), over_seeds(scores[:, resamples(count)])
        pairs = (a, many_a), (b, many_b), (a - b, many_a - many_b)
        ours, theirs, gain = (Estimate.from_bootstrap(*pair, count) for pair in pairs)
        return cls(ours, theirs, gain, count, statistic)

    @property
    def conclusion(self) -> str:
        if self.seeds < MIN_SEEDS:
            return f"Too few test seeds for a verdict: it takes {MIN_SEEDS}"
        if self.gain.low > 0:
            return "The tuned settings beat the defaults"
        if self.gain.high < 0:
            return "The tuned settings did worse than the defaults"
        return "No clear difference from the defaults"

    @property
    def solved_heading(self) -> str:
        rule = "set solved_at" if self.solved_at is None else f"{self.solved_at:g} or more"
        return f"Solved ({rule})"

    def __str__(self) -> str:
        ends = {name: each.texts(self.seeds) for name, each in self.dependability.items()}
        table = {"": ("Worst seed", self.solved_heading)} | ends
        return (
            f"{self.conclusion}.\n"
            f"{self.statistic} [95% interval] on {self.seeds} held-out seeds:\n"
            f"  tuned     {self.tuned}\n  defaults  {self.defaults}\n  gain      {self.gain}\n"
            "Final scores on those seeds:"
        ) + "".join(f"\n  {name:<10}{worst:<13}{solved}" for name, (worst, solved) in table.items())
