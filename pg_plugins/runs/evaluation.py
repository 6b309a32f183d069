"""Scoring a saved model on an env of its own."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gymnasium import Env
from gymnasium.wrappers import TimeLimit

from pg_plugins.evaluation import evaluate_policy
from pg_plugins.runs.envs import make_env, vectorized
from pg_plugins.runs.models import load_model
from pg_plugins.runs.settings import EVALUATION_EPISODES, EVALUATION_SEED, Settings
from pg_plugins.runs.video import FirstEpisodeVideo

# For envs with no time limit, where a deterministic policy may go round in circles for ever.
MAX_EPISODE_STEPS = 30_000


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
            details += f", cut at {MAX_EPISODE_STEPS:,} steps: {self.cut_episodes}"
        return f"Mean return {self.mean_return:.2f} +/- {self.std_return:.2f} ({details})"


def with_time_limit(env: Env) -> Env:
    """The env itself if it has a time limit, or else the env under one."""
    has_limit = getattr(env.spec, "max_episode_steps", None)
    return env if has_limit else TimeLimit(env, MAX_EPISODE_STEPS)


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
    """Play whole episodes with the model at `path`, on the env that `settings` describe."""
    env: Env
    if video:
        env = FirstEpisodeVideo(make_env(settings, render_mode="rgb_array"), video)
    else:
        env = make_env(settings)
    played = with_time_limit(env)
    with closing(vectorized([played])) as vec_env:
        model = load_model(path, settings, vec_env, trust)
        model.set_random_seed(seed)
        returns, lengths = np.array(
            evaluate_policy(model, vec_env, episodes, deterministic, return_episode_rewards=True)
        )
    cut = 0 if played is env else int((lengths == MAX_EPISODE_STEPS).sum())
    return Score(float(returns.mean()), float(returns.std()), float(lengths.mean()), episodes, cut)
