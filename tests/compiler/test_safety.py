"""Machine code must be as safe as Python: no crash, no leak, no hang and no change between runs."""

import gc
import multiprocessing
import signal
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event, Thread, Timer

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pg_plugins import PPO
from pg_plugins.compiler import kernels, launches, machine
from pg_plugins.compiler.builder import Builder
from pg_plugins.compiler.products import product
from pg_plugins.tracing import Traced
from tests.compiler.fences import fence_results
from tests.tracing.compare import assert_same, batches, check, eager


@pytest.fixture
def no_cache(monkeypatch):
    """Every program compiles its own code, and is the only thing that keeps it."""
    monkeypatch.setattr(machine, "_cache", OrderedDict())
    monkeypatch.setattr(machine, "CACHED_KERNELS", 0)


INDEXING = {
    "gather": lambda x, i: x.gather(1, i.long()[:, None]),
    "gather of rows": lambda x, i: x.t().gather(0, i.long()[:, None].expand(-1, len(x))),
    "scatter_add": lambda x, i: x.scatter_add(1, i.long()[:, None], x[:, :1]),
    "one_hot": lambda x, i: F.one_hot(i.long(), 3),
}


@pytest.mark.parametrize("bad", [-1, 3, 2.0**32, -(2.0**62), 2.0**62, 1e30, np.inf])
@pytest.mark.parametrize("name", INDEXING)
def test_a_bad_index_is_an_error_wherever_it_stands(name, bad):
    ((x,),), good = batches(37, 3, count=1), np.arange(37.0) % 3
    traced = check(lambda x, i: [INDEXING[name](x, i)], [(x, good)])
    before = traced(x, good)
    for position in range(37):
        with pytest.raises(IndexError, match="outside 0 to 2"):
            traced(x, np.where(np.arange(37) == position, bad, good))
    assert_same(traced(x, good), before)


@pytest.mark.parametrize("row", [-1, 6, 2**40, -(2**63)])
def test_a_row_outside_the_arrays_is_an_error(row):
    call = Traced(lambda x: [x * 2], []).over_rows(np.ones((6, 40), np.float32))
    call(np.array([0, 5]))
    with pytest.raises(IndexError, match="outside 0 to 5"):
        call(np.array([0, row]))


def test_rows_are_gathered_from_an_array_in_any_layout():
    array = np.arange(6 * 5 * 9, dtype=np.int16).reshape(6, 5, 9)
    array.flags.writeable = False
    traced = Traced(lambda x: [x + 1], [])
    for x in (
        array,
        array[::-1, :, ::-1],
        array.T,
        array[:, ::2],
        np.broadcast_to(array[0], (6, 5, 9)),
    ):
        call = traced.over_rows(x)
        for rows in ([0, 1, 2], [5, 0, 5]):
            np.testing.assert_array_equal(call(np.array(rows, np.int32))[0], x[rows] + 1)


@pytest.mark.usefixtures("no_cache")
def test_a_program_keeps_its_memory_and_its_code_alive():
    weight, rows = torch.ones(2**20), np.arange(4)
    traced = Traced(lambda x: [x * weight.sum()], [weight])
    traced(np.ones(4, np.float32))
    (plan,) = traced._plans.values()
    call = plan.last.program.over_rows([np.full(2**20, 3, np.float32)], 4)
    weight.data = torch.zeros(1)
    del traced, plan
    gc.collect()
    litter = [np.full(2**20, np.nan, np.float32) for _ in range(8)]
    check(lambda x: [x.tanh()], [(litter[0],)])
    assert call(rows)[0].tolist() == [3 * 2**20] * 4


@pytest.mark.usefixtures("no_cache")
def test_code_is_freed_with_the_last_program_that_uses_it(monkeypatch):
    engines, create = [], machine.llvm.create_mcjit_compiler
    monkeypatch.setattr(
        machine.llvm, "create_mcjit_compiler", lambda *x: engines.append(create(*x)) or engines[-1]
    )
    traced = check(lambda x: [x.exp()], batches(3))
    gc.collect()
    assert not engines[-1].closed
    del traced
    gc.collect()
    assert all(engine.closed for engine in engines)


