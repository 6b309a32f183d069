"""The preset files, and which of them suits an env."""

import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import parse_env_id
from gymnasium.vector import VectorEnv
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from pg_plugins.presets.atari import atari_settings
from pg_plugins.runs.atari import is_atari
from pg_plugins.runs.settings import read_config
from pg_plugins.sb3.envs import as_vec_env, is_single
from pg_plugins.sb3.envs.parallel import ParallelVecEnv
from pg_plugins.sb3.envs.structure import has_box, leaves

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class EnvSummary:
    """The facts about an env on which the choice of a preset depends."""

    env_id: str | None
    observations: spaces.Space
    actions: spaces.Space

    @classmethod
    def of(cls, env: Any) -> EnvSummary:
        spaced = env if is_single(env) else as_vec_env(env)
        return cls(_id_of(env), spaced.observation_space, spaced.action_space)


@dataclass(frozen=True)
class PresetChoice:
    name: str | None  # None where the algorithm's defaults apply.
    data: dict[str, Any]
    note: str


def file_of(algo: str, env_id: str) -> Path:
    return FOLDER / f"{algo}-{parse_env_id(env_id)[1].lower()}.yaml"


def find_preset(algo: str, summary: EnvSummary) -> PresetChoice:
    """The env's own preset, or else Atari's, or the general one for its actions, or nothing."""
    if is_image_space(summary.observations) and summary.env_id and is_atari(summary.env_id):
        note = "Using the usual wrappers and settings for Atari"
        return PresetChoice(f"{algo}-atari", atari_settings(algo), note)
    return _own(algo, summary) or general(algo, summary)


def general(algo: str, summary: EnvSummary) -> PresetChoice:
    file = FOLDER / f"{algo}-{'continuous' if has_box(summary.actions) else 'discrete'}.yaml"
    # Rates and rollouts that suit a small MLP can ruin a convolutional network, or fill the memory.
    if file.exists() and not any(is_image_space(part) for _, part in leaves(summary.observations)):
        return PresetChoice(file.stem, read_config(file), f"Using the general preset {file.stem}")
    note = f"No preset for {algo} suits this env: using the algorithm's defaults"
    return PresetChoice(None, {}, note)


def _own(algo: str, summary: EnvSummary) -> PresetChoice | None:
    if summary.env_id is None or not (file := file_of(algo, summary.env_id)).exists():
        return None
    data = read_config(file)
    tuned_on = data.get("env")
    if tuned_on is None or parse_env_id(tuned_on)[:2] != parse_env_id(summary.env_id)[:2]:
        return None
    # Arguments and wrappers can change the task, so compare the spaces as well as the id.
    try:
        with closing(gym.make(tuned_on)) as original:
            if _shapes(EnvSummary.of(original)) != _shapes(summary):
                return None
    except gym.error.Error:  # This Gymnasium lacks that version, or its simulator.
        return None
    return PresetChoice(file.stem, data, f"Using the preset {file.stem}, tuned on {tuned_on}")


def _shapes(env: EnvSummary) -> list[tuple[Any, ...]]:
    return [(type(s), s.shape, getattr(s, "n", None)) for s in (env.observations, env.actions)]


def _id_of(env: Any) -> str | None:
    if isinstance(env, gym.Env | VectorEnv):
        return getattr(env.unwrapped.spec, "id", None)
    singles = DummyVecEnv | SubprocVecEnv | ParallelVecEnv
    if isinstance(env, VecEnv) and isinstance(env.unwrapped, singles):
        # A subprocess may be unable to send the spec, but an env's text ends with "<id>>".
        found = re.search(r"<\w+<([\w/.:-]+)>>", env.env_method("__str__", indices=0)[0])
        return found[1] if found else None
    return None
