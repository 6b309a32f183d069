"""The envs that a run's settings describe. Training, tuning and scoring all make theirs here.

From the inside out: the env, a Monitor, each `env_wrapper`, the VecEnv, each `vec_env_wrapper`,
and the stack of frames.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.wrappers import AtariPreprocessing, RecordEpisodeStatistics, TimeLimit
from stable_baselines3.common.atari_wrappers import AtariWrapper, MaxAndSkipEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecMonitor

from pg_plugins.runs.atari import EXTRA, is_atari
from pg_plugins.runs.episodes import scored
from pg_plugins.runs.own_code import OwnCode
from pg_plugins.runs.settings import Settings
from pg_plugins.runs.wrappers import Listed, listed
from pg_plugins.sb3.envs.adapting import as_vec_env, is_single, side_by_side
from pg_plugins.sb3.envs.parallel import ParallelVecEnv
from pg_plugins.sb3.envs.seeds import SEED_LIMIT, fitting_seed
from pg_plugins.sb3.envs.structure import leaves

# For evaluating on an env with no time limit, where a policy may go round in circles for ever.
MAX_EPISODE_STEPS = 30_000

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


def make_env(settings: Settings, **kwargs: Any) -> gym.Env:
    """One env in its `env_wrapper`s. `kwargs` are added to the settings' `env_kwargs`."""
    return EnvMaker(settings, kwargs=kwargs).env()


def make_envs(
    settings: Settings,
    count: int | None = None,
    *,
    training: bool = True,
    folder: Path | None = None,
    workers: int = 1,
    **env_kwargs: Any,
) -> VecEnv:
    """`count` envs, or `n_envs`, in all their wrappers. Infos have whole episodes' true scores.

    Unless they are for `training`, their episodes are sure to end. Wrappers that write files do
    so in `folder`, and are left out if there is none.
    """
    maker = EnvMaker(settings, training, folder, kwargs=env_kwargs)
    return maker.envs(count or settings.n_envs, workers=workers)


