"""Presets as the settings of a run, and as the arguments of a constructor."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pg_plugins.presets.catalog import EnvSummary, PresetChoice, find_preset
from pg_plugins.presets.fitting import fitted, merged
from pg_plugins.runs.envs import make_env, make_envs
from pg_plugins.runs.models import algorithm_class, completed, constructor_arguments, family
from pg_plugins.runs.settings import RUN_KEYS, Settings
from pg_plugins.sb3.envs import as_vec_env, is_single

_ENV_KEYS = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack")


def with_preset(
    given: dict[str, Any], choose: Callable[[str, EnvSummary], PresetChoice] = find_preset
) -> tuple[Settings, PresetChoice]:
    """The run that the plain data `given` describes, with a preset for the other settings."""
    asked = Settings.from_data(given)
    algo, given = family(algorithm_class(asked)), asked.only(given)
    if algo is None:
        return asked, PresetChoice(None, {}, f"{asked.algo} has no presets: using its defaults")
    summary = _summary(asked)
    match = choose(algo, summary)
    return Settings.from_data(merged(fitted(match.data, given, summary), given)), match


@dataclass(frozen=True)
class Preset:
    """How to train: `algorithm(policy, envs, **arguments).learn(steps)`, with `n_envs` envs."""

    name: str | None  #: None if no preset suits the env, so that the defaults apply.
    algorithm: Any
    policy: Any
    arguments: dict[str, Any]
    n_envs: int
    steps: int
    _envs: Callable[[], Any] = field(repr=False, compare=False)

    def build(self) -> Any:
        """A new, untrained model."""
        return self.algorithm(self.policy, self._envs(), **self.arguments)


def preset(algo: str | type, env: Any, **changes: Any) -> Preset:
    """The tuned settings of an algorithm, given by name or as a class, for an env.

    Args:
        env: A Gymnasium id, of which `build` makes `n_envs` copies, or any env or vector env that
            the algorithms take, which is used as it is.
        changes: Arguments of the constructor, `policy` or `steps`. With an id, also `n_envs`,
            `env_kwargs`, `frame_stack` or stock wrappers. Those and schedules may be as in YAML.
    """
    policy = changes.pop("policy", None)
    run = {
        key: changes.pop(key)
        for key in RUN_KEYS
        if key in changes and key not in ("seed", "callback")
    }
    if not isinstance(env, str):
        n_envs = 1 if is_single(env) else as_vec_env(env).num_envs
        if run.setdefault("n_envs", n_envs) != n_envs or run.keys() & _ENV_KEYS:
            raise ValueError(
                "n_envs, env_kwargs and wrappers cannot change an env object: pass an env id"
            )
    asked = Settings.from_data(
        run | {"algo": _name_of(algo), "env": env if isinstance(env, str) else ""}
    )
    summary = _summary(asked) if isinstance(env, str) else EnvSummary.of(env)
    match, run = find_preset(asked.algo, summary), asked.only([*run, "algo", "env"])
    data = fitted(match.data, run | changes | {"policy": policy}, summary)
    names = algorithm_class(asked)._schedules
    lines = {key: changes.pop(key) for key in names if isinstance(changes.get(key), dict | str)}
    tuned = Settings.from_data(merged(data, lines) | run)
    return Preset(
        match.name,
        algo if isinstance(algo, type) else algorithm_class(tuned),
        policy or completed(tuned, summary.observations).policy,
        merged(constructor_arguments(tuned), changes),
        tuned.n_envs,
        tuned.steps,
        partial(make_envs, tuned) if isinstance(env, str) else lambda: env,
    )


def _summary(settings: Settings) -> EnvSummary:
    with closing(make_env(settings)) as env:
        summary = EnvSummary.of(env)
    if settings.vec_env_wrapper or settings.frame_stack:
        with closing(make_envs(settings, 1)) as envs:
            return replace(summary, observations=envs.observation_space)
    return summary


def _name_of(algo: str | type) -> str:
    """A subclass has the presets of the algorithm that it extends."""
    if not isinstance(algo, type):
        return algo
    if name := family(algo):
        return name
    raise ValueError(f"presets are for the algorithms of pg_plugins, not {algo!r}")
