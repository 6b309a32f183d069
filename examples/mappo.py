"""MAPPO on VMAS's navigation task, where three agents must each reach a goal without colliding.

Each agent acts on its own observation, and the critic sees them all. For TRPO's step, use the two
lines that are marked in place of those above them. It needs `pip install vmas`.
"""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import InitTracker, VmasEnv
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal

from pg_plugins import estimators, objectives, optim, training

SEED, AGENTS, ENVS, STEPS, ROLLOUTS = 0, 3, 128, 16, 15

torch.manual_seed(SEED)
env = VmasEnv("navigation", num_envs=ENVS, max_steps=80, n_agents=AGENTS, seed=SEED)
env = env.append_transform(InitTracker())
observation, parameters = ("agents", "observation"), [("agents", "loc"), ("agents", "scale")]
inputs = env.observation_spec[observation].shape[-1]
shape = {"n_agents": AGENTS, "share_params": True, "num_cells": [64, 64]}

body = MultiAgentMLP(inputs, 4, centralized=False, **shape)
actor = ProbabilisticActor(
    TensorDictModule(torch.nn.Sequential(body, NormalParamExtractor()), [observation], parameters),
    in_keys=parameters,
    out_keys=[env.action_key],
    distribution_class=TanhNormal,
    return_log_prob=True,
)
keys = {"reward": env.reward_key, "value": ("agents", "state_value")}
critic = TensorDictModule(
    MultiAgentMLP(inputs, 1, centralized=True, **shape), [observation], [keys["value"]]
)

estimator = estimators.GAE(gamma=0.95, lmbda=0.9, value_network=critic)
estimator.set_keys(**keys)
for_each_agent = {"normalize_advantage": True, "normalize_advantage_exclude_dims": [-2]}
loss = objectives.PPOClipLoss(actor, critic, **for_each_agent)
# TRPO: loss = objectives.TRPOLoss(actor, critic, **for_each_agent)
loss.set_keys(**keys)
step = optim.GradientStep(loss, torch.optim.Adam(loss.parameters(), 1e-3), max_grad_norm=1.0)
learner = training.Learner(step)
# TRPO: learner = training.NaturalLearner(optim.TrustRegionStep(loss, max_kl=0.03), step)

frames, rewards = ENVS * STEPS, []
collector = Collector(env, actor, frames_per_batch=frames, total_frames=ROLLOUTS * frames)
for rollout in collector:
    learner.update(estimator(rollout), n_epochs=8, batch_size=128)
    rewards.append(rollout["next", env.reward_key].mean().item())
    print(f"reward per step: {rewards[-1]:7.4f}")
collector.shutdown()
