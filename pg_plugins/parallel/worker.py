"""A process that holds a block of envs: the parent's handle on it, and the code that it runs."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing import connection
from typing import Any

import cloudpickle

from pg_plugins.parallel import inheritance, packing
from pg_plugins.parallel.block import Block, Columns, make_env
from pg_plugins.parallel.mailbox import Mailbox, new_storage

_PATIENCE = 2.0  # seconds that closing waits for an abandoned request, before it kills the worker


class WorkerLost(ChildProcessError, RuntimeError):
    """A worker has died, or can no longer be reached."""


class Worker:
    """Starts a process for the envs of `rows`. Each `ask` is followed by an `answer`.

    If Ctrl-C or an error comes between the two, the next `ask` drops the answer that was due.
    """

    def __init__(self, context: Any, rows: range, columns: Columns) -> None:
        self.rows = rows
        self._is_fork = context.get_start_method() == "fork"
        self._pipe, self._far_end = context.Pipe()
        self._storage = [new_storage(context), new_storage(context)]
        self._requests, self._replies = (Mailbox(part, self._pipe) for part in self._storage)
        self._context, self._columns = context, columns
        self._process: Any = None
        self._is_ready = self._is_due = False

    def start(self, env_fns: Sequence[Callable[[], Any]]) -> None:
        """Have the worker make its envs. Call `wait_until_ready` next."""
        specs = [] if self._is_fork else inheritance.registered_envs()
        makers = env_fns if self._is_fork else cloudpickle.dumps(env_fns)
        setup = makers, specs, inheritance.generator_digests()
        outlasts = signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        arguments = self.rows, self._columns, self._storage, self._far_end, setup, outlasts
        # It is no daemon, as those cannot have children and some envs do.
        process = self._context.Process(target=_serve, args=arguments, name=_name(self.rows))
        with warnings.catch_warnings(), self._far_end:
            # The other threads are those of torch's pool, which the worker never uses.
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")
            process.start()
        self._process = process
        self.ask("make")

    def wait_until_ready(self) -> None:
        self.answer()
        self._is_ready = True
        self._storage.clear()  # The worker has opened the semaphores, so their names can go.

    def ask(self, method: str, *arguments: Any) -> None:
        """Have the worker call that method of `_Server`."""
        # A spawned worker has copies of the main script's classes, which only cloudpickle finds.
        dumps = packing.dumps if self._is_fork or method == "step" else cloudpickle.dumps
        message = dumps((method, arguments))
        try:
            if self._is_due:
                self._catch_up(self._check)
            self._is_due = True
            self._requests.post(message)
        except EOFError:
            raise self._death() from None

    def answer(self) -> Any:
        try:
            message = self._replies.take(self._check)
        except EOFError:
            raise self._death() from None
        self._is_due = False
        error, result = pickle.loads(message)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """Have the worker close its envs if it can. In any case its process ends."""
        deadline = time.monotonic() + _PATIENCE

        def check() -> None:
            self._check()
            if time.monotonic() > deadline:
                raise WorkerLost

        try:
            if self._is_ready:
                with suppress(WorkerLost, EOFError):
                    self._catch_up(check)
                    self.ask("close")
                    self.answer()
                    self._process.join(_PATIENCE)
        finally:
            if self._process is not None:
                self._process.kill()
                self._process.join()
                self._process.close()
            self._pipe.close()
            self._far_end.close()

    def _catch_up(self, check: Callable[[], None]) -> None:
        self._check()
        if self._requests.is_torn or self._replies.is_torn:
            raise WorkerLost(
                f"A long message to or from {_name(self.rows)} was interrupted. Close this "
                "ParallelVecEnv and make a new one."
            )
        self._replies.discard(self._requests.posted, check)

    def _check(self) -> None:
        if not self._process.is_alive():
            raise self._death()

    def _death(self) -> WorkerLost:
        self._process.join(_PATIENCE)
        code = self._process.exitcode or 0
        how = f"exited with code {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return WorkerLost(
            f"Process {self._process.pid}, {_name(self.rows)}, has died: it {how}. Close this "
            "ParallelVecEnv and make a new one."
        )


def close_all(workers: list[Worker]) -> None:
    with ExitStack() as stack:  # which closes the rest too if one of them raises an error
        while workers:
            stack.callback(workers.pop().close)


class _Server:
    """What a worker can be asked to do."""

    def __init__(self, block: Block, setup: tuple[Any, list[bytes], list[int]]) -> None:
        self._block, self._setup = block, setup
        self.apply, self.close = block.apply, block.close

    def make(self) -> None:
        makers, specs, digests = self._setup
        if isinstance(makers, bytes):
            inheritance.register_envs(specs)
            makers = pickle.loads(makers)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # After a fork, its pool would wait for threads that are gone.
        inheritance.seed_generators(digests, self._block.rows.start)
        try:
            for maker in makers:
                self._block.add(make_env(maker))
        except BaseException:
            self._block.close()
            raise

    def step(self, actions: Any) -> tuple[Any, ...]:
        infos, reset_infos = self._block.step(packing.unpack_actions(actions))
        return packing.pack_infos(infos), reset_infos, self._unshared()

    def reset(self, seeds: list[int | None], options: list[Any]) -> tuple[Any, ...]:
        first = self._block.rows.start
        if (seed := seeds[first]) is not None:
            inheritance.seed_generators([abs(seed)] * 3, first)
        return self._block.reset(seeds, options), self._unshared()

    def _unshared(self) -> list[Any]:
        rows = self._block.rows
        return [array[rows.start : rows.stop] for array in self._block.unshared]


def _serve(
    rows: range, columns: Columns, storage: list[Any], pipe: Any, setup: Any, outlasts_sigterm: bool
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    # A scheduler sends SIGTERM to every process of a job, and a parent that handles it still needs
    # its envs. SIG_IGN would pass on to the programs that an env starts.
    signal.signal(signal.SIGTERM, (lambda *_: None) if outlasts_sigterm else signal.SIG_DFL)
    gc.freeze()  # Collections then skip the parent's objects, whose pages stay shared.
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    requests, replies = (Mailbox(part, pipe) for part in storage)
    server, method = _Server(Block(rows, columns), setup), None
    with suppress(EOFError):  # The parent has died in the middle of a long message.
        while method != "close":
            message = requests.take(lambda: None)
            try:
                method, arguments = pickle.loads(message)
                reply = packing.dumps((None, getattr(server, method)(*arguments)))
            except BaseException as error:
                reply = packing.dumps((packing.portable(error, _name(rows)), None))
            replies.post(reply)


def _end_with_parent(parent_id: int) -> None:
    # Any later fork of the parent keeps the sentinel open, so the parent's id is watched too.
    parent: Any = multiprocessing.parent_process()
    while not connection.wait([parent.sentinel], 1) and os.getppid() == parent_id:
        pass
    os._exit(1)


def _name(rows: range) -> str:
    envs = f"envs {rows[0]} to {rows[-1]}" if len(rows) > 1 else f"env {rows[0]}"
    return f"the worker of {envs}"
