"""Evaluating a run as it goes, within a share of its time, and keeping its best model."""

import math
import sys
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from pg_plugins.runs.envs import make_envs
from pg_plugins.runs.evaluation import play
from pg_plugins.runs.files import write_file
from pg_plugins.runs.folder import RunFolder
from pg_plugins.runs.interrupts import StopRequest
from pg_plugins.runs.log import Table
from pg_plugins.runs.models import load_model
from pg_plugins.runs.settings import EVALUATION_EPISODES, EVALUATION_SEED, Settings
from pg_plugins.sb3.generators import Generators

SHARE = 0.1  # of the time spent on training
MAX_EVALUATIONS = 50
# Every evaluation plays the same episodes. The final report has others, or it would flatter the
# model that these chose.
SELECTION_SEED = 2 * EVALUATION_SEED


class Budget:
    """Decides when there is time for an evaluation, in a run of `total` steps."""

    def __init__(self, total: int) -> None:
        self._total, self._spent, self._latest_cost = total, 0.0, 0.0
        self._start = self._latest_step = 0

    def allowance(self, step: int, seconds: float, model: Any) -> float:
        """The seconds after which an evaluation must be given up, or 0 if none may start now."""
        if not self._start:  # The first update compiles the model, so it says nothing of the pace.
            self._start, self._latest_step, self._start_seconds = step, step, seconds
        before, now = (at * MAX_EVALUATIONS // self._total for at in (self._latest_step, step))
        if now == before:
            return 0.0
        trained = seconds - self._start_seconds
        pace = trained / (step - self._start)
        # Until one has been timed, a step of evaluation is taken to cost what one of training does.
        cost = self._latest_cost or EVALUATION_EPISODES * _episode_length(model) * pace
        # As much again is set aside for the evaluation that follows the last update.
        left = SHARE * pace * (self._total - self._start) - self._spent - cost
        return left if cost <= min(left, SHARE * trained - self._spent) else 0.0

    def spend(self, step: int, seconds: float, one_off: float = 0.0) -> None:
        """`one_off` is the part of `seconds` that the next evaluation will not take again."""
        self._latest_step, self._latest_cost = step, seconds - one_off
        self._spent += seconds


class _GivenUp(Exception):
    pass


class Evaluations(Table):
    """The run's evaluations.csv and best_model.zip.

    A new best is saved in this order: its row, model.zip, and then `keep_best` copies that.
    Wherever a kill falls, the next start drops the row or finishes the copy.
    """

    def __init__(self, folder: RunFolder, settings: Settings, step: int, is_on: bool) -> None:
        super().__init__(folder.evaluations, step, "steps", "seconds", "mean_return")
        self._folder, self._settings, self.is_on = folder, settings, is_on
        self._env: VecEnv | None = None
        self.set_up_seconds = 0.0  # What the latest evaluation spent on making envs and compiling.

    @property
    def returns(self) -> dict[int, float]:
        return self.column("mean_return")

    @property
    def best_step(self) -> int | None:
        """That of the highest score. Of equal ones, the first."""
        scores = {step: mean for step, mean in self.returns.items() if not math.isnan(mean)}
        return max(scores, key=scores.__getitem__, default=None)

    def keep_best(self, saved_step: int) -> None:
        """Copy model.zip, which is at `saved_step`, if it is the best so far."""
        if saved_step == self.best_step:
            write_file(self._folder.best_model, self._folder.model.read_bytes())

    def add_unlisted_best(self, seconds_at: Callable[[int], float]) -> None:
        """Score a best_model.zip whose table is gone, so that it yields only to a better one."""
        if self._folder.best_model.exists() and not self.rows:
            model = load_model(self._folder.best_model, self._settings, None)
            self.add(model, seconds_at(model.num_timesteps))
            self.is_on = bool(self.rows)  # Without its score, nothing may replace it.

    def add(
        self,
        model: Any,
        seconds: float,
        allowance: float = math.inf,
        stop: StopRequest | None = None,
    ) -> float | None:
        """Score the model as it is now, unless that is done, or takes over `allowance` seconds."""
        if not self.is_on or model.num_timesteps in self.returns:
            return None
        start, is_first, self.set_up_seconds = time.perf_counter(), self._env is None, 0.0

        def check(*_: Any) -> None:
            taken = time.perf_counter() - start
            if is_first and not self.set_up_seconds:
                self.set_up_seconds = taken
            if (stop and stop.signal_number) or taken > allowance:
                raise _GivenUp

        # The envs may draw from the global generators, which hold the states of the training.
        own = Generators(model.device)
        own.adopt_global_states(None)
        try:
            with own.in_use(None):
                set_random_seed(SELECTION_SEED)
                score = play(model, self._envs(), EVALUATION_EPISODES, SELECTION_SEED, True, check)
        except _GivenUp:
            return None
        except ValueError as error:  # For one, a simulator may allow only one copy of itself.
            print(f"\nThe run goes on without evaluations: {error}", file=sys.stderr)
            self.is_on = False
            return None
        step, mean = model.num_timesteps, score.mean_return
        self.rows.append({"steps": step, "seconds": seconds, "mean_return": mean})
        return mean

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
        self._env = None

    def _envs(self) -> VecEnv:
        """Side by side is quicker, but the machine may have no room for more than training has."""
        if self._env is None:
            counts = range(1, self._settings.n_envs + 1)
            count = max(n for n in counts if EVALUATION_EPISODES % n == 0)
            self._env = make_envs(self._settings, count, training=False)
        return self._env


def _episode_length(model: Any) -> float:
    """The mean length of the latest training episodes, or infinity if none has ended."""
    return fmean([episode["l"] for episode in model.ep_info_buffer] or [math.inf])
