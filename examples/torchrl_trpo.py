"""TRPO with k-step advantages on CartPole, in a hand-built TorchRL loop."""

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, InitTracker
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator

from pg_plugins.estimators import KStepTD
from pg_plugins.objectives import TRPOLoss
from pg_plugins.optim import GradientStep, TrustRegionStep

FRAMES, CRITIC_STEPS = 256, 20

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

estimator = KStepTD(gamma=0.98, k=20, value_network=critic)
loss = TRPOLoss(actor, critic, normalize_advantage=True)
actor_step = TrustRegionStep(loss, max_kl=0.02)
critic_step = GradientStep(loss, torch.optim.Adam(critic.parameters(), 0.02), terms=["loss_critic"])

collector = Collector(env, actor, frames_per_batch=FRAMES, total_frames=5 * FRAMES)
for rollout in collector:
    data = estimator(rollout).select(*loss.in_keys)
    stats = actor_step(data)
    for _ in range(CRITIC_STEPS):
        critic_step(data)
    episodes = rollout["next", "done"].sum().clamp(min=1)
    print(f"steps per episode: {FRAMES / episodes:5.1f}, KL: {stats['kl']:.4f}")
collector.shutdown()
