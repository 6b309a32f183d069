"""Returns, TD targets and advantages of a rollout.

Every tensor is ``[T, *batch]``: time comes first. A rollout may hold many episodes. ``done`` is
true at an episode's last step, and ``terminated`` where that end is no mere truncation.
``next_value[t]`` is the value of the state that step ``t`` reached, before any reset.

Everything takes O(T) time, and branches on shapes alone, so it can be traced.
"""

from numbers import Integral

import torch
from torch import Tensor

from pg_plugins.functional.shapes import require_same_shape


def reverse_scan(term: Tensor, decay: Tensor) -> Tensor:
    """Solve ``y[t] = term[t] + decay[t] * y[t + 1]`` with ``y[T] = 0``.

    Steps are merged in pairs, which halves the problem: O(T) work in O(log T) operations. Nothing
    is divided or subtracted, so a zero in ``decay`` separates its two sides exactly.
    """
    steps = len(term)
    if steps <= 1:
        return term
    if steps <= 8:  # too few for pairing to save operations
        backwards = [term[-1]]
        for t in reversed(range(steps - 1)):
            backwards.append(term[t] + decay[t] * backwards[-1])
        return torch.stack(backwards[::-1])
    if steps % 2:
        return reverse_scan(_pad(term, 1), _pad(decay, 1))[:steps]
    even_decay, odd_decay, odd_term = decay[::2], decay[1::2], term[1::2]
    even = reverse_scan(term[::2] + even_decay * odd_term, even_decay * odd_decay)
    odd = odd_term + odd_decay * _pad(even[1:], 1)
    return torch.stack([even, odd], dim=1).flatten(0, 1)


def forward_scan(term: Tensor, decay: Tensor) -> Tensor:
    """Solve ``y[t] = term[t] + decay[t] * y[t - 1]`` with ``y[-1] = 0``."""
    return reverse_scan(term.flip(0), decay.flip(0)).flip(0)


def td_residual(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, gamma: float | Tensor
) -> Tensor:
    """``delta_t = r_t + gamma V(s_{t+1}) - V(s_t)``, where a terminal state is worth 0."""
    require_same_shape(reward=reward, value=value, next_value=next_value, terminated=terminated)
    return _bootstrap(reward, next_value, terminated, gamma) - value


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: float | Tensor,
    lmbda: float | Tensor,
) -> Tensor:
    """``A_t = sum_l (gamma lambda)^l delta_{t+l}`` (Schulman et al., 2016)."""
    residual = td_residual(reward, value, next_value, terminated, gamma)
    return reward_to_go(residual, done, gamma * lmbda)


def k_step_target(
    reward: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: float | Tensor,
    k: int | None,
) -> Tensor:
    """``y_t = sum_{i<k} gamma^i r_{t+i} + gamma^k V(s_{t+k})``.

    The sum stops early where the episode or the rollout ends, and bootstraps from there unless
    the episode terminated. With ``k=None`` it always goes that far.
    """
    require_same_shape(reward=reward, next_value=next_value, done=done, terminated=terminated)
    require_valid_k(k)
    one_step = _bootstrap(reward, next_value, terminated, gamma)
    if k == 1:
        return one_step
    stop = torch.cat([done[:-1], torch.ones_like(done[-1:])])
    term = torch.where(stop, one_step, reward)
    decay = _decay(stop, gamma, term.dtype)
    if k is None or k >= len(reward):
        return reverse_scan(term, decay)
    return _windowed_scan(term, decay, torch.where(stop, 0.0, next_value), k)


def require_valid_k(k: int | None) -> None:
    """Raise ``ValueError`` unless ``k`` is a number of steps or ``None``."""
    if k is not None and (not isinstance(k, Integral) or k < 1):
        raise ValueError(f"k must be a positive integer or None, got {k!r}.")


def reward_to_go(reward: Tensor, done: Tensor, gamma: float | Tensor) -> Tensor:
    """``G_t = sum_{t'>=t} gamma^(t'-t) r_t'``, to the episode's end. Never bootstraps."""
    require_same_shape(reward=reward, done=done)
    return reverse_scan(reward, _decay(done, gamma, reward.dtype))


def trajectory_return(reward: Tensor, done: Tensor, gamma: float | Tensor) -> Tensor:
    """``R(tau) = sum_t gamma^t r_t``, repeated at every step of its episode."""
    first = episode_starts(done)
    at_first = torch.where(first, reward_to_go(reward, done, gamma), 0.0)
    return forward_scan(at_first, (~first).to(reward.dtype))


def episode_starts(done: Tensor) -> Tensor:
    """True at the rollout's first step, and after each episode's last."""
    return torch.cat([torch.ones_like(done[:1]), done[:-1]])


def episode_step(done: Tensor, first_step: Tensor | None = None) -> Tensor:
    """The index ``t`` of each step within its episode.

    ``first_step``, of shape ``[*batch]``, is the index of the rollout's first step (default 0).
    """
    continues = (~episode_starts(done)).long()
    if first_step is None:
        return forward_scan(continues, continues)
    require_same_shape(first_step=first_step, one_step_of_done=done[0])
    return forward_scan(torch.cat([first_step[None].long(), continues[1:]]), continues)


def discount_weight(
    done: Tensor,
    gamma: float | Tensor,
    first_step: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The policy gradient's outer weight ``gamma^t``, with ``t`` from :func:`episode_step`."""
    return _scalar(gamma, dtype, done.device) ** episode_step(done, first_step).to(dtype)


def _windowed_scan(term: Tensor, decay: Tensor, tail: Tensor, k: int) -> Tensor:
    """Apply ``k`` steps of :func:`reverse_scan`'s recurrence, starting from ``tail[t + k - 1]``.

    With time cut into blocks of ``k``, a window is the end of one block and the start of the
    next. Both are running sums, so the cost does not grow with ``k``.
    """
    steps = len(term)

    def blocks(x: Tensor) -> Tensor:  # [k, block, *batch], with a spare block of zeros
        return _pad(x, -len(x) % k + k).unflatten(0, (-1, k)).transpose(0, 1)

    term, decay, tail = blocks(term), blocks(decay), blocks(tail)
    reach = decay.cumprod(0)  # the discount from the block's start to just after each step
    start = torch.cat([term[:1], reach[:-1] * term[1:]]).cumsum(0) + reach * tail
    rest = torch.cat([tail[-1:, :-1], start[:-1, 1:]])  # what lies past the window's own block
    term, decay = term[:, :-1], decay[:, :-1]
    windows = reverse_scan(term, decay) + decay.flip(0).cumprod(0).flip(0) * rest
    return windows.transpose(0, 1).flatten(0, 1)[:steps]


def _bootstrap(
    reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: float | Tensor
) -> Tensor:
    gamma = _scalar(gamma, next_value.dtype, next_value.device)
    # Selected, not multiplied by 0: a terminal state's value may be NaN.
    return torch.where(terminated, reward, reward + gamma * next_value)


def _decay(stop: Tensor, gamma: float | Tensor, dtype: torch.dtype) -> Tensor:
    return (~stop).to(dtype) * _scalar(gamma, dtype, stop.device)


def _scalar(x: float | Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not dtype.is_floating_point:
        raise ValueError(f"Rewards and values must be floating point, got {dtype}.")
    return torch.as_tensor(x, dtype=dtype, device=device)


def _pad(x: Tensor, steps: int) -> Tensor:
    return torch.cat([x, x.new_zeros(steps, *x.shape[1:])])
