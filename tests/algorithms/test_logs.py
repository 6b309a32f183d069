"""Every algorithm logs the norm of its gradient and its entropy."""

import pytest
import torch

from pg_plugins import A2C, NPG, TRPO


@pytest.mark.parametrize("kind", [A2C, NPG, TRPO])
def test_the_logs_have_the_gradient_and_the_entropy_from_before_the_step(kind):
    settings = {"vf_coef": 0} if kind is A2C else {"batch_size": 16, "n_critic_updates": 0}
    settings |= {"n_steps": 16, "normalize_advantage": False, "seed": 0, "trace": False}
    before, model = (kind("MlpPolicy", "CartPole-v1", **settings) for _ in range(2))
    batch = next(model.learn(1).rollout_buffer.get())

    _, log_prob, entropy = before.policy.evaluate_actions(batch.observations, batch.actions.ravel())
    (batch.advantages * log_prob).mean().backward()
    gradient = torch.cat([x.grad.ravel() for x in before.policy.parameters() if x.grad is not None])
    logs = model.logger.name_to_value
    assert logs["train/grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-4)
    assert logs["train/entropy_loss"] == pytest.approx(-entropy.mean().item(), rel=1e-5)
