from statistics import NormalDist

import numpy as np
import pytest
from scipy import stats

from pg_plugins.reports.statistics import chance_to_beat, typical_score


def test_the_estimates_are_scipys():
    ours, theirs = np.random.default_rng(0).integers(6, size=(2, 9))
    assert typical_score(ours).value == pytest.approx(stats.trim_mean(ours, 0.25))
    wins = stats.mannwhitneyu(ours, theirs[:7]).statistic
    assert chance_to_beat(ours, theirs[:7]).value == pytest.approx(wins / 63)


@pytest.mark.parametrize(("seeds", "gap"), [(3, 0), (5, 1), (10, 2)])
def test_the_chances_interval_covers_the_truth_about_as_often_as_it_claims(seeds, gap):
    generator, truth = np.random.default_rng(0), NormalDist().cdf(gap / 2**0.5)
    samples = generator.normal([[gap], [0]], size=(500, 2, seeds))
    chances = [chance_to_beat(*pair) for pair in samples]
    assert 0.89 <= np.mean([x.low <= truth <= x.high for x in chances]) <= 0.99


def test_two_seeds_that_win_prove_nothing():
    chance = chance_to_beat([10, 11], [1, 2])
    assert chance.low < 0.5 < chance.value == chance.high == 1
