"""PettingZoo envs, made into vector envs by SuperSuit."""

import io

import pytest
import stable_baselines3
import supersuit
from mpe2 import simple_spread_v4
from stable_baselines3.common.vec_env import VecMonitor

from pg_plugins import PPO
from tests.tasks import assert_same_weights

SETTINGS = {"n_steps": 8, "batch_size": 24, "n_epochs": 1, "policy_kwargs": {"net_arch": [8]}}


def games(base_class="stable_baselines3"):
    game = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env(max_cycles=5))
    return supersuit.concat_vec_envs_v1(game, 2, base_class=base_class)


@pytest.mark.parametrize("make", [games, lambda: VecMonitor(games()), lambda: games("gymnasium")])
@pytest.mark.filterwarnings("ignore:The `render_mode` attribute:UserWarning")  # of that VecMonitor
def test_a_seeded_run_is_sb3s_on_envs_that_were_seeded_by_hand(make):
    env = games()
    env.seed = lambda seed: None
    env.reset = lambda: env.venv.reset(seed=3)[0]
    expected = stable_baselines3.PPO("MlpPolicy", env, seed=3, **SETTINGS).learn(96)
    model = PPO("MlpPolicy", make(), seed=3, trace=False, **SETTINGS).learn(96)
    assert_same_weights(model, expected)


def test_a_seed_is_used_once_and_a_saved_model_goes_on():
    model = PPO("MlpPolicy", games(), seed=3, **SETTINGS)
    assert (model.env.reset() != model.env.reset()).any()
    model.learn(48).save(file := io.BytesIO())
    assert PPO.load(file, games()).learn(48, reset_num_timesteps=False).num_timesteps == 96
