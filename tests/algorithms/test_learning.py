from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from pg_plugins import PPO


def test_ppo_solves_cartpole_at_its_defaults():
    model = PPO("MlpPolicy", "CartPole-v1", seed=0).learn(100_000)
    score, _ = evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=1), 10)
    assert score >= 475
    assert set(model.fast_path.values()) == {"traced", "fused"}
