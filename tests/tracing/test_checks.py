"""Code that asks whether `all` or `any` of its data is in order, and usually gets one answer."""

import numpy as np
import pytest
import torch
from torch import nn

from pg_plugins.tracing import Traced
from tests.tracing.compare import check

GOOD, BAD = np.array([1, 2], np.float32), np.array([1, np.inf], np.float32)


def guarded(x):
    noise = 1 if x.isfinite().all() else -1
    return [x + noise * torch.randn_like(x)]


def test_the_usual_answer_is_replayed_and_the_other_runs_the_function():
    traced = check(guarded, [(GOOD,), (BAD,)], replayed=None)
    assert traced.status == "eager: a check of its data came out differently"
    check(guarded, [(GOOD,), (2 * GOOD,)])
    check(guarded, [(BAD,), (GOOD,), (BAD,), (GOOD,)], replayed=None)


def test_rows_of_a_larger_array_are_checked_too():
    call = Traced(lambda x: [x * (2 if (x > 2).any() else 3)], []).over_rows(np.arange(4.0))
    results = [call(np.array(rows))[0].tolist() for rows in ([0, 1], [1, 3], [1, 2])]
    assert results == [[0, 3], [2, 6], [3, 6]]


def test_an_assertion_still_fails():
    def function(x):
        assert x.isfinite().all(), "not finite"
        return [x * 2]

    traced = check(function, [(GOOD,)])
    with pytest.raises(AssertionError, match="not finite"):
        traced(BAD)


def test_a_check_after_a_random_draw_is_not_replayed():
    check(lambda x: guarded(x + torch.rand_like(x)), [(GOOD,), (BAD,)], replayed=False)


def test_what_the_other_branch_changes_is_seen_at_once():
    class Halving(nn.Module):
        scale = 1.0

        def forward(self, x):
            if (x > 10).any():
                self.scale /= 2
            return [x * self.scale]

    module = Halving()
    traced = Traced(module, [module])
    results = [traced.unchecked(x)[0].tolist() for x in (GOOD, 10 * GOOD, GOOD)]
    assert results == [[1, 2], [5, 10], [0.5, 1]]
