"""When a batch of images goes through the networks in pieces, so that it is never all floats."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pg_plugins.optim.pieces import Pieces
from pg_plugins.sb3.inspection import is_our_own, is_row_wise
from pg_plugins.sb3.policies.context import STEP_INDEX
from pg_plugins.sb3.policies.views import ActorView, CriticView, QView
from pg_plugins.sb3.rollouts.rollout import Arrays

WHOLE_BYTES = 2**23  # 256 stacks of four 84 x 84 frames fit.
PIECE_BYTES = 2**21


def piece_size(arrays: Iterable[np.ndarray], count: int) -> int | None:
    """How many of `count` rows to take at a time, or None if they can all go at once."""
    row = sum(array[0].nbytes for array in arrays if _holds_images(array))
    return max(PIECE_BYTES // row, 1) if row * count > WHOLE_BYTES else None


def in_pieces(loss: Any, data: Arrays, rows: np.ndarray) -> Pieces | None:
    """The `rows` of `data` as pieces, if they are many and the result is sure to be the same."""
    if STEP_INDEX in data or (size := piece_size(data.values(), len(rows))) is None:
        return None
    if not (is_our_own(loss) and loss.reduction == "mean" and loss.entropy_coeff.is_cpu):
        return None
    views = (x for x in (loss.actor_network, loss.critic_network, loss.q_network) if x is not None)
    return Pieces(loss, data, rows, size) if all(map(is_row_wise_view, views)) else None


def is_row_wise_view(network: Any) -> bool:
    is_view = isinstance(network, ActorView | CriticView | QView) and is_our_own(network)
    return is_view and is_row_wise(network.module)


def _holds_images(rows: np.ndarray) -> bool:
    return rows.ndim > 3 or (rows.ndim == 3 and rows.dtype == np.uint8)
