"""What REINFORCE, actor-critic and A2C share: one policy-gradient step on each rollout."""

from pg_plugins.objectives import PolicyGradientLoss
from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.parts import Recipe
from pg_plugins.sb3.rollouts.minibatches import Minibatches
from pg_plugins.sb3.rollouts.rollout import Rollout

_LOGGED_AS = {
    "entropy": "entropy_loss",
    "loss_objective": "policy_loss",
    "value_error": "value_loss",
    "loss": None,
}


class OneStep(Algorithm):
    def _loss(self) -> Recipe:
        return PolicyGradientLoss, self._coefficients()

    def _update(self, rollout: Rollout) -> None:
        step, history = self._gradient_step(), []
        with step.updating(rollout.buffer.rewards.size):
            for stats in Minibatches(step, rollout, batch_size=None):
                history.append(stats)
                step.apply()
        self._n_updates += 1
        self._record(history, _LOGGED_AS)
