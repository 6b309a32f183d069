"""Stable-Baselines3's own callbacks, wrappers and loggers."""

import numpy as np
import pytest
import sb3_contrib
from stable_baselines3.common import callbacks
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pg_plugins import A2C, PPO, TRPO
from tests.sb3.contract.twins import (
    ROLLOUT,
    STOCK,
    assert_close,
    assert_traced,
    same_weights,
    short_episodes,
    tiny,
)


def extra_keys(cls):
    """What we log and the stock class does not."""
    if cls is TRPO:
        return ["train/grad_norm", "train/entropy_loss"]
    return ["train/grad_norm"] if cls in (PPO, A2C) else []


class Rows(KVWriter):
    def __init__(self):
        self.values, self.excluded = [], []

    def write(self, values, excluded, step=0):
        clocks = ("time/fps", "time/time_elapsed")
        self.values.append({k: 0.0 if k in clocks else float(v) for k, v in values.items()})
        self.excluded.append(dict(excluded))


def logged(model):
    rows = Rows()
    model.set_logger(Logger(None, [rows]))
    model.learn(3 * ROLLOUT, log_interval=1)
    for row in (*rows.values[1:], *rows.excluded[1:]):  # The first is from before any update.
        for key in extra_keys(type(model)):
            del row[key]
    return rows


@pytest.mark.parametrize(
    ("cls", "settings"),
    [(PPO, {"clip_range": 0.01, "clip_range_vf": 0.1}), (A2C, {"env": "CartPole-v1"})],
)
def test_the_same_numbers_are_logged_at_the_same_times(cls, settings):
    ours, theirs = (logged(tiny(c, ent_coef=0.1, **settings)) for c in (cls, STOCK[cls]))
    assert ours.excluded == theirs.excluded
    assert_close(ours.values, theirs.values)


def test_trpo_logs_the_same_keys():
    ours, theirs = (logged(tiny(cls, batch_size=16)) for cls in (TRPO, sb3_contrib.TRPO))
    assert ours.excluded == theirs.excluded


@pytest.mark.parametrize(("ours", "theirs"), [*STOCK.items(), (TRPO, sb3_contrib.TRPO)])
@pytest.mark.filterwarnings("ignore:.*mini-batch")
def test_tensorboard(ours, theirs, tmp_path):
    steps = []
    for number, cls in enumerate([ours, theirs], 1):
        model = tiny(cls, tensorboard_log=str(tmp_path)).learn(2 * ROLLOUT, log_interval=1)
        model.logger.close()
        events = EventAccumulator(str(tmp_path / f"{cls.__name__}_{number}")).Reload()
        steps.append({t: [e.step for e in events.Scalars(t)] for t in events.Tags()["scalars"]})
    assert steps[0] == steps[1] | {key: [2 * ROLLOUT] for key in extra_keys(ours)}
    assert steps[0]["train/value_loss"] == [2 * ROLLOUT]


@pytest.mark.parametrize("deterministic", [True, False])
def test_evaluation_checkpoints_and_the_progress_bar(deterministic, tmp_path):
    def script(cls):
        folder = str(tmp_path / cls.__module__.partition(".")[0])
        evaluation = callbacks.EvalCallback(
            short_episodes(seed=1),
            eval_freq=12,
            n_eval_episodes=2,
            deterministic=deterministic,
            log_path=folder,
            best_model_save_path=folder,
        )
        both = [evaluation, callbacks.CheckpointCallback(20, folder)]
        return tiny(cls).learn(3 * ROLLOUT, both, progress_bar=True)

    assert_traced(same_weights(script)[0])
    ours, theirs = tmp_path / "pg_plugins", tmp_path / "stable_baselines3"
    assert {file.name for file in ours.iterdir()} == {file.name for file in theirs.iterdir()}
    assert_close(*(dict(np.load(folder / "evaluations.npz")) for folder in (ours, theirs)))
    for name in ("best_model", "rl_model_80_steps"):
        assert_close(*(PPO.load(folder / name).policy.state_dict() for folder in (ours, theirs)))


def evaluating(**options):
    return callbacks.EvalCallback(short_episodes(seed=1), eval_freq=7, n_eval_episodes=2, **options)


@pytest.mark.parametrize(
    "stop",
    [
        lambda: callbacks.StopTrainingOnMaxEpisodes(2),
        lambda: evaluating(callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(-1e9)),
        lambda: evaluating(callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(1)),
    ],
    ids=["episodes", "threshold", "plateau"],
)
def test_stop_callbacks(stop):
    ours, _ = same_weights(lambda cls: tiny(cls).learn(10 * ROLLOUT, stop()))
    assert ours.num_timesteps < 10 * ROLLOUT


@pytest.mark.parametrize("cls", STOCK)
def test_normalised_and_stacked_observations(cls):
    def script(cls):
        return tiny(cls, VecNormalize(VecFrameStack(short_episodes(), 2))).learn(3 * ROLLOUT)

    ours, theirs = same_weights(script, cls)
    assert_traced(ours)
    for name in ("obs_rms", "ret_rms"):
        assert_close(*(vars(getattr(m.get_vec_normalize_env(), name)) for m in (ours, theirs)))
    assert_close(*(evaluate_policy(model, model.env, 2) for model in (ours, theirs)))


def test_envs_in_other_processes():
    env = short_episodes(vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    try:
        assert_traced(same_weights(lambda cls: tiny(cls, env).learn(2 * ROLLOUT))[0])
    finally:
        env.close()
