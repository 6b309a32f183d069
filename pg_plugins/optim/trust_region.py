"""Natural-gradient steps on an actor, with and without a line search."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from pg_plugins.functional.distributions import kl_divergence, parameters
from pg_plugins.functional.errors import NotFinite
from pg_plugins.functional.natural_gradient import (
    fisher_product,
    flat_gradient,
    natural_step,
    reached_by,
)
from pg_plugins.functional.surrogates import masked_mean
from pg_plugins.objectives import PolicyLoss
from pg_plugins.optim.flat import views
from pg_plugins.tracing import threads_for


class NaturalGradientStep:
    """``theta += sqrt(2 eps / g'x) x``, where ``(F + damping I) x = g`` (Kakade, 2001).

    ``g`` descends every term of the loss but the critic's. Only the trainable parameters on which
    the action distribution depends move. A zero gradient or bad curvature takes no step. Dropout is
    off and batch statistics are fixed meanwhile, so that the KL measures the step alone.

    Args:
        loss_module: Usually a :class:`pg_plugins.objectives.TRPOLoss`.
        max_kl: ``eps``, the bound on the batch's mean ``KL(pi_old || pi)``.
        cg_max_steps: The most Fisher-vector products to spend on ``x``.
        cg_damping: What is added to the Fisher matrix's diagonal.
    """

    def __init__(
        self,
        loss_module: PolicyLoss,
        *,
        max_kl: float = 0.01,
        cg_max_steps: int = 15,
        cg_damping: float = 0.1,
    ) -> None:
        if not (max_kl > 0 and cg_max_steps > 0 and cg_damping >= 0):
            raise ValueError(
                "Expected max_kl > 0, cg_max_steps > 0 and cg_damping >= 0, "
                f"got {max_kl}, {cg_max_steps} and {cg_damping}."
            )
        self.loss_module, self.max_kl = loss_module, max_kl
        self.cg_max_steps, self.cg_damping = cg_max_steps, cg_damping

    def __call__(self, batch: TensorDictBase) -> dict[str, float]:
        """Update the actor. Returns the ``"objective"`` and ``"kl"`` reached, and ``"stepped"``."""
        size = sum(weight.numel() for weight in self.loss_module.actor_network.parameters())
        with torch.enable_grad(), threads_for(size * batch.numel()), _evaluating(self.loss_module):
            return self._step(self.loss_module.with_advantage(batch))

    def _fractions(self) -> Iterable[float]:
        """The parts of the full step to try, in order."""
        return [1.0]

    def _accepts(self, gain: Tensor, kl: Tensor) -> bool:
        return bool(gain.isfinite() and kl.isfinite())

    def _step(self, batch: TensorDictBase) -> dict[str, float]:
        actor, mask = self.loss_module.actor_network, self.loss_module.mask(batch)
        old = actor.get_dist(batch.copy())
        outputs = parameters(old, batch.shape)
        weights = reached_by(outputs, list(actor.parameters()))
        objective = self._objective(batch)
        if not objective.isfinite():
            raise NotFinite(f"The policy's objective is {objective.item()}. No step was taken.")

        def mean_kl(new: Tensor) -> Tensor:
            return masked_mean(kl_divergence(old, outputs.detach(), new), mask)

        def measure() -> tuple[Tensor, Tensor]:
            new = parameters(actor.get_dist(batch.copy()), batch.shape)
            return self._objective(batch) - objective, mean_kl(new)

        step, (gain, kl, stepped) = None, (0.0, 0.0, 0.0)
        if weights:
            fisher = fisher_product(outputs, mean_kl, weights)
            damped = partial(_damped, fisher, self.cg_damping)
            gradient = flat_gradient(objective, weights)
            step = natural_step(gradient, damped, self.max_kl, self.cg_max_steps)
        if step is not None:
            gain, kl, stepped = self._search(weights, step, measure)
        return {"objective": objective.item() + gain, "kl": kl, "stepped": stepped}

    @torch.no_grad()
    def _search(
        self, weights: list[Tensor], step: Tensor, measure: Callable[[], tuple[Tensor, Tensor]]
    ) -> tuple[float, float, float]:
        start = torch.cat([weight.reshape(-1) for weight in weights])
        accepted = False
        try:
            for fraction in self._fractions():
                _assign(weights, start + fraction * step)
                try:
                    gain, kl = measure()
                except ValueError:  # so long a step that the distribution is invalid
                    continue
                if accepted := self._accepts(gain, kl):
                    return gain.item(), kl.item(), 1.0
        finally:
            if not accepted:
                _assign(weights, start)
        return 0.0, 0.0, 0.0

    def _objective(self, batch: TensorDictBase) -> Tensor:
        terms = self.loss_module(batch).items()
        losses = [x for name, x in terms if name.startswith("loss_") and name != "loss_critic"]
        return -torch.stack(losses).sum()


class TrustRegionStep(NaturalGradientStep):
    """A natural-gradient step, shortened until it gains and keeps the KL bound.

    If no length does, the actor stays as it was (Schulman et al., 2015).

    Args:
        shrinking_factor: What each retry multiplies the step by.
        max_tries: How many lengths to try.
    """

    def __init__(
        self,
        loss_module: PolicyLoss,
        *,
        shrinking_factor: float = 0.8,
        max_tries: int = 10,
        **options: Any,
    ) -> None:
        super().__init__(loss_module, **options)
        if not (0 < shrinking_factor <= 1 and max_tries > 0):
            raise ValueError(
                "Expected 0 < shrinking_factor <= 1 and max_tries > 0, "
                f"got {shrinking_factor} and {max_tries}."
            )
        self.shrinking_factor, self.max_tries = shrinking_factor, max_tries

    def _fractions(self) -> Iterable[float]:
        return (self.shrinking_factor**n for n in range(self.max_tries))

    def _accepts(self, gain: Tensor, kl: Tensor) -> bool:
        return super()._accepts(gain, kl) and bool(gain > 0 and kl < self.max_kl)


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def _damped(product: Callable[[Tensor], Tensor], damping: float, v: Tensor) -> Tensor:
    return product(v) + damping * v


def _assign(weights: list[Tensor], vector: Tensor) -> None:
    for weight, part in zip(weights, views(vector, weights), strict=True):
        weight.copy_(part)