@dataclass
class EnvMaker:
    """Makes a run's envs. Cloudpickle can send it to a process that lacks the user's imports."""

    settings: Settings
    training: bool = True
    folder: Path | None = None
    factory: Callable[..., Any] | None = None  # In place of the id. It may make a vector env.
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._code, self._spec = OwnCode.current(), gym.registry.get(self.settings.env)

    def env(self, index: int = 0) -> Any:
        """One env of a VecEnv, or else the vector env that the factory makes."""
        with self._code.active():
            wrappers = listed(self.settings, "env_wrapper")
            env = self._bare(wrappers)
            if not is_single(env):
                if wrappers:
                    raise ValueError("a vector env takes a vec_env_wrapper, not an env_wrapper")
                return env
            try:
                env = self._wrapped(env, wrappers, index)
                _check_spaces(env)
            except ValueError:
                env.close()
                raise
            return env

    def envs(
        self, count: int, outermost: Callable[[gym.Env], gym.Env] = scored, workers: int = 1
    ) -> VecEnv:
        envs: VecEnv
        makers = [partial(self.env, index) for index in range(count)]
        if workers > 1:
            envs = ParallelVecEnv([lambda make=make: outermost(make()) for make in makers], workers)
        elif is_single(first := makers[0]()):
            singles = [first, *(make() for make in makers[1:])]
            envs = side_by_side([outermost(env) for env in singles])
        else:
            envs = as_vec_env(first)
        try:
            return self._vector_wrapped(envs)
        except ValueError:
            envs.close()
            raise

    def _bare(self, wrappers: list[Listed]) -> Any:
        name, kwargs = self.settings.env, self.settings.env_kwargs | self.kwargs
        if self.factory is not None:
            return self.factory(**kwargs)
        if self._spec is not None:
            gym.registry[self._spec.id] = self._spec
        if is_atari(name):
            if not find_spec("ale_py") or (wrappers and not find_spec("cv2")):
                raise ValueError(EXTRA)
            if any(map(_skips_frames, wrappers)):  # A v5 game would skip them a second time.
                kwargs = {"frameskip": 1} | kwargs
        try:
            return gym.make(name, **kwargs)
        except Exception as error:
            is_unknown = isinstance(error, gym.error.UnregisteredEnv)
            advice = " If a file or module registers it, add --import with that." * is_unknown
            raise ValueError(f"cannot make the env {name!r}: {error}{advice}") from error

    def _wrapped(self, env: gym.Env, wrappers: list[Listed], index: int) -> gym.Env:
        if not (self.training or _has_time_limit(env)):
            env = TimeLimit(env, MAX_EPISODE_STEPS)
        # Only one Monitor may score episodes, and it must see the rewards before any wrapper.
        every = wrappers + listed(self.settings, "vec_env_wrapper")
        monitors = [*filter(_is_monitor, every)]
        if not is_wrapped(env, Monitor):
            env = self._monitored(env, monitors, index) if every else env
        elif monitors:
            raise ValueError(f"the env has a Monitor of its own: leave out {monitors[0].name}")
        folder = None if index else self.folder  # Envs would write over each other's videos.
        for wrapper in wrappers:
            if _applies(wrapper, folder):
                env = wrapper.build(env, folder=folder)
        return env

    def _monitored(self, env: gym.Env, monitors: list[Listed], index: int) -> gym.Env:
        options = monitors[0].placed(self.folder) if monitors else {}
        kind = monitors[0].make if monitors and monitors[0].is_a(Monitor) else Monitor
        if name := options.get("filename"):
            file = Path(name if name.endswith(Monitor.EXT) else f"{name}.{Monitor.EXT}")
            file = file.with_name(f"{index}.{file.name}") if index else file
            options["filename"] = str(file)
            if file.exists() and kind is Monitor:  # A resumed run keeps its earlier episodes.
                options.setdefault("override_existing", False)
        return Listed("env_wrapper", kind.__name__, kind, options, ()).build(env)

    def _vector_wrapped(self, envs: VecEnv) -> VecEnv:
        with self._code.active():
            for wrapper in listed(self.settings, "vec_env_wrapper"):
                if _applies(wrapper, self.folder):
                    envs = wrapper.build(envs, folder=self.folder)
        if (frames := self.settings.frame_stack) is None:
            return envs
        return Listed("vec_env_wrapper", "frame_stack", VecFrameStack, {}, ()).build(envs, frames)


def vectorized(envs: list[gym.Env]) -> VecEnv:
    """The envs side by side in this process, with episode statistics."""
    return side_by_side([scored(env) for env in envs])


def seed_envs(envs: VecEnv, seed: int) -> None:
    """Env i gets `seed + i`. If `seed` fits a 32-bit signed int, then so do all of those."""
    envs.seed(fitting_seed(seed, envs.num_envs) if seed < SEED_LIMIT else seed)


def _is_monitor(wrapper: Listed) -> bool:
    return wrapper.is_a(Monitor) or wrapper.make is VecMonitor


def _applies(wrapper: Listed, folder: Path | None) -> bool:
    """Not if it would score episodes a second time, or has nowhere to write."""
    scores = _is_monitor(wrapper) or (
        wrapper.make is RecordEpisodeStatistics
        and wrapper.arguments.get("stats_key", "episode") == "episode"
    )
    return not scores and (folder is not None or not wrapper.paths)


def _skips_frames(wrapper: Listed) -> bool:
    skips = wrapper.is_a(AtariWrapper, AtariPreprocessing, MaxAndSkipEnv)
    return skips and wrapper.arguments.get("frame_skip") != 1


def _has_time_limit(env: gym.Env) -> bool:
    limits = getattr(env.spec, "kwargs", None) or {}
    return bool(
        getattr(env.spec, "max_episode_steps", None) or limits.get("max_num_frames_per_episode")
    )


def _check_spaces(env: gym.Env) -> None:
    for role, space in {"observation": env.observation_space, "action": env.action_space}.items():
        for path, part in leaves(space):
            if not isinstance(part, _ARRAYS):
                raise ValueError(
                    f"the env's {role}{''.join(f'[{key!r}]' for key in path)} is a "
                    f"{type(part).__name__} space, which no policy can take. Set an env_wrapper "
                    "that drops it or turns it into numbers"
                )
