"""Turns a function of tensors into a fast callable that behaves the same.

A small network spends its time in per-operation overhead, not in arithmetic. `Traced` records the
operators that library code runs, and replays them as machine code. A call of foreign code, such as
a user's layer or hook, is an *island*: it really runs every time. The replayed code
between two islands is a *stage*.
"""

from pg_plugins.tracing.gradients import differentiate
from pg_plugins.tracing.threads import one_thread, threads_for
from pg_plugins.tracing.traced import Traced

__all__ = ["Traced", "differentiate", "one_thread", "threads_for"]
