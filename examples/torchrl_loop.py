"""PPO on CartPole in a hand-built TorchRL loop, with no Stable-Baselines3 object.

`GradientStep` replaces backward, the norm clip and the optimiser's step, and traces them.
"""

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, InitTracker
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator

from pg_plugins.estimators import GAE
from pg_plugins.objectives import PPOClipLoss
from pg_plugins.optim import GradientStep

FRAMES, EPOCHS, MINIBATCH = 256, 8, 64

torch.manual_seed(0)
env = GymEnv("CartPole-v1").append_transform(InitTracker())
env.set_seed(0)

actor = ProbabilisticActor(
    TensorDictModule(MLP(4, 2, num_cells=[32]), ["observation"], ["logits"]),
    in_keys=["logits"],
    distribution_class=OneHotCategorical,
    return_log_prob=True,
)
critic = ValueOperator(MLP(4, 1, num_cells=[32]))

estimator = GAE(gamma=0.98, lmbda=0.9, value_network=critic)
loss = PPOClipLoss(actor, critic, normalize_advantage=True)
step = GradientStep(loss, torch.optim.Adam(loss.parameters(), lr=5e-3), max_grad_norm=0.5)

collector = Collector(env, actor, frames_per_batch=FRAMES, total_frames=5 * FRAMES)
for rollout in collector:
    data = estimator(rollout).select(*loss.in_keys)
    for _ in range(EPOCHS):
        for rows in torch.randperm(FRAMES).split(MINIBATCH):
            stats = step(data[rows])
    episodes = rollout["next", "done"].sum().clamp(min=1)
    print(f"steps per episode: {FRAMES / episodes:5.1f}, KL: {stats['kl_approx']:.4f}")
collector.shutdown()
print(step.status)
