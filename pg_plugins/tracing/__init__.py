"""Turns a function of tensors into a fast callable that behaves the same.

A small network spends its time in per-operation overhead, not in arithmetic. `Traced` records the
operators that the libraries' code runs, and replays them as machine code on preallocated arrays.
All other code is an island in that program, and really runs.
"""

from pg_plugins.tracing.gradients import differentiate
from pg_plugins.tracing.threads import one_thread, threads_for
from pg_plugins.tracing.traced import Traced

__all__ = ["Traced", "differentiate", "one_thread", "threads_for"]
