"""Scoring a model on envs of its own."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from pg_plugins.evaluation import evaluate_policy
from pg_plugins.runs import envs
from pg_plugins.runs.models import load_model
from pg_plugins.runs.settings import EVALUATION_EPISODES, EVALUATION_SEED, Settings
from pg_plugins.runs.video import FirstEpisodeVideo


@dataclass(frozen=True)
class Score:
    mean_return: float
    std_return: float
    mean_length: float
    episodes: int
    cut_episodes: int

    def __str__(self) -> str:
        details = f"episodes: {self.episodes}, mean length: {self.mean_length:.1f}"
        if self.cut_episodes:
            details += f", cut at {envs.MAX_EPISODE_STEPS:,} steps: {self.cut_episodes}"
        return f"Mean return {self.mean_return:.2f} +/- {self.std_return:.2f} ({details})"


def play(
    model: Any,
    env: VecEnv,
    episodes: int,
    seed: int,
    deterministic: bool = True,
    on_step: Callable[..., None] | None = None,
) -> Score:
    """Play the whole episodes that `seed` gives. `on_step` is SB3's `evaluate_policy` callback."""
    envs.seed_envs(env, seed)
    played = evaluate_policy(
        model,
        env,
        episodes,
        deterministic,
        callback=on_step,
        return_episode_rewards=True,
        warn=False,
    )
    returns, lengths = np.array(played)
    cut = int((lengths == envs.MAX_EPISODE_STEPS).sum())
    return Score(float(returns.mean()), float(returns.std()), float(lengths.mean()), episodes, cut)


def evaluate(
    path: Path,
    settings: Settings,
    *,
    episodes: int = EVALUATION_EPISODES,
    seed: int = EVALUATION_SEED,
    deterministic: bool = True,
    video: Path | None = None,
    trust: bool = False,
) -> Score:
    """Score the model at `path`, on the env that `settings` describe."""
    rendering: dict[str, Any] = {"render_mode": "rgb_array"} if video else {}
    with closing(envs.make_envs(settings, 1, training=False, **rendering)) as made:
        model = load_model(path, settings, None, trust)
        env = _fitted(made, model, path)
        set_random_seed(seed)
        if not video:
            return play(model, env, episodes, seed, deterministic)
        with closing(FirstEpisodeVideo(env, video)) as recorded:
            return play(model, recorded, episodes, seed, deterministic)


def _fitted(env: VecEnv, model: Any, path: Path) -> VecEnv:
    """The env, if the model can play it. Its Boxes may have other bounds than in training."""
    actions = model._env_spaces[1] if model._env_spaces else model.action_space
    pairs = {
        "observation": (model.observation_space, model._wrap_env(env).observation_space),
        "action": (actions, env.action_space),
    }
    for role, (ours, theirs) in pairs.items():
        if _form(ours) != _form(theirs):
            raise ValueError(
                f"the {role} spaces do not match: {path} has {ours}, and the env has {theirs}"
            )
    if actions == env.action_space:
        return env
    return _ClippedActions(env)


def _form(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _form(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return [_form(part) for part in space]
    return space.shape if isinstance(space, spaces.Box) else space


class _ClippedActions(VecEnvWrapper):
    """A model keeps its actions within the bounds that it was trained with, and not the env's."""

    def reset(self) -> Any:
        return self.venv.reset()

    def step_async(self, actions: Any) -> None:
        self.venv.step_async(_clipped(actions, self.action_space))

    def step_wait(self) -> Any:
        return self.venv.step_wait()


def _clipped(actions: Any, space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _clipped(actions[key], part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_clipped, actions, space))
    return np.clip(actions, space.low, space.high) if isinstance(space, spaces.Box) else actions
