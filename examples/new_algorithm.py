"""Add an algorithm: advantage-weighted regression (Peng et al., 2019), on fresh rollouts.

It takes one loss and one small class. Tracing, callbacks, logging and saving come with the base.
Writes awr.zip.
"""

from stable_baselines3.common.evaluation import evaluate_policy

from pg_plugins.objectives import PolicyLoss
from pg_plugins.sb3.base import Algorithm


class AWRLoss(PolicyLoss):
    """Imitate each action with the weight exp(A / temperature)."""

    def __init__(self, actor, critic, *, temperature, **options):
        super().__init__(actor, critic, **options)
        self.register_coefficient("temperature", temperature)

    def policy_terms(self, batch, log_prob, advantage):
        weight = (advantage / self.temperature).exp().clamp(max=20)
        return {"loss_objective": -weight * log_prob}


class AWR(Algorithm):
    def __init__(self, policy, env, learning_rate=1e-3, *, temperature=1.0, **options):
        self.temperature = temperature
        options = {"n_steps": 512, "normalize_advantage": True} | options
        super().__init__(policy, env, learning_rate, **options)

    def choose_loss(self):
        return AWRLoss, {"temperature": self.temperature}

    def learn_from(self, rollout, learner):
        return learner.update(rollout, n_epochs=5, batch_size=64)


model = AWR("MlpPolicy", "CartPole-v1", seed=0).learn(6_000)
model.save("awr")
print(model.fast_path)
print("mean return:", evaluate_policy(AWR.load("awr"), model.env, n_eval_episodes=5)[0])
