"""A study's search space: from Optuna's parameters to the settings of a run."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gymnasium import spaces
from optuna import Trial
from stable_baselines3.common.preprocessing import is_image_space

from pg_plugins.runs.models import (
    algorithm_class,
    completed,
    constructor_arguments,
    default_arguments,
    family,
)
from pg_plugins.runs.settings import RUN_KEYS, Settings, assigned
from pg_plugins.sb3.envs import as_vec_env
from pg_plugins.sb3.envs.structure import has_box
from pg_plugins.sb3.policies.memory import RECURRENT_POLICIES
from pg_plugins.tuning.parameters import UNKNOWN, flattened, parameter, setting_of
from pg_plugins.tuning.ranges import RANGES, SUPERSEDES

_MLP_DEFAULTS: dict[str, Any] = {
    "policy_kwargs.net_arch": [64, 64],
    "policy_kwargs.activation_fn": "Tanh",
    "policy_kwargs.log_std_init": 0.0,
    "policy_kwargs.ortho_init": True,
}
_MEMORY_DEFAULTS = {"policy_kwargs.lstm_hidden_size": 256, "policy_kwargs.n_lstm_layers": 1}
_MIN_ROLLOUTS = 8


class SearchSpace:
    """The algorithm's built-in ranges, less what `base` fixes, changed and added to by `given`."""

    def __init__(self, base: Settings, given: dict[str, Any], env: Any) -> None:
        self.base = base
        observations, actions = env.observation_space, env.action_space
        full = completed(base, observations)
        self.policy, algorithm = full.policy, algorithm_class(base)
        stock = {
            k: v
            for k, v in default_arguments(algorithm).items()
            if isinstance(v, int | float | str | None)
        }
        fixed, own = dict(flattened(base.arguments)), dict(flattened(given))
        self._defaults: dict[str, Any] = _policy_defaults(str(full.policy)) | stock | full.arguments
        self._defaults["n_envs"] = base.n_envs
        self._defaults |= {f"{name}.start": value for name, value in stock.items()}  # of a schedule
        _check_names([*map(setting_of, own)], fixed)

        taken = {*fixed, *map(setting_of, own)}
        taken |= {n for key in taken if fixed.get(key, 1) for n in SUPERSEDES.get(key, ())}
        taken |= {name.removesuffix(".start") for name in taken}
        if not has_box(actions) or fixed.get("distribution") == "beta":
            taken.add("policy_kwargs.log_std_init")
        if not isinstance(observations, spaces.Box | spaces.Dict) or is_image_space(observations):
            taken.add("normalize_observations")
        built_in = {
            name: self._within_budget(name, bounds, env)
            for name, bounds in RANGES[family(algorithm)].items()
            if setting_of(name) in self._defaults.keys() - taken
        }
        self._adjustable = set(map(setting_of, built_in))
        self.parameters = [
            parameter(name, bounds, self._defaults.get(setting_of(name), UNKNOWN))
            for name, bounds in sorted((built_in | own).items())
        ]

    @property
    def distributions(self) -> dict[str, Any]:
        return {p.name: p.distribution for p in self.parameters}

    @property
    def default_params(self) -> dict[str, Any]:
        """The defaults, or the nearest that the ranges allow, for `study.enqueue_trial`."""
        params = {p.name: p.nearest_to_default() for p in self.parameters}
        return {name: param for name, param in params.items() if param is not UNKNOWN}

    def suggest(self, trial: Trial) -> dict[str, Any]:
        """Keyword arguments for the algorithm's constructor."""
        return constructor_arguments(self.settings(self.sample(trial)))

    def sample(self, trial: Trial) -> dict[str, Any]:
        return {p.name: _suggested(trial, p.name, p.distribution) for p in self.parameters}

    def settings(self, params: Mapping[str, Any]) -> Settings:
        """The run for Optuna's `params`. What they leave out keeps its default."""
        given = (p for p in self.parameters if p.name in params)
        return self._fitted(
            self._with({setting_of(p.name): p.value(params[p.name]) for p in given})
        )

    def defaults(self) -> Settings:
        """The run to beat: the user's fixed settings, and the algorithm's defaults."""
        known = (p for p in self.parameters if p.default is not UNKNOWN)
        return self._with({setting_of(p.name): p.default for p in known})

    def extremes(self) -> Iterator[Settings]:
        """The settings at both ends of the user's ranges, for checking those ranges early."""
        for p in self.parameters:
            if setting_of(p.name) not in self._adjustable:
                yield from (self.settings(self.default_params | {p.name: x}) for x in p.extremes())

    def to_data(self) -> dict[str, str]:
        return {f"space[{p.name}]": repr(p.distribution) for p in self.parameters}

    def _with(self, values: dict[str, Any]) -> Settings:
        data = self.base.to_data()
        for key, value in values.items():
            data = assigned(data, key.split("."), value)
        return Settings.from_data(data)

    def _within_budget(self, name: str, bounds: Any, env: Any) -> Any:
        """Cap the length of a rollout. The last is always finished, so long ones gain steps."""
        longest = self.base.steps // self.base.n_envs // _MIN_ROLLOUTS  # In steps of each env.
        if name == "log2_n_steps":
            high = int(math.log2(max(longest, self._defaults["n_steps"])))
        elif name == "n_episodes" and (limit := _time_limit(env)):
            high = max(longest // limit * self.base.n_envs, self._defaults["n_episodes"])
        else:
            return bounds
        return bounds | {"high": min(bounds["high"], high)}

    def _fitted(self, settings: Settings) -> Settings:
        """Adjust built-in parameters so that minibatches divide a rollout and k fits in it."""
        values, changes = self._defaults | settings.arguments, {}
        n_steps, batch_size, k = (values.get(key, 0) for key in ("n_steps", "batch_size", "k"))
        if _is_count(n_steps) and _is_count(batch_size):
            rows = n_steps * settings.n_envs
            if "batch_size" in self._adjustable:
                sizes = (n for n in range(2, min(rows, 4 * batch_size) + 1) if rows % n == 0)
                nearest = min(sizes, key=lambda n: abs(math.log(n / batch_size)), default=rows)
                changes["batch_size"] = nearest
            elif "n_steps" in self._adjustable:
                unit = batch_size // math.gcd(batch_size, settings.n_envs)
                changes["n_steps"] = math.ceil(n_steps / unit) * unit
        if "k" in self._adjustable and _is_count(n_steps):
            changes["k"] = min(k, n_steps)
        return replace(settings, arguments=settings.arguments | changes)


def search_space(
    algo: str, env: Any, space: dict[str, Any] | None = None, **fixed: Any
) -> SearchSpace:
    """The space that `tune` would search on `env`, an env or a VecEnv, for your own objective."""
    n_envs = getattr(env, "num_envs", 1)
    base = Settings.from_data({"algo": algo, "env": "", "n_envs": n_envs} | fixed)
    return SearchSpace(base, space or {}, env)


def _policy_defaults(policy: str) -> dict[str, Any]:
    layers = _MLP_DEFAULTS if policy.startswith(("Mlp", "MultiInput")) else {}
    return layers | (_MEMORY_DEFAULTS if policy in RECURRENT_POLICIES else {})


def _check_names(searched: list[str], fixed: dict[str, Any]) -> None:
    for name in searched:
        if name.partition(".")[0] in RUN_KEYS and name != "n_envs":
            raise ValueError(f"space: {name} cannot be searched: trials must share it")
        if name in fixed or searched.count(name) > 1:
            raise ValueError(f"space: {name} is given twice: either fix it or search it, once")


def _time_limit(env: Any) -> int | None:
    """The `TimeLimit` wrapper's limit. A subprocess may be unable to send the env's spec."""
    envs, name = as_vec_env(env), "_max_episode_steps"
    return envs.get_attr(name, 0)[0] if envs.has_attr(name) else None


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _suggested(trial: Trial, name: str, given: Any) -> Any:
    if hasattr(given, "choices"):
        return trial.suggest_categorical(name, given.choices)
    suggest: Any = trial.suggest_int if type(given.low) is int else trial.suggest_float
    return suggest(name, given.low, given.high, step=given.step, log=given.log)
