"""REINFORCE with a learned baseline, from start to finish. Writes reinforce.zip.

Each update plays whole episodes, moves the policy along the mean over episodes of
sum_t (G_t - V(s_t)) grad log pi(a_t|s_t), and fits V to the rewards-to-go G_t.
"""

import gymnasium as gym
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from pg_plugins import REINFORCE

model = REINFORCE(
    "MlpPolicy",
    "CartPole-v1",
    learning_rate=5e-3,
    critic_learning_rate=1e-2,
    n_episodes=4,
    weights="reward_to_go",
    baseline="value",
    seed=0,
)

for _ in range(3):
    model.learn(3_000, reset_num_timesteps=False)
    returns = [episode["r"] for episode in model.ep_info_buffer][-12:]
    print(f"{model.num_timesteps:6} steps: mean return {sum(returns) / len(returns):5.1f}")

model.save("reinforce")
model = REINFORCE.load("reinforce")

env = Monitor(gym.make("CartPole-v1"))
start, _ = env.reset(seed=0)
print(f"the baseline of a start state: {model.critic(torch.tensor(start)[None]).item():.1f}")
print(f"mean return of the loaded model: {evaluate_policy(model, env, n_eval_episodes=5)[0]:.1f}")
