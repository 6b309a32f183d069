"""PPO on CartPole in a hand-built TorchRL loop, with no Stable-Baselines3 object.

`Learner` runs the epochs and minibatches. Its `GradientStep` replaces backward, the norm clip and
the optimiser's step, and traces them.
"""

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, InitTracker
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator

from pg_plugins.estimators import GAE
from pg_plugins.objectives import PPOClipLoss
from pg_plugins.optim import GradientStep
from pg_plugins.training import Learner

FRAMES = 256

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
learner = Learner(step)

collector = Collector(env, actor, frames_per_batch=FRAMES, total_frames=5 * FRAMES)
for rollout in collector:
    stats = learner.update(estimator(rollout), n_epochs=8, batch_size=64)
    episodes = rollout["next", "done"].sum().clamp(min=1)
    print(f"steps per episode: {FRAMES / episodes:5.1f}, KL: {stats['kl_approx']:.4f}")
collector.shutdown()
print(learner.status)
