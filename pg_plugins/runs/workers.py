"""Running tasks in processes of our own, or on the user's executor."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from multiprocessing import connection, forkserver
from typing import Any

import cloudpickle
import torch
from threadpoolctl import threadpool_limits

from pg_plugins.runs.own_code import OwnCode

_MAX_DEATHS = 3


class RunFailed(RuntimeError):
    """A run raised an error, or kept killing its worker. The message has the traceback."""


class _PickledCall:
    """A call for a worker. Cloudpickle can send lambdas, and the repr shows no secret."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._imports = replace(OwnCode.current(), objects={})  # Unpickling the rest needs them.
        self._pickled = cloudpickle.dumps((OwnCode.current(), function))

    def __call__(self) -> bytes:
        torch.set_num_threads(1)
        try:
            with self._imports.active():
                code, function = cloudpickle.loads(self._pickled)
            with code.active(), threadpool_limits(1):
                return cloudpickle.dumps(function())
        except Exception:  # As text, since the user's own errors may not survive pickling.
            raise RunFailed(f"a run failed in its worker:\n\n{traceback.format_exc()}") from None
        finally:
            gc.collect()  # A model's reference cycles hold its buffers and its envs' pipes.


@dataclass
class _Running:
    key: Any
    task: _PickledCall
    executor: Executor
    deaths: int


class Workers:
    """Runs up to `count` tasks at a time. The task of a killed process starts again in another.

    Each process has a pool to itself, because one death breaks a whole pool.
    """

    def __init__(self, count: int, executor: Executor | None = None) -> None:
        self._count, self._executor = count, executor
        self._running: dict[Future, _Running] = {}
        self._idle: list[Executor] = []
        self._stop_reader, self._stop_writer = multiprocessing.Pipe(duplex=False)

    @property
    def free(self) -> int:
        return self._count - len(self._running)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def submit(self, key: Any, function: Callable[[], Any]) -> None:
        self._start(key, _PickledCall(function), deaths=0)

    def finished(self, timeout: float | None = None) -> Iterator[tuple[Any, Any]]:
        """The keys and results of the tasks that have ended, waiting up to `timeout` for one."""
        for future in wait(self._running, timeout, FIRST_COMPLETED).done:
            run = self._running.pop(future)
            if self._executor is None and isinstance(future.exception(), BrokenProcessPool):
                run.executor.shutdown()
                if run.deaths + 1 == _MAX_DEATHS:
                    raise RunFailed(f"{_MAX_DEATHS} workers died on one run. Is memory short?")
                self._start(run.key, run.task, run.deaths + 1)
                continue
            if self._executor is None:
                self._idle.append(run.executor)
            yield run.key, cloudpickle.loads(future.result())

    def call(self, function: Callable[[], Any]) -> Any:
        return next(self.map([function]))

    def map(self, functions: Iterable[Callable[[], Any]]) -> Iterator[Any]:
        """The results of the functions, which start in order, in that order."""
        waiting, results = deque(enumerate(functions)), dict[int, Any]()
        for index in range(len(waiting)):
            while index not in results:
                while waiting and self.free:
                    self.submit(*waiting.popleft())
                results.update(self.finished())
            yield results.pop(index)

    def close(self) -> None:
        for pool in self._idle:
            pool.shutdown()
        self._stop_writer.send_bytes(b"stop")
        for future, run in self._running.items():
            if self._executor is None:
                run.executor.shutdown()
            else:
                future.cancel()
        self._stop_reader.close()
        self._stop_writer.close()

    def _start(self, key: Any, task: _PickledCall, deaths: int) -> None:
        executor = self._executor or (self._idle.pop() if self._idle else self._new_pool())
        try:
            self._running[executor.submit(task)] = _Running(key, task, executor, deaths)
        except BrokenProcessPool:  # It was killed while idle.
            if self._executor is not None:
                raise
            executor.shutdown()
            self._start(key, task, deaths)

    def _new_pool(self) -> Executor:
        # A fork starts at once, where a fresh process takes seconds to import torch.
        can_fork = sys.platform == "linux" and not torch.cuda.is_available()
        method = "fork" if can_fork and "jax" not in sys.modules else "spawn"
        context = multiprocessing.get_context(method)
        return ProcessPoolExecutor(1, context, _set_up_worker, (self._stop_reader,))


def _set_up_worker(stop: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # Collections then skip torch's objects, whose pages stay shared.
    # SubprocVecEnv starts its envs from a fork server, and only the parent can use the parent's.
    vars(forkserver)["_forkserver"].__init__()

    def end_with_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        connection.wait([parent.sentinel, stop])
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
