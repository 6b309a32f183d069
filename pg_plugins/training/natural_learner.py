"""The update of NPG and TRPO."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from pg_plugins.optim import GradientStep, NaturalGradientStep
from pg_plugins.optim.averaging import WHOLE
from pg_plugins.optim.backup import Backup
from pg_plugins.optim.batches import as_tensordict
from pg_plugins.training.batching import take
from pg_plugins.training.learner import Learner, Statistics
from pg_plugins.training.rollout import Rollout
from pg_plugins.training.sequences import Sequences
from pg_plugins.training.sharing import shared


class NaturalLearner(Learner):
    """Takes one natural-gradient step of the actor, and then fits the critic in epochs.

    The critic's steps leave alone every weight that the actor uses.

    Args:
        actor_step: Is taken on the whole rollout.
        critic_step: Is taken on each minibatch. Give it ``terms=["loss_critic"]``.
        is_row_wise: See :class:`Learner`.
    """

    def __init__(
        self,
        actor_step: NaturalGradientStep,
        critic_step: GradientStep,
        is_row_wise: Callable[[nn.Module], bool] = lambda loss: False,
    ) -> None:
        super().__init__(critic_step, is_row_wise)
        self.actor_step = actor_step

    @property
    def status(self) -> dict[str, str]:
        """The path that each stage of the latest update took, and why."""
        has_critic = self.actor_step.loss_module.critic_network is not None
        return self.actor_step.status | (self.step.status if has_critic else {})

    def update(
        self,
        rollout: Any,
        n_epochs: int = 1,
        batch_size: int | None = None,
        *,
        sub_sampling_factor: int = 1,
        **options: Any,
    ) -> Statistics:
        """As :meth:`Learner.update`. The actor's step uses one row in ``sub_sampling_factor``."""
        rollout, loss = self._checked(rollout, n_epochs, batch_size), self.actor_step.loss_module
        backup = Backup([x for x in loss.parameters() if not nn.parameter.is_lazy(x)], [])
        actor_stats = self._step_actor(rollout, sub_sampling_factor)
        statistics = Statistics([], stopped_early=False)
        if loss.critic_network is not None:
            self.step.held[:] = self.actor_step.weights
            try:
                statistics = super().update(rollout, n_epochs, batch_size, **options)
            except ValueError:
                backup.restore()  # The critic's steps have been undone, and the actor's goes too.
                raise
        statistics.update(actor_stats)
        return statistics

    def _step_actor(self, rollout: Rollout, factor: int) -> dict[str, float]:
        if isinstance(rollout, Sequences):
            data = next(rollout.own_minibatches(-(-rollout.size // factor)))
            return self.actor_step(as_tensordict(data, data.values(), 2).to(self.step.device))
        data, rows = rollout.masked_rows(), np.arange(rollout.size)
        if factor > 1:
            rows = np.random.permutation(rollout.size)[::factor]
        counted, share = rollout.counted(rows), WHOLE
        if self.ranks.size > 1:
            (share,), data = shared(self.ranks, self.actor_step.loss_module, data, [counted])
        if pieces := self._split(rollout, data, counted):
            return self.actor_step.over_pieces(pieces, share)
        if factor > 1 or not rollout.is_private:  # Other code gets a copy, as it may write to it.
            data = take(data, rows)
        return self.actor_step(as_tensordict(data, data.values()).to(self.step.device), share)
