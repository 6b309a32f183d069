"""Natural-gradient steps on an actor, with and without a line search."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.modules import set_recurrent_mode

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
from pg_plugins.optim.averaging import WHOLE, Share
from pg_plugins.optim.batches import Arrays, WeightedBatches, as_arrays, as_tensordict
from pg_plugins.optim.gradient import split_like
from pg_plugins.tracing import Traced, threads_for

Keys = Sequence[NestedKey]


class NaturalGradientStep:
    """``theta += sqrt(2 eps / g'x) x``, where ``(F + damping I) x = g`` (Kakade, 2001).

    ``g`` descends every term of the loss but the critic's. Only the trainable parameters on which
    the action distribution depends move. A zero gradient or bad curvature takes no step. Dropout is
    off and batch statistics are fixed meanwhile, so that the KL measures the step alone.

    Args:
        loss_module: Usually a :class:`pg_plugins.objectives.TRPOLoss`.
        max_kl: ``eps``, the bound on ``KL(pi_old || pi)``, as a mean over steps and agents.
        cg_max_steps: The most Fisher-vector products to spend on ``x``.
        cg_damping: What is added to the Fisher matrix's diagonal.
        trace: ``False`` runs everything through plain torch.
        ignored: See :class:`pg_plugins.tracing.Traced`.
    """

    def __init__(
        self,
        loss_module: PolicyLoss,
        *,
        max_kl: float = 0.01,
        cg_max_steps: int = 15,
        cg_damping: float = 0.1,
        trace: bool = True,
        ignored: Collection[str] = (),
    ) -> None:
        if not (max_kl > 0 and cg_max_steps > 0 and cg_damping >= 0):
            raise ValueError(
                "Expected max_kl > 0, cg_max_steps > 0 and cg_damping >= 0, "
                f"got {max_kl}, {cg_max_steps} and {cg_damping}."
            )
        self.loss_module, self.max_kl = loss_module, max_kl
        self.cg_max_steps, self.cg_damping = cg_max_steps, cg_damping
        self._weights: list[Tensor] = []
        self._trace = trace
        self._guard = self._latest = Traced(
            tuple,
            [loss_module, self._weights],
            gradients=True,
            ignored=ignored,
            device=loss_module.entropy_coeff.device,
            enabled=trace,
        )

    def __call__(self, batch: TensorDictBase, share: Share = WHOLE) -> dict[str, float]:
        """Update the actor. With a ``share``, other ranks hold the rest of the batch.

        Returns the ``"objective"`` and ``"kl"`` reached, whether it ``"stepped"``, and the
        ``"entropy"`` and ``"grad_norm"`` from before the step.
        """
        with self._stepping(batch.numel()):
            batch = self.loss_module.with_advantage(batch)
            return self._step([(1.0, as_arrays(batch))], batch.ndim, share)

    def over_pieces(self, pieces: WeightedBatches, share: Share = WHOLE) -> dict[str, float]:
        """The same step, for a weighted mean over batches. Each pass goes through them afresh."""
        with self._stepping(len(next(iter(_first(pieces).values())))):
            return self._step(pieces, 1, share)

    @property
    def status(self) -> dict[str, str]:
        """The path that the latest Fisher-vector product took, and why."""
        return {"natural gradient": self._latest.status}

    @property
    def weights(self) -> list[Tensor]:
        """The parameters on which the distribution depended at the latest step."""
        return self._weights

    def _fractions(self) -> Iterable[float]:
        """The parts of the full step to try, in order."""
        return [1.0]

    def _accepts(self, gain: float, kl: float) -> bool:
        return math.isfinite(gain + kl)

    @contextmanager
    def _stepping(self, batch_size: int) -> Iterator[None]:
        size = sum(weight.numel() for weight in self.loss_module.actor_network.parameters())
        threads = threads_for(size * batch_size, self._trace)
        with torch.enable_grad(), threads, _evaluating(self.loss_module):
            yield

    def _step(self, pieces: WeightedBatches, batch_dims: int, own: Share) -> dict[str, float]:
        first = _first(pieces)
        self._find_weights(first, batch_dims)
        start, measure = (
            self._guard.alongside(function, tuple(first), batch_dims)
            for function in (self._start, self._measure)
        )
        olds, numbers, gradient = [], np.zeros(2), np.float32(0)
        for share, piece in pieces:
            value, entropy, old, slope = start.unchecked(*piece.values())
            olds.append(old)
            numbers += share * float(value), share * float(entropy)
            gradient = gradient + share * slope
        (objective, entropy), gradient = own.mean(numbers).tolist(), own.mean(gradient)
        if not math.isfinite(objective):
            raise NotFinite(f"The policy's objective is {objective}. No step was taken.")
        result = {"objective": objective, "kl": 0.0, "stepped": 0.0, "entropy": entropy}
        result["grad_norm"] = torch.from_numpy(gradient).norm().item()
        if not self._weights:
            return result

        product = self._product(pieces, first, batch_dims, len(olds))
        slope = torch.from_numpy(gradient)
        step = own.solved(
            partial(natural_step, slope, max_kl=self.max_kl, max_steps=self.cg_max_steps),
            lambda v: torch.from_numpy(product(v.numpy())) + self.cg_damping * v,
            like=slope,
        )

        def measured() -> Any:
            try:
                found: Any = sum(
                    share * np.array(measure.unchecked(old, *piece.values()))
                    for old, (share, piece) in zip(olds, pieces, strict=True)
                )
            except ValueError:  # so long a step that the distribution is invalid
                found = [math.nan, math.nan]
            return own.mean(np.array(found, dtype=np.float64))

        return result if step is None else self._search(step, result, measured)

    def _find_weights(self, batch: Arrays, batch_dims: int) -> None:
        sample = as_tensordict(batch, [x[:1] for x in batch.values()], batch_dims)
        actor = self.loss_module.actor_network
        self._weights[:] = reached_by(self._distribution(sample)[1], list(actor.parameters()))
        self._guard.check()

    def _product(
        self, pieces: WeightedBatches, first: Arrays, batch_dims: int, count: int
    ) -> Callable[[np.ndarray], Any]:
        """``v -> F v``. A single batch's activations are computed once, and kept."""
        function = self._fisher if count == 1 else self._fisher_times
        fisher = self._latest = self._guard.alongside(function, tuple(first), batch_dims)
        if count == 1:
            staged = fisher.staged(*first.values())
            return lambda v: staged(v)[0]
        return lambda v: sum(
            share * fisher.unchecked(v, *piece.values())[0] for share, piece in pieces
        )

    @torch.no_grad()
    def _search(
        self, step: Tensor, before: dict[str, float], measure: Callable[[], list[Any]]
    ) -> dict[str, float]:
        start = torch.cat([weight.reshape(-1) for weight in self._weights])
        accepted = False
        try:
            for fraction in self._fractions():
                _assign(self._weights, start + fraction * step.to(start.device))
                objective, kl = map(float, measure())
                if accepted := self._accepts(objective - before["objective"], kl):
                    return before | {"objective": objective, "kl": kl, "stepped": 1.0}
        finally:
            if not accepted:
                _assign(self._weights, start)
        return before

    def _start(self, keys: Keys, batch_dims: int, *tensors: Tensor) -> list[Tensor]:
        """The objective, the entropy, the distribution's parameters and the gradient."""
        batch = as_tensordict(keys, tensors, batch_dims)
        objective = _objective(terms := self.loss_module(batch))
        gradient = flat_gradient(objective, self._weights) if self._weights else torch.zeros(0)
        entropy = terms.get("entropy", torch.full_like(objective, math.nan))
        return [objective, entropy, self._distribution(batch)[1], gradient]

    def _fisher(self, keys: Keys, batch_dims: int, *tensors: Tensor) -> Callable[[Tensor], Any]:
        batch = as_tensordict(keys, tensors, batch_dims)
        like, outputs = self._distribution(batch)
        mean_kl = partial(self._mean_kl, batch, like, outputs.detach())
        product = fisher_product(outputs, mean_kl, self._weights)
        return lambda v: [product(v)]

    def _fisher_times(self, keys: Keys, batch_dims: int, v: Tensor, *tensors: Tensor) -> Any:
        return self._fisher(keys, batch_dims, *tensors)(v)

    @torch.no_grad()
    def _measure(self, keys: Keys, batch_dims: int, old: Tensor, *tensors: Tensor) -> list[Tensor]:
        batch = as_tensordict(keys, tensors, batch_dims)
        like, new = self._distribution(batch)
        return [_objective(self.loss_module(batch)), self._mean_kl(batch, like, old, new)]

    def _distribution(self, batch: TensorDictBase) -> tuple[Distribution, Tensor]:
        with set_recurrent_mode(True):  # as in the loss
            distribution = self.loss_module.actor_network.get_dist(batch.copy())
        return distribution, parameters(distribution, self.loss_module.decision_shape(batch))

    def _mean_kl(
        self, batch: TensorDictBase, like: Distribution, old: Tensor, new: Tensor
    ) -> Tensor:
        return masked_mean(kl_divergence(like, old, new), self.loss_module.mask(batch))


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

    def _accepts(self, gain: float, kl: float) -> bool:
        return super()._accepts(gain, kl) and gain > 0 and kl < self.max_kl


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


def _objective(terms: Any) -> Tensor:
    losses = [x for name, x in terms.items() if name.startswith("loss_") and name != "loss_critic"]
    return -torch.stack(losses).sum()


def _first(pieces: WeightedBatches) -> Arrays:
    return next(iter(pieces))[1]


def _assign(weights: list[Tensor], vector: Tensor) -> None:
    for weight, part in zip(weights, split_like(vector, weights), strict=True):
        weight.copy_(part)
