"""How many cores a run's envs get, if the user does not say."""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from pg_plugins.parallel.cores import available_cores
from pg_plugins.runs.envs import make_env
from pg_plugins.runs.own_code import OwnCode
from pg_plugins.runs.settings import Settings
from pg_plugins.sb3.envs.stock import is_stock_env

SECONDS_FOR_A_WORKER = 100e-6  # A block of envs that steps sooner does not repay its messages.
_TIMED_STEPS = 16


def safe_workers(settings: Settings) -> int | None:
    """As many as pay. None if code of the user's might notice that its envs are elsewhere."""
    if min(settings.n_envs, available_cores()) == 1:
        return 1
    if OwnCode.current().sources:
        return None
    with closing(make_env(settings)) as env:
        if not is_stock_env(env):
            return None
        env.reset(seed=0)
        times = []
        for _ in range(_TIMED_STEPS):
            action, start = env.action_space.sample(), time.perf_counter()
            _, _, terminated, truncated, _ = env.step(action)
            times.append(time.perf_counter() - start)
            if terminated or truncated:
                env.reset()
    return _workers_that_pay(settings.n_envs, min(times) * settings.n_envs)


def suggest_workers(model: Any) -> None:
    """Time the first steps that training takes, and mention `env_workers` if they are slow."""
    envs = model._space_translator.to_plain(model.env)  # Only the outermost has `step` called.
    step: Callable[[Any], Any] = envs.step
    times: list[float] = []

    def timed_step(actions: Any) -> Any:
        start, outcome = time.perf_counter(), step(actions)
        times.append(time.perf_counter() - start)
        if len(times) == _TIMED_STEPS:
            del envs.step
            if (workers := _workers_that_pay(envs.num_envs, min(times))) > 1:
                print(
                    f"\nA step of the envs takes {min(times) * 1e3:.2g} ms. If they share nothing, "
                    f"--env-workers {workers} steps them on {workers} cores.",
                    file=sys.stderr,
                )
        return outcome

    vars(envs)["step"] = timed_step


def _workers_that_pay(n_envs: int, seconds: float) -> int:
    return max(min(n_envs, available_cores(), int(seconds / SECONDS_FOR_A_WORKER)), 1)
