"""What a study maximises: a number for a model, from episodes on the evaluation envs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from pg_plugins.evaluation import evaluate_policy
from pg_plugins.runs.named import named_function

Metric = Callable[[Any, VecEnv], float]


def is_function(metric: str | None) -> bool:
    """Whether this is the user's `module.function`, rather than a key of `info`."""
    return "." in (metric or "")


def named_metric(name: str | None, episodes: int) -> Metric:
    """The mean return, the user's function, or the mean of a key in episodes' last infos."""
    if name is None:
        return lambda model, env: float(np.mean(_returns(model, env, episodes)))
    if is_function(name):
        return named_function("metric", name)

    def mean_of_key(model: Any, env: VecEnv) -> float:
        values = []

        def on_step(variables: dict[str, Any], _: Any) -> None:
            info = variables["info"]
            if variables["done"] and ("episode" in info or not variables["is_monitor_wrapped"]):
                if name not in info:
                    raise ValueError(
                        f"the metric {name!r} is not in an episode's last info: {[*info]}"
                    )
                values.append(float(info[name]))

        _returns(model, env, episodes, callback=on_step)
        return float(np.mean(values))

    return mean_of_key


def _returns(model: Any, env: VecEnv, episodes: int, **options: Any) -> list[float]:
    options |= {"return_episode_rewards": True, "warn": False}
    return evaluate_policy(model, env, episodes, **options)[0]
