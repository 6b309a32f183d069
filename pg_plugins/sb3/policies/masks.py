"""Action masks: reading them from an env, checking them, and letting any policy take them."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.distributions import make_masked_proba_distribution
from stable_baselines3.common.vec_env import VecEnv

from pg_plugins.sb3.envs.batched import each_mask
from pg_plugins.sb3.envs.structure import children, choice_counts
from pg_plugins.sb3.policies.heads import CURRENT_MASKS, ActionHeads

MASKED_METHODS = ("forward", "evaluate_actions", "get_distribution", "_predict", "predict")


class MaskFormat:
    """Turns masks, as people write them for an action space, into one row of bools for each env.

    A mask has an entry for each option of each choice, end to end. It may have the action's
    structure instead, and leave out or give None for a part with no limits.
    """

    def __init__(self, action_space: spaces.Space) -> None:
        self._space = action_space
        *self._starts, self.width = accumulate(choice_counts(action_space), initial=0)

    def rows(self, masks: Any, count: int, idle: np.ndarray | None = None) -> np.ndarray:
        """`masks` has one mask for each of `count` envs. The `idle` ones will not act on it."""
        try:
            array = self._stacked(each_mask(masks, count) if isinstance(masks, dict) else masks)
            if count > 1 and array.ndim > 1 and len(array) != count:
                raise ValueError(f"got shape {array.shape}")
            array = array.reshape(count, self.width)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Expected {count} action mask(s) of {self.width} entries for {self._space}: one "
                f"for each option of each choice, and two for each bit ({error})."
            ) from error
        if array.dtype != bool:
            if not ((array == 0) | (array == 1)).all():
                raise ValueError(
                    f"An action mask holds True and False, or 1 and 0, not {array[0]}."
                )
            array = array.astype(bool)
        if idle is not None:
            array[idle] = True
        possible = np.logical_or.reduceat(array, self._starts, 1)
        if np.count_nonzero(possible) < possible.size:
            env, choice = np.argwhere(~possible)[0]
            which = f" for choice {choice}" if len(self._starts) > 1 else ""
            raise ValueError(f"The action mask of env {env} leaves no legal action{which}.")
        return array

    def _stacked(self, masks: Any) -> np.ndarray:
        with suppress(ValueError):  # if their parts differ in size
            if (array := np.array(masks)).dtype != object:
                return array
        if any(mask is None for mask in masks):  # more likely a missing `return` than meant
            raise ValueError("got None")
        return np.array([_flat(self._space, mask) for mask in masks])


def _flat(space: spaces.Space, mask: Any) -> np.ndarray:
    """One env's mask, with its parts end to end."""
    parts, counts = children(space), choice_counts(space)
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        parts = parts or dict(enumerate(map(spaces.Discrete, counts)))
        if len(mask) != len(parts):
            raise ValueError(f"got {len(mask)} parts in place of {len(parts)}")
        mask = dict(enumerate(mask))
    if isinstance(mask, dict):
        if unknown := [key for key in mask if key not in parts]:
            raise ValueError(f"the action has no part {unknown[0]!r}")
        return np.concatenate([_flat(part, mask.get(key)) for key, part in parts.items()])
    return np.ones(sum(counts), bool) if mask is None else np.reshape(mask, sum(counts))


def require_masks(env: VecEnv) -> None:
    if not env.has_attr("action_masks"):
        raise ValueError(
            "The env has no `action_masks()` method. Add one, wrap the env in sb3-contrib's "
            "ActionMasker, or pass use_masking=False."
        )


def masks_of(env: VecEnv, form: MaskFormat) -> np.ndarray:
    """The masks for the next step. An env whose episode is over may well have no legal action."""
    idle = getattr(env.unwrapped, "awaiting_reset", None)
    return form.rows(env.env_method("action_masks"), env.num_envs, idle)


def taking_masks(method: Callable[..., Any]) -> Callable[..., Any]:
    """A policy's method with one more argument, `action_masks`, as in sb3-contrib."""

    @wraps(method)
    def with_masks(*args: Any, action_masks: Any = None, **kwargs: Any) -> Any:
        token = CURRENT_MASKS.set(CURRENT_MASKS.get() if action_masks is None else action_masks)
        try:
            return method(*args, **kwargs)
        finally:
            CURRENT_MASKS.reset(token)

    return with_masks


class ContribMasked:
    """Fits sb3-contrib's maskable policies, which pass masks down by themselves, to our models."""

    def __init__(self: Any, *args: Any, use_sde: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if type(self.action_dist) is type(make_masked_proba_distribution(self.action_space)):
            self.action_dist = ActionHeads(self.action_space)
