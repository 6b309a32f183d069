"""Users' code runs as often as SB3 would run it, and whole runs give SB3's results.

The environment variable PROGRAMS, such as "0:10000", says which seeds to try.
"""

import os

import pytest
import stable_baselines3 as sb3
import torch

import pg_plugins
from tests.fast_path.programs import run

SEEDS = range(*map(int, os.environ.get("PROGRAMS", "0:40").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_runs_as_on_sb3(seed):
    expected, expected_calls, expected_draws = run(seed, sb3)
    state, calls, draws = run(seed, pg_plugins)
    assert calls == expected_calls
    assert draws == expected_draws
    torch.testing.assert_close(state, expected, rtol=1e-3, atol=2e-4)
