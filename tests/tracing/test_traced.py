"""The callable itself: its options, its results' lifetime, and threads."""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

from pg_plugins.tracing import Traced, one_thread
from tests.tracing.compare import assert_same, batches, check, eager

CALLS = batches(3, 2)


def counted(function):
    """`function`, and a list that grows whenever its Python runs."""
    runs = []
    return lambda *inputs: runs.append(1) or function(*inputs), runs


def test_a_replay_runs_no_python_of_the_function():
    function, runs = counted(lambda x: [x * 2])
    traced = Traced(function, [])
    assert not traced.replayed
    first = traced(*CALLS[0])
    runs.clear()
    np.testing.assert_array_equal(traced(*CALLS[0]), first)
    assert (runs, traced.status) == ([], "traced")


def test_tracing_can_be_turned_off():
    function, runs = counted(lambda x: [x * 2])
    traced = Traced(function, [], enabled=False)
    for (x,) in CALLS:
        assert_same(traced(x), [x * 2])
    assert (len(runs), traced.status) == (len(CALLS), "eager: tracing is turned off")


@pytest.mark.parametrize("enabled", [False, True])
def test_results_belong_to_the_caller(enabled):
    weight = torch.ones(2)
    traced = Traced(lambda x: [x, x * 2, weight, torch.zeros(2)], [weight], enabled=enabled)
    (x,), (y,) = batches(2, count=2)
    kept = traced(x)
    for result in traced(y):
        result += 5
    expected = [x, x * 2, np.ones(2, np.float32), np.zeros(2, np.float32)]
    assert_same(kept, expected)
    assert_same(traced(x), expected)


def test_constants_come_back_as_they_are():
    traced = Traced(lambda x: ["name", None, len(x)], [])
    assert [traced(*arrays) for arrays in CALLS] == [["name", None, 3]] * 3


def test_each_shape_and_dtype_gets_its_own_result():
    calls = [(np.ones(size, dtype),) for size in range(1, 21) for dtype in (np.float32, np.int64)]
    check(lambda x: [x * len(x)], calls * 2, replayed=None)


@pytest.mark.parametrize("enabled", [False, True])
def test_over_rows_equals_a_call_on_those_rows(enabled):
    x, y = np.arange(12, dtype=np.float32).reshape(6, 2), np.arange(6)
    call = Traced(lambda a, b, unused: [a.sum(1) * b], [], enabled=enabled).over_rows(x, y, x)
    for rows in map(np.array, ([0, 1], [5, 5], [3], [4, 2], [1], [2, 0])):
        assert call(rows)[0].tolist() == (x.sum(1) * y)[rows].tolist()


def test_over_rows_follows_a_check():
    network = nn.LeakyReLU(0.25)
    traced = Traced(lambda x: [network(x)], [network])
    call, rows = traced.over_rows(-np.ones(3, np.float32)), np.array([0])
    assert [call(rows)[0][0] for _ in range(3)] == [-0.25] * 3
    network.negative_slope = 0.5
    traced.check()
    assert call(rows)[0][0] == -0.5


def test_prepare_restores_the_mode_that_the_function_needs():
    network = nn.Dropout()
    traced = Traced(lambda x: [network(x)], [network], prepare=network.eval)
    for (x,) in CALLS:
        network.train()
        assert_same(traced(x), [x])
        assert traced.replayed


class Scratch:
    def double(self, x):
        self.value = x * 2
        return self.value


def test_ignored_attributes_may_change():
    scratch = Scratch()
    traced = Traced(lambda x: [scratch.double(x)], [scratch], ignored=["value"])
    for (x,) in CALLS:
        assert_same(traced(x), [x * 2])
        assert traced.replayed


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_work_whatever_the_callers_mode(mode):
    weight = torch.ones(2, requires_grad=True)
    traced = Traced(
        lambda x: torch.autograd.grad((x * weight).sum(), weight), [weight], gradients=True
    )
    for (x,) in CALLS:
        with mode():
            assert_same(traced(x), [x.sum(0)])


@pytest.mark.filterwarnings("error")
def test_a_replay_ignores_and_keeps_numpys_error_settings():
    with np.errstate(all="raise"):
        check(lambda x: [x.log(), x / 0, (x * 1e3).exp()], CALLS)
        assert set(np.geterr().values()) == {"raise"}


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("eager_switching")
def test_threads_that_share_a_trace_get_their_own_results():
    network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 2))
    traced = Traced(function := lambda x: [network(x)], [network])
    calls = batches(16, 2, count=200)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arrays: traced(*arrays), calls))
    for result, arrays in zip(results, calls, strict=True):
        assert_same(result, eager(function, arrays))
    assert traced.replayed


def during_a_recording(action):
    """What `action` returns on this thread, while another is in the middle of its first call."""
    inside, finished = Event(), Event()

    def function(x):
        inside.set()
        assert finished.wait(30)
        return [x * 2]

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(Traced(function, []), *CALLS[0])
        assert inside.wait(30)
        try:
            return action()
        finally:
            finished.set()
            assert_same(call.result(), [CALLS[0][0] * 2])


def test_a_recording_does_not_rewind_another_threads_draws():
    assert not torch.equal(during_a_recording(lambda: torch.rand(4)), torch.rand(4))


def test_a_recording_leaves_another_threads_validation_on():
    with pytest.raises(ValueError, match="scale"):
        during_a_recording(lambda: torch.distributions.Normal(0.0, -1.0))


def thread_counts():
    blas = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
    return blas | {torch.get_num_threads()}


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    with threadpool_limits(2, "blas"):
        torch.set_num_threads(2)
        yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
def test_one_thread_nests_and_restores_the_users_setting():
    with one_thread():
        with one_thread():
            assert thread_counts() == {1}
        assert thread_counts() == {1}
    assert thread_counts() == {2}


@pytest.mark.usefixtures("two_threads")
def test_one_thread_restores_the_setting_after_an_error():
    with pytest.raises(KeyboardInterrupt), one_thread():
        raise KeyboardInterrupt
    assert thread_counts() == {2}


@pytest.mark.parametrize("enabled", [True, False])
def test_a_staged_function_follows_both_of_its_inputs(enabled):
    network = nn.Linear(3, 3)

    def outer(x):
        hidden = network(x).tanh()
        return lambda v: [((hidden * v).exp() + hidden.square()) * v]

    traced = Traced(outer, [network], enabled=enabled)
    for (x,) in batches(2, 3, count=3):
        call = traced.staged(x)
        for (v,) in batches(2, 3, count=4):
            expected = outer(torch.from_numpy(x))(torch.from_numpy(v))[0]
            np.testing.assert_allclose(call(v)[0], expected.detach(), rtol=1e-5, atol=1e-6)
    assert traced.replayed == enabled


def test_nothing_is_recorded_at_a_debuggers_prompt_where_foreign_code_cannot_be_seen():
    traced, found = Traced(lambda x: [x * 2], []), []

    def prompt(*_):  # A debugger runs the user's commands inside its hook.
        sys.settrace(previous)
        found.extend(traced(np.ones(2, np.float32)))

    previous = sys.gettrace()
    sys.settrace(prompt)
    (lambda: None)()
    assert found[0].tolist() == [2, 2]
    assert "debugger" in traced.status
