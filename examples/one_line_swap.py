"""An ordinary Stable-Baselines3 script. Only its first import has changed."""

from pg_plugins import PPO  # was: from stable_baselines3 import PPO

# isort: split
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

model = PPO("MlpPolicy", "CartPole-v1", seed=0).learn(50_000, progress_bar=True)
model.save("ppo_cartpole")

model = PPO.load("ppo_cartpole")
mean, std = evaluate_policy(model, make_vec_env("CartPole-v1", seed=1))
print(f"Return over 10 episodes: {mean:.0f} ± {std:.0f}")
