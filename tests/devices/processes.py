"""Runs a test on the stand-in and on CUDA, each in a process that is kept for the purpose.

A process that has used either device cannot fork, and other tests need to.
"""

import functools
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

import pytest
import torch

from tests.devices import stand_in

STAND_IN = stand_in.DEVICE
needs_cuda = pytest.mark.skipif(not torch.cuda.device_count(), reason="There is no CUDA device.")
CUDA = pytest.param("cuda", marks=needs_cuda)


def isolated(test):
    """Runs a test in the process for its `device`. Its arguments must be picklable."""

    @functools.wraps(test)
    def wrapper(**arguments):
        process = _process(arguments.get("device", STAND_IN))
        process.submit(_call, test.__module__, test.__name__, arguments).result()

    return wrapper


def on_each_device(test):
    return pytest.mark.parametrize("device", [STAND_IN, CUDA])(isolated(test))


def count_waits(device, work):
    """How many times the host waits for the device during `work()`."""
    if device == STAND_IN:
        before = stand_in.state.waits
        work()
        return stand_in.state.waits - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@functools.cache
def _process(device):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (device,))


def _prepare(device):
    torch.set_num_threads(1)
    if device == STAND_IN:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        stand_in.install()
    else:  # Convolutions and RNNs would otherwise round too coarsely to compare with the CPU's.
        torch.backends.cudnn.allow_tf32 = False


def _call(module, name, arguments):
    try:
        getattr(import_module(module), name).__wrapped__(**arguments)
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(str(failure)) from failure
