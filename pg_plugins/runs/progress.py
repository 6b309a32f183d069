"""The progress bar of a run."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

# Is told the steps so far, and the mean return of the latest episodes if any has ended.
Progress = Callable[[int, Any], None]


def steps_at_end(model: Any, steps: int, ranks: int) -> int:
    """Where a run to `steps` ends, since it finishes its last rollout."""
    left = max(steps - model.num_timesteps, 0)
    # A rollout of whole episodes has no fixed size.
    envs = model.n_envs * ranks
    size = 1 if "n_steps" in model._unused_settings else model.n_steps * envs
    return model.num_timesteps + math.ceil(left / size) * size


@contextmanager
def progress_bar(title: str, start: int, total: int) -> Iterator[Progress]:
    interval = 0.2 if sys.stderr.isatty() else 10
    options = {"unit": " steps", "unit_scale": True, "mininterval": interval}
    with tqdm(desc=title, total=total, initial=start, **options) as bar:

        def show(step: int, mean_return: Any) -> None:
            if mean_return not in (None, ""):
                bar.set_postfix_str(f"mean return {float(mean_return):.5g}", refresh=False)
            bar.total = max(bar.total, step)
            bar.update(step - bar.n)

        yield show
