"""Add an algorithm: advantage-weighted regression (Peng et al., 2019), on fresh rollouts.

It takes one loss and one small class. Tracing, callbacks, logging and saving come with the base.
Writes awr.zip.
"""

from stable_baselines3.common.evaluation import evaluate_policy

from pg_plugins.objectives import PolicyLoss
from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.rollouts.minibatches import Minibatches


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
        self.temperature, self.n_epochs, self.batch_size = temperature, 5, 64
        n_steps, gamma, gae_lambda = 512, 0.99, 0.95
        options = {"normalize_advantage": True} | options
        super().__init__(policy, env, learning_rate, n_steps, gamma, gae_lambda, **options)

    def _loss(self):
        return AWRLoss, self._coefficients() | {"temperature": self.temperature}

    def _update(self, rollout):
        step, history = self._gradient_step(), []
        with step.updating(self.batch_size):
            for _ in range(self.n_epochs):
                for stats in Minibatches(step, rollout, self.batch_size):
                    history.append(stats)
                    step.apply()
        self._n_updates += 1
        self._record(history, {"loss_objective": "policy_loss", "value_error": "value_loss"})


model = AWR("MlpPolicy", "CartPole-v1", seed=0).learn(6_000)
model.save("awr")
print(model.fast_path)
print("mean return:", evaluate_policy(AWR.load("awr"), model.env, n_eval_episodes=5)[0])
