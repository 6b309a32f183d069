"""Baselines estimated from the batch itself, without biasing the policy gradient.

A step's baseline uses only the other episodes, and its own state and time. So it is independent
of its own action, as long as the number of episodes was fixed before they were sampled.

Every tensor is ``[T, rows, *features]``. A row may hold many episodes. Rows are pooled, and each
feature (an agent, say) has a baseline of its own.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from pg_plugins.functional.returns import episode_starts, episode_step, forward_scan, reverse_scan
from pg_plugins.functional.shapes import require_same_shape

GRADIENT_BUDGET = 2**22  # how many entries of per-sample gradients exist at once
MAX_SAMPLES_AT_ONCE = 1024
_PRIME = 2**31 - 1


def time_baseline(returns: Tensor, weight: Tensor, done: Tensor) -> Tensor:
    """``b_t = sum_j w_jt G_jt / sum_j w_jt``, over the other episodes ``j`` at the same ``t``.

    Where they have no weight, such as after they have all ended, the previous step's baseline
    carries on. An episode alone in its batch gets 0.
    """
    require_same_shape(returns=returns, weight=weight, done=done)
    mean, count = mean_of_others(returns, weight, episode_step(done))
    return forward_scan(mean, ((count == 0) & ~episode_starts(done)).to(mean.dtype))


def optimal_baseline(returns: Tensor, score_norm: Tensor, done: Tensor, state: Tensor) -> Tensor:
    """Estimates ``b*(s, t) = E[w G | s, t] / E[w | s, t]``, with ``w = |grad log pi(a|s)|^2``.

    ``state`` holds equal 32-bit integers for equal states. The estimate over all states at time
    ``t`` counts as one more sample, so it takes over where a state is rare or never repeats.
    """
    require_same_shape(returns=returns, score_norm=score_norm, done=done, state=state)
    pooled = time_baseline(returns, score_norm, done)
    local, count = mean_of_others(returns, score_norm, episode_step(done) * 2**32 + state)
    return (count * local + pooled) / (count + 1)


def mean_of_others(x: Tensor, weight: Tensor, group: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean of ``x`` over the rest of each step's group, or else 0, and their number.

    Steps of zero weight are not counted.
    """
    terms = torch.stack([weight * x, weight, (weight > 0).to(x.dtype)], dim=-1)
    sums = _sum_of_others(terms.flatten(0, 1), group.flatten(0, 1).unsqueeze(-1))
    weighted, total, count = sums.reshape(terms.shape).unbind(-1)
    return weighted / torch.where(count > 0, total, 1.0), count


def fingerprint(parts: Iterable[Tensor]) -> Tensor:
    """A 31-bit hash of each row of some ``[..., features]`` tensors, by its value in float32."""
    code = torch.tensor(0)
    for part in parts:
        for columns in part.split(256, dim=-1):  # images would be large as 64-bit integers
            bits = columns.float().view(torch.int32).long()
            factors = [pow(48271, i + 1, _PRIME) for i in range(columns.shape[-1])]
            terms = bits * torch.tensor(factors, device=bits.device) % _PRIME
            code = (code * 16807 + terms.sum(-1)) % _PRIME
    return code


def squared_score_norms(
    module: nn.Module, log_prob: Callable[..., Tensor], *inputs: Tensor
) -> Tensor:
    """``|grad log pi(a_i|s_i)|^2`` for each row ``i`` of ``inputs``, in bounded memory.

    ``log_prob(*inputs)`` gives a batch's log-probabilities by calling ``module``, whose trainable
    parameters the gradient is taken over.
    """
    caller = _Caller(module, log_prob)
    params: dict[str, Tensor] = {
        name: p for name, p in caller.named_parameters() if p.requires_grad
    }
    if not params:
        raise ValueError("The policy has no trainable parameter, so it has no score.")

    def one_log_prob(params: dict[str, Tensor], *row: Tensor) -> Tensor:
        return caller.call_with(params, *(x[None] for x in row)).sum()

    def together(*rows: Tensor) -> Tensor:
        # Each row has its own view of the parameters, so one backward pass keeps the rows apart.
        own = {name: p.expand(len(rows[0]), *p.shape) for name, p in params.items()}
        return _squared_norms(torch.vmap(one_log_prob, randomness="different")(own, *rows), own)

    def alone(*row: Tensor) -> Tensor:
        return _squared_norms(one_log_prob(params, *row), params)

    size = sum(p.numel() for p in params.values())
    at_once = min(max(GRADIENT_BUDGET // size, 1), MAX_SAMPLES_AT_ONCE)
    with torch.enable_grad():
        try:
            norms = torch.cat(list(map(together, *(x.split(at_once) for x in inputs))))
        except RuntimeError:  # vmap refuses a GRU, or a branch on data
            norms = torch.stack(list(map(alone, *inputs)))
    with torch.no_grad():
        # A module that keeps its last output must not be left holding one of vmap's tensors.
        log_prob(*(x[:1] for x in inputs))
    return norms


def _squared_norms(log_probs: Tensor, params: dict[str, Tensor]) -> Tensor:
    scores = torch.autograd.grad(log_probs.sum(), list(params.values()), allow_unused=True)
    parts = [x.reshape(*log_probs.shape, -1).square().sum(-1) for x in scores if x is not None]
    return torch.stack(parts).sum(0)


class _Caller(nn.Module):
    """Lets `functional_call` swap a module's parameters around any function that uses it."""

    def __init__(self, module: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)

    def call_with(self, params: dict[str, Tensor], *inputs: Tensor) -> Tensor:
        # With `tie_weights`, torch swaps a shared submodule twice and restores the wrong tensors.
        names = {p: name for name, p in self.named_parameters() if name in params}
        slots = {
            slot: params[names[p]]
            for prefix, module in self.named_modules()
            for slot, p in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
            if p in names
        }
        return torch.func.functional_call(self, slots, inputs, tie_weights=False)


def _sum_of_others(x: Tensor, group: Tensor) -> Tensor:
    """For each row of ``x``, the sum of the other rows in its group.

    That is those before it plus those after it, once sorted. Subtracting a row from its group's
    total would lose the small ones, and score norms differ by many orders of magnitude.
    """
    group, order = group.sort(dim=0, stable=True)
    order = order.expand_as(x)
    x = x.gather(0, order)
    linked, zero = (group[1:] == group[:-1]).to(x.dtype), torch.zeros_like(x[:1])
    before = torch.cat([zero, forward_scan(linked * x[:-1], linked)])
    after = torch.cat([reverse_scan(linked * x[1:], linked), zero])
    return torch.zeros_like(x).scatter(0, order, before + after)
