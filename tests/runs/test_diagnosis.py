from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from pg_plugins.runs.diagnosis import diagnose
from pg_plugins.runs.log import RETURN, STEPS, Table
from pg_plugins.runs.settings import Settings

ENTROPY, EXPLAINED = "train/entropy_loss", "train/explained_variance"
HEALTHY = {RETURN: [20, 400], ENTROPY: [-0.7, -0.4], EXPLAINED: [0, 0.9], "train/value_loss": [1]}
FLAT = {RETURN: [-200]}
PPO = {"learning_rate": 0.003, "ent_coef": 0.0}
TWO = spaces.Discrete(2)


def lines(curves, arguments=PPO, actions=TWO, solved=None):
    """Each curve runs straight through its points, over 100 rows."""
    log, curves = Table(Path(), 0, STEPS), {k: v for k, v in (HEALTHY | curves).items() if v}
    for row in range(100):
        at = {k: np.interp(row, np.linspace(0, 99, len(v)), v) for k, v in curves.items()}
        log.rows.append({STEPS: row + 1} | at)
    return diagnose(log, Settings("ppo", "Env", arguments=arguments), actions, solved)


@pytest.mark.parametrize(
    ("curves", "finding", "advice"),
    [
        ({RETURN: [20, 400, 100]}, "fell from a peak", "learning_rate=0.001"),
        ({RETURN: [-900, -200, -700]}, "fell from a peak", "learning_rate=0.001"),
        (FLAT | {ENTROPY: [-0.7, 0, 0]}, "entropy vanished", "ent_coef=0.01"),
        (FLAT | {EXPLAINED: [0]}, "critic explains nothing", "normalize_rewards=true"),
        (FLAT | {"rollout/largest_observation": [500]}, "up to 500", "normalize_observations"),
        ({"rollout/reward_rms": [1e5]}, "Rewards are huge", "normalize_rewards=true"),
        ({RETURN: []}, "No episode ended in 100 steps", "max_episode_steps"),
        (FLAT, "did not rise", "more --steps"),
    ],
)
def test_each_fault_has_its_line(curves, finding, advice):
    [line] = lines(curves)
    assert finding in line
    assert advice in line


@pytest.mark.parametrize(
    "curves",
    [{}, {RETURN: [20, 400, 380]}, {ENTROPY: [-0.7, 0, 0], EXPLAINED: [0]}],
)
def test_a_run_that_learns_gets_none(curves):
    assert lines(curves) == []


def test_the_envs_threshold_decides_whether_causes_matter():
    assert lines(FLAT | {EXPLAINED: [0]}, solved=True) == []
    assert "critic" in lines({EXPLAINED: [0]}, solved=False)[0]


def test_the_advice_suits_the_run():
    natural = {"target_kl": 0.3, "cg_damping": 0.1}
    assert "target_kl=0.1" in lines({RETURN: [20, 400, 100]}, natural)[0]
    assert lines({"rollout/reward_rms": [1e5]}, PPO | {"normalize_rewards": True}) == []
    assert "critic" not in lines(FLAT | {EXPLAINED: [0], "train/value_loss": []})[0]
    box = spaces.Box(-1, 1, (2,))
    assert "entropy" not in lines(FLAT | {ENTROPY: [-2.8, 0.5]}, actions=box)[0]
    assert "entropy" in lines(FLAT | {ENTROPY: [-2.8, 5]}, actions=box)[0]
    assert len(lines({RETURN: [20, 400, 100], ENTROPY: [-0.7, 0, 0], EXPLAINED: [0]})) == 2
