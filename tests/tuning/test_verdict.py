import numpy as np
import pytest

from pg_plugins.reports.statistics import interquartile_mean
from pg_plugins.tuning.verdict import Verdict


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([1000, 3, 4, 5, 8, -50, 0, 9]) == 5
    assert interquartile_mean([1, 2, 6]) == 3


def test_the_interval_covers_the_true_gain_about_as_often_as_it_claims():
    rng = np.random.default_rng(0)
    gains = [
        Verdict.from_scores(rng.normal(1, size=10), rng.normal(size=10)).gain for _ in range(200)
    ]
    assert 0.93 <= np.mean([gain.low <= 1 <= gain.high for gain in gains]) <= 0.99


@pytest.mark.parametrize(
    ("shift", "seeds", "words"),
    [(1, 8, "beat"), (-1, 8, "worse"), (0, 8, "No clear"), (100, 4, "Too few")],
)
def test_conclusions_pair_the_seeds(shift, seeds, words):
    defaults = 100.0 * np.arange(seeds)
    assert words in Verdict.from_scores(defaults + shift, defaults).conclusion
