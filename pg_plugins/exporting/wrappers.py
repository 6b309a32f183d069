"""Which of an env's wrappers go into an exported file, and what to say of the others."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium import wrappers
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space

from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.envs.structure import leaves

_WRAPPERS = (gym.Wrapper, gym.vector.VectorWrapper, vec_env.VecEnvWrapper)
# These pass observations and actions on as they are.
_TRANSPARENT = (
    *(vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder, Monitor, ActionMasker),
    *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, gym.RewardWrapper),
    *(wrappers.RecordEpisodeStatistics, wrappers.RecordVideo, wrappers.NormalizeReward),
)


class Wrappers:
    """The file holds any `VecTransposeImage` and `VecNormalize` outside all other wrappers.

    Attributes:
        observation_space: That of the file's inputs.
        notes: Sentences on what the file lacks.
    """

    def __init__(self, model: Algorithm) -> None:
        self.observation_space = (model._env_spaces or [model.observation_space])[0]
        self._steps: list[Callable[[Any], Any]] = []
        lacking: list[str] = []
        for wrapper in _wrappers_of(model.env):
            if not lacking and (step := _observation_step(wrapper)):
                self._steps.insert(0, step)
                self.observation_space = wrapper.venv.observation_space
            elif not _is_transparent(wrapper):
                lacking.insert(0, type(wrapper).__name__)
        self.notes = list(_notes(model, lacking))

    def apply(self, observation: Any) -> Any:
        """From the file's input to what `predict` takes."""
        for step in self._steps:
            observation = step(observation)
        return observation


def _wrappers_of(env: Any) -> Iterator[Any]:
    """From the outermost in, as far as they are in this process."""
    while env is not None:
        if isinstance(env, _WRAPPERS):
            yield env
        inner = vars(env)
        env = inner.get("venv", inner.get("env", inner.get("envs", [None])[0]))


def _is_transparent(wrapper: Any) -> bool:
    """This library's own wrappers only score or record episodes."""
    return isinstance(wrapper, _TRANSPARENT) or type(wrapper).__module__.startswith("pg_plugins.")


def _observation_step(wrapper: Any) -> Callable[[Any], Any] | None:
    if isinstance(wrapper, vec_env.VecNormalize):
        return wrapper.normalize_obs
    if isinstance(wrapper, vec_env.VecTransposeImage):
        return wrapper.transpose_observations
    return None


def _has_statistics(normalizer: Any) -> bool:
    if normalizer is None or not normalizer.norm_obs:
        return normalizer is not None
    moments = normalizer.obs_rms
    return all(x.count >= 1 for x in (moments.values() if isinstance(moments, dict) else [moments]))


def _notes(model: Algorithm, lacking: list[str]) -> Iterator[str]:
    if lacking:
        yield (
            f"The file does not hold these env wrappers: {', '.join(lacking)}. Do to its "
            "observations and actions whatever they do."
        )
    if model._last_original_obs is not None and not _has_statistics(model.get_vec_normalize_env()):
        yield (
            "The model was trained under a VecNormalize, but neither it nor the file has those "
            "statistics. Load the model with the env that VecNormalize.load gives."
        )
    has_images = any(is_image_space(leaf) for _, leaf in leaves(model.observation_space))
    if has_images and model.env is None and model._env_spaces is None:
        yield (
            "The model has no env, so the file takes images with their channels first. Load the "
            "model with its env to get that env's layout."
        )