def test_a_second_program_of_other_sizes_compiles_nothing(monkeypatch):
    check(lambda x: [(x @ x.t()).tanh().sum(0)], batches(96, 32))
    monkeypatch.setattr(machine, "Library", None)
    check(lambda x: [(x @ x.t()).tanh().sum(0)], batches(192, 40))


def growth(make):
    """By how many bytes the process grows over a thousand calls, once it has warmed up."""

    def resident_after(count):
        for _ in range(count):
            make()
        gc.collect()
        return psutil.Process().memory_info().rss

    before = resident_after(200)
    return resident_after(1000) - before


def test_memory_is_flat_over_a_thousand_models():
    def make():
        model = nn.Linear(64, 64)
        traced = Traced(lambda x: [model(x)], [model])
        traced(np.zeros((64, 64), np.float32))
        assert traced.replayed, traced.status

    assert growth(make) < 4 * 2**20  # Each has 48 kB of weights and results.


@pytest.mark.usefixtures("no_cache")
def test_memory_is_flat_over_a_thousand_compilations():
    compile_one = partial(machine.compiled, machine.host(), [kernels.Driver()])
    assert growth(compile_one) < 2 * 2**20  # Each takes a page or more.


def test_a_system_that_forbids_generated_code_gets_plain_torch(no_cache, monkeypatch):
    def refuse():
        raise OSError("cannot allocate executable memory")

    monkeypatch.setattr(machine.llvm, "check_jit_execution", refuse)
    assert "executable memory" in check(lambda x: [x * 2], batches(3), replayed=False).status


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.usefixtures("no_cache")
def test_a_child_forked_during_a_compilation_runs_old_programs_and_compiles_new_ones(monkeypatch):
    ((x,),), compiling, text = batches(3, count=1), Event(), machine.text
    old = check(lambda x: [x.exp()], [(x,)])

    def slow_text(kernels):
        if not compiling.is_set():
            compiling.set()
            time.sleep(0.3)
        return text(kernels)

    def in_child():
        assert_same(old(x), [np.exp(x)])
        check(lambda x: [x.tanh()], [(x,)])

    monkeypatch.setattr(machine, "text", slow_text)
    thread = Thread(target=machine.compiled, args=(machine.host(), [kernels.Driver()]))
    thread.start()
    assert compiling.wait(30)
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(30)
    thread.join()
    assert child.exitcode == 0


@pytest.mark.usefixtures("no_cache")
def test_threads_compile_and_share_programs():
    def function(x):
        return [(x @ x.t()).tanh().sum(0)]

    shared = Traced(function, [])

    def work(seed):
        x = np.random.default_rng(seed).normal(size=(40, 30)).astype(np.float32)
        expected, own = eager(function, [x]), Traced(function, [])
        for _ in range(100):
            assert_same(shared(x), expected)
            assert_same(own(x), expected)
        assert own.replayed

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_ctrl_c_stops_a_long_program_within_a_second():
    b, x = Builder(), torch.full((1, 128, 128), 1e-3)
    product(b, x, x)
    (step,) = b.steps
    calls = launches.link([launches.bind(step, torch.Tensor.numpy)] * 200_000)  # many seconds
    timer = Timer(0.1, signal.raise_signal, [signal.SIGINT])
    start = time.thread_time()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            [call() for call in calls]
    finally:
        timer.join()
    assert time.thread_time() - start < 1.1


def test_a_seeded_run_repeats_bit_for_bit_with_new_code_at_other_addresses(monkeypatch):
    def weights():
        monkeypatch.setattr(machine, "_cache", OrderedDict())
        model = PPO("MlpPolicy", "Pendulum-v1", n_steps=128, n_epochs=2, seed=0).learn(256)
        assert model.fast_path["gradient"] == "traced"
        return model.policy.parameters_to_vector().tobytes()

    first = weights()
    fence_results(monkeypatch)  # That also changes how each result is aligned.
    assert weights() == first
