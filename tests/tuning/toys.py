import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
from optuna.trial import TrialState
from sqlalchemy import NullPool

from pg_plugins.runs.settings import Settings
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.session import Session

TINY = {
    **{"steps": 32, "n_steps": 16, "seeds": 1, "evaluations": 2, "episodes": 1, "trace": False},
    **{"finalists": 1, "finalist_seeds": 1, "test_seeds": 1},
}


class Bandit(gym.Env):
    """Four pulls, and arm 1 pays `reward`. `on_step` is given the env, to let a test interfere."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, reward=1.0, on_step=None):
        self.reward, self.on_step, self.steps = reward, on_step, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.on_step:
            self.on_step(self)
        return np.ones(1, np.float32), self.reward * int(action), self.steps % 4 == 0, False, {}


gym.register("TuningBandit-v0", Bandit)


def in_run(number, folder, action):
    """An env factory that calls `action` late in the `number`th run, counted over all workers."""

    def on_step(env):
        if env.steps == 30:
            with (folder / "runs").open("ab", buffering=0) as file:
                file.write(b".")
                if file.tell() == number:
                    action()

    return lambda: Bandit(on_step=on_step)


def kill_this_process():
    os.kill(os.getpid(), signal.SIGKILL)


def search(out, factory=Bandit, workers=1, storage=None, name="pg-plugins", executor=None, **keys):
    """A study's search alone, without its finals and its report."""
    data = {"algo": "a2c", "env": "TuningBandit-v0"} | TINY | keys
    plan = StudyPlan.from_settings(Settings.from_data(data))
    session = Session(plan, Path(out), workers, storage, name, factory, executor, progress=False)
    with session.searched() as (study, _):
        return study


def storage_in(out):
    """With no pool, since Optuna never closes the connections in one."""
    return optuna.storages.RDBStorage(f"sqlite:///{out}/study.db", {"poolclass": NullPool})


def load(out):
    return optuna.load_study(study_name=None, storage=storage_in(out))


def states(study):
    return [trial.state.name for trial in study.trials]


def counted(study):
    assert {"RUNNING", "WAITING"}.isdisjoint(states(study))
    return len(study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
