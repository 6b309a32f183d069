"""Makes RL Baselines3 Zoo use our algorithms: `python -m pg_plugins.zoo train --algo ppo ...`."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from optuna import Trial

import pg_plugins
from pg_plugins.evaluation import EvalCallback, EvaluatedModel
from pg_plugins.runs.named import schedule
from pg_plugins.runs.settings import ALGORITHMS

# The Zoo's name -> class name.
NAMES = {"ppo_lstm" if key == "recurrentppo" else key: name for key, name in ALGORITHMS.items()}

# The config of the algorithms that the Zoo lacks. The Zoo runs this file to read it.
hyperparams = {"default": {"policy": "MlpPolicy", "n_timesteps": 1e6}}


@cache
def register() -> None:
    """Replace the Zoo's ppo, ppo_lstm, a2c and trpo, and add our other algorithms."""
    # Imported here, because importing the Zoo patches Gymnasium for the whole process.
    from rl_zoo3 import ALGOS
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    ALGOS.update({key: getattr(pg_plugins, name) for key, name in NAMES.items()})
    samplers: dict[str, Any] = HYPERPARAMS_SAMPLER
    samplers.update(reinforce=_sample_reinforce, actorcritic=_sample_actor_critic)
    # A converter turns a stored trial's parameters into arguments. Ours are arguments already.
    converters: dict[str, Any] = HYPERPARAMS_CONVERTER
    converters.update(reinforce=dict, actorcritic=dict)
    for table in (samplers, converters):
        table.update(npg=table["trpo"], maskableppo=table["ppo"])
    ExperimentManager.__init__ = _with_our_config(ExperimentManager.__init__)  # type: ignore[method-assign]
    schedules = _with_our_schedules(ExperimentManager._preprocess_schedules)
    ExperimentManager._preprocess_schedules = staticmethod(schedules)  # type: ignore[method-assign]
    _mask_evaluations(import_module("rl_zoo3.exp_manager"))
    _mask_replays(import_module("rl_zoo3.enjoy"))


def _mask_evaluations(module: Any) -> None:
    """Make the Zoo's evaluation callbacks pass action masks to a model that uses them."""
    module.EvalCallback = EvalCallback
    bases = module.TrialEvalCallback, EvalCallback
    module.TrialEvalCallback = type("TrialEvalCallback", bases, {})


def _mask_replays(module: Any) -> None:
    """Make the Zoo's `enjoy` pass action masks. It loads its model without the env."""
    algorithms, create = module.ALGOS, module.create_test_env

    def loader(algorithm: Any, env: Any) -> Any:
        return SimpleNamespace(
            load=lambda *a, **k: EvaluatedModel(algorithm.load(*a, **k), env, True)
        )

    def create_test_env(*args: Any, **kwargs: Any) -> Any:
        env = create(*args, **kwargs)
        module.ALGOS = {name: loader(algorithm, env) for name, algorithm in algorithms.items()}
        return env

    module.create_test_env = create_test_env


def _with_our_config(construct: Callable[..., None]) -> Callable[..., None]:
    """Make the Zoo read this file as the config of an algorithm for which it has none."""

    @wraps(construct)
    def __init__(manager: Any, *args: Any, **kwargs: Any) -> None:
        construct(manager, *args, **kwargs)
        missing = not (kwargs.get("config") or Path(manager.config).exists())
        if missing and manager.algo in NAMES:
            manager.config = __file__

    return __init__


def _with_our_schedules(convert: Callable[[Any], Any]) -> Callable[..., Any]:
    """Make the Zoo read `lin_...` for our schedules too, and not only for SB3's."""

    def converted(settings: dict[str, Any]) -> dict[str, Any]:
        for name in ("critic_learning_rate", "target_kl"):
            if isinstance(settings.get(name), str):
                settings[name] = schedule(name, settings[name])
        return convert(settings)

    return converted


def _sample_reinforce(trial: Trial, *_: Any) -> dict[str, Any]:
    trial.suggest_float("learning_rate", 1e-4, 3e-2, log=True)
    trial.suggest_categorical("gamma", [0.9, 0.95, 0.98, 0.99, 0.995, 0.999])
    trial.suggest_int("n_episodes", 1, 32, log=True)
    trial.suggest_categorical("normalize_advantage", [False, True])
    return trial.params


def _sample_actor_critic(trial: Trial, *_: Any) -> dict[str, Any]:
    trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True)
    trial.suggest_float("critic_learning_rate", 1e-4, 3e-2, log=True)
    trial.suggest_categorical("gamma", [0.9, 0.95, 0.98, 0.99, 0.995, 0.999])
    trial.suggest_int("n_steps", 8, 256, log=True)
    trial.suggest_int("k", 1, 32, log=True)
    return trial.params


def main() -> None:
    """Run the Zoo's `train` or `enjoy` on the rest of the command line."""
    if sys.argv[1:2] not in (["train"], ["enjoy"]):
        sys.exit("usage: python -m pg_plugins.zoo {train,enjoy} [the Zoo's arguments]")
    script = sys.argv.pop(1)
    register()
    getattr(import_module(f"rl_zoo3.{script}"), script)()


if __name__ == "__main__":
    main()
