"""The processes that share one run, and what they can agree on.

Every rank must make the same calls in the same order. A process that is alone sends nothing.
"""

import atexit
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pg_plugins.functional.errors import NotFinite

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class RankLost(ConnectionError, RuntimeError):
    """An exchange failed, most likely because another rank has ended."""


class Moments(NamedTuple):
    """The number of some rows, and their mean and variance."""

    mean: Any
    var: Any
    n: float

    @staticmethod
    def of(rows: np.ndarray) -> Moments:
        if not len(rows):
            return Moments(np.zeros(rows.shape[1:]), np.zeros(rows.shape[1:]), 0)
        return Moments(rows.mean(0, dtype=np.float64), rows.var(0, dtype=np.float64), len(rows))

    @staticmethod
    def pooled(parts: Sequence[Moments]) -> Moments:
        """Those of all the parts' rows. A part with a negative count takes its rows out."""
        if len(parts) == 1 or not (n := sum(part.n for part in parts)):
            return parts[0]
        mean = sum(part.n * part.mean for part in parts) / n
        squares = sum(part.n * (part.var + (part.mean - mean) ** 2) for part in parts)
        return Moments(mean, np.maximum(squares / n, 0), n)


class Ranks:
    """This process's place among those of a run. Get one from :func:`join`, or use ``ALONE``.

    Attributes:
        rank: This process's number. Rank 0 writes the files.
        size: The number of processes.
        exchanges: How many times they have waited for each other so far.
    """

    def __init__(self, group: Any = None) -> None:
        self.rank, self.size, self.exchanges = 0, 1, 0
        self._group: Callable[[], Any] = lambda: None
        if group is not None:
            self.rank, self.size, self._store = group.rank(), group.size(), group.get_group_store()
            # A destroyed group's threads end only once nothing refers to it.
            self._group = weakref.ref(group)

    def any(self, flag: bool) -> bool:
        """Whether the flag is true on any rank."""
        return bool(flag if self.size == 1 else self.sum(np.array([float(flag)]))[0])

    def barrier(self) -> None:
        """Wait until every rank has got here."""
        self.any(False)

    def gather[T](self, value: T) -> list[T]:
        """Each rank's value, which is pickled, in the order of the ranks."""
        values = [value] * self.size
        self._exchange(dist.all_gather_object, values, value, group=self._group())
        return values

    def broadcast[T](self, value: T) -> T:
        """Rank 0's value, which is pickled."""
        values = [value]
        self._exchange(dist.broadcast_object_list, values, 0, group=self._group())
        return values[0]

    def on_first[T](self, function: Callable[[], T]) -> T:
        """Call the function on rank 0 alone. Every rank gets its result, or raises an error."""
        value, error = None, None
        try:
            value = None if self.rank else function()
        except Exception as caught:
            error = caught
        self.gather_or_raise(None, error)
        return self.broadcast(value)  # type: ignore[return-value]

    def gather_or_raise[T](self, value: T, error: Exception | None) -> list[T]:
        """As :meth:`gather`, but if any rank has an error, every rank raises one."""
        kind = next((x for x in (NotFinite, FileNotFoundError) if isinstance(error, x)), None)
        failure = error and (kind or RuntimeError, f"{type(error).__name__}: {error}")
        values, failures = zip(*self.gather((value, failure)), strict=True)
        if error:
            raise error
        for rank, failure in enumerate(failures):
            if failure:
                raise failure[0](f"Rank {rank} failed with {failure[1]}")
        return list(values)

    def sum(self, array: np.ndarray) -> np.ndarray:
        """The sum of the ranks' arrays, which have one shape and dtype."""
        if self.size > 1:
            self.sum_in_place(torch.from_numpy(array := np.array(array)))
        return array

    def sum_in_place(self, tensor: Tensor) -> None:
        """One all-reduce. A tensor on an accelerator goes through the default group."""
        self._exchange(dist.all_reduce, tensor, group=self._group() if tensor.is_cpu else None)

    def pooled(self, moments: Moments) -> Moments:
        """The moments of all ranks' rows."""
        return Moments.pooled(self.gather(moments))

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with rank 0's, in one message."""
        tensors = [x.detach() for x in tensors if x.layout == torch.strided and x.numel()]
        message = torch.cat([x.cpu().contiguous().view(-1).view(torch.uint8) for x in tensors])
        self._exchange(dist.broadcast, message, 0, group=self._group())
        if self.rank:
            for x, part in zip(tensors, message.split([x.nbytes for x in tensors]), strict=True):
                x.copy_(part.clone().view(x.dtype).view(x.shape))

    def announce(self, event: str) -> None:
        """Let any rank's :meth:`wait_for` return. No rank has to be waiting."""
        self._store.set(event, "")

    def wait_for(self, event: str, seconds: float) -> None:
        """Wait until some rank has announced the event."""
        self._store.wait([event], timedelta(seconds=seconds))

    def _exchange(self, collective: Callable[..., Any], *arguments: Any, group: Any) -> None:
        if self.size == 1:
            return
        self.exchanges += 1
        try:
            collective(*arguments, group=group)
        except RuntimeError as error:
            message = f"Rank {self.rank} was waiting for the others. One may have ended: {error}"
            raise RankLost(message) from error


ALONE = Ranks()
_JOINED = weakref.WeakKeyDictionary[Any, Ranks]()  # by default group


def is_launched() -> bool:
    """Whether this process has a default group, or torchrun's variables from which to make one."""
    return dist.is_initialized() or all(name in os.environ for name in _VARIABLES)


def join() -> Ranks:
    """The ranks of torch's default process group, which is first set up if there is none."""
    if not is_launched():
        missing = ", ".join(name for name in _VARIABLES if name not in os.environ)
        raise ValueError(
            "`distributed=True` needs a script that torchrun started, as in `torchrun "
            "--nproc-per-node 2 train.py`, or an earlier call of "
            f"`torch.distributed.init_process_group`. These variables are not set: {missing}."
        )
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(_leave)
    if (world := dist.group.WORLD) not in _JOINED:
        has_host = "cpu" in dist.get_backend_config()  # NCCL cannot send what is on the host.
        _JOINED[world] = Ranks(world if has_host else dist.new_group(backend="gloo"))
    return _JOINED[world]


def own_rank() -> int:
    """This process's rank, or 0 if it has none. Unlike :func:`join`, this waits for nobody."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def local_device(device: torch.device) -> torch.device:
    """For a CUDA device without a number, the one that torchrun gives this process."""
    if device == torch.device("cuda") and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    return device


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
