"""Hand your own TorchRL actor and critic to an algorithm, then learn, save, load and predict.

Writes own_actor_and_critic.zip.
"""

import gymnasium as gym
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Categorical
from torchrl.modules import ProbabilisticActor, ValueOperator

from pg_plugins import TRPO

torch.manual_seed(0)
logits = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
actor = ProbabilisticActor(
    TensorDictModule(logits, ["observation"], ["logits"]),
    in_keys=["logits"],
    distribution_class=Categorical,
)
critic = ValueOperator(nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)))

# Any of the algorithms will do here. The two modules are trained in place.
modules = {"actor": actor, "critic": critic}
model = TRPO("TorchRLPolicy", "CartPole-v1", n_steps=512, policy_kwargs=modules, seed=0)
model.learn(6_000)
model.save("own_actor_and_critic")

loaded = TRPO.load("own_actor_and_critic")
env = Monitor(gym.make("CartPole-v1"))
observation, _ = env.reset(seed=0)
print("first action:", loaded.predict(observation, deterministic=True)[0])
print("mean return:", evaluate_policy(loaded, env, n_eval_episodes=5)[0])
