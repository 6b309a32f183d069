"""Code that branches on its data."""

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


def test_each_answer_is_replayed():
    check(guarded, [(GOOD,), (2 * GOOD,)])
    check(guarded, [(BAD,), (GOOD,), (BAD,), (GOOD,)])


def test_a_fifth_way_through_the_branches_runs_the_function():
    def doubled(x):
        while x.sum() < 30:
            x = 2 * x
        return [x]

    traced = check(doubled, [(n * GOOD,) for n in (16, 8, 4, 2, 8, 16, 2)])
    assert traced(GOOD)[0].tolist() == [16, 32]
    assert traced.status == "eager: a check of its data came out differently"


@pytest.mark.parametrize("reads_it", [False, True])
def test_a_write_before_a_branch_happens_once(reads_it):
    count = torch.zeros(())

    def function(x):
        count.add_(1)
        return [x * (2 if (x + count if reads_it else x).sum() > 10 else 3) + count]

    traced = Traced(function, [count])
    results = [traced(x)[0].tolist() for x in (GOOD, 10 * GOOD, GOOD, 10 * GOOD)]
    assert results == [[4, 7], [22, 42], [6, 9], [24, 44]]
    assert traced.replayed != reads_it


@pytest.mark.parametrize("scale", [1, 10])
def test_a_staged_function_may_branch_in_either_stage(scale):
    def outer(x):
        y = x * (2 if x.sum() > 10 else 3)
        return lambda v: [y * v if v.sum() > 0 else y + v]

    traced = Traced(outer, [])
    assert traced.staged(GOOD)(GOOD)[0].tolist() == [3, 12]
    call, y = traced.staged(scale * GOOD), {1: 3, 10: 20}[scale] * GOOD
    results = [call(v)[0].tolist() for v in (GOOD, -GOOD, 2 * GOOD)]
    assert results == [[*y * GOOD], [*y - GOOD], [*2 * y * GOOD]]


def test_writes_to_parts_of_a_tensor_reach_the_whole():
    def filled(x):
        out, total = torch.empty(3, 2), 0
        for row in reversed(range(3)):
            total = out[row] = x + total / 2
        before = out.clone()
        out[:, 0].mul_(out[0, 1])
        return [before, out]

    check(filled, [(GOOD,), (2 * GOOD,)])


def test_a_loop_that_fills_a_tensor_does_not_copy_it_for_each_part(monkeypatch):
    def filled(x):
        out = torch.zeros_like(x)
        for row in range(len(x)):
            out[row] = x[-row]
        return [out]

    rows = np.arange(400, dtype=np.float32).reshape(20, 20)
    monkeypatch.setattr("pg_plugins.compiler.builder.MAX_BYTES", 4 * rows.nbytes)
    check(filled, [(rows,), (-rows,)])


def test_what_was_made_of_a_tensor_stays_when_a_part_of_it_changes():
    def function(x):
        out, made = torch.zeros(3, 2), []
        for row, use in enumerate([torch.clone, torch.exp, lambda y: y.unsafe_split(1)[0]]):
            out[row] = x
            made.append(use(out))
            out[0] = -x
        return [*(each + 1 for each in made), out]

    check(function, [(GOOD,), (2 * GOOD,)])


def test_a_branch_keeps_bad_data_from_what_follows_it():
    def function(x):
        if x.min() < 0:
            return [x]
        y = x.take(x[:1].long())
        return [y if y > 0 else -y]

    check(function, [(GOOD,), (-9 * GOOD,)])


def test_a_write_that_changes_nothing_is_replayed():
    weight = torch.tensor(3.0)
    check(lambda x: [x * weight.mul_(1.0)], [(GOOD,), (2 * GOOD,)], [weight])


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
