"""What is fused, shared and dropped, and that writes in place keep their order through all that."""

import os
import random
import sys
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from pg_plugins import PPO
from pg_plugins.compiler import launches
from pg_plugins.compiler.kernels import Gather, Product
from pg_plugins.tracing import Traced
from tests.compiler.cpus import CPUS, use_cpu
from tests.tracing.compare import assert_same, batches, check, eager


@pytest.fixture
def linked(monkeypatch):
    """The actions and the calls of each program that does anything, oldest first."""
    programs, link = [], launches.link

    def spy(actions):
        calls = link(actions)
        programs.extend([(actions, calls)] if actions else [])
        return calls

    monkeypatch.setattr(launches, "link", spy)
    return programs


def functions(launch):
    return [instruction.function for instruction in launch.kernel.formula.instructions]


def test_a_chain_of_maps_is_one_loop_that_stores_only_its_result(linked):
    check(lambda x: [(x.exp() + x).tanh()], batches(50))
    (launch,), _ = linked[-1]
    assert functions(launch) == ["exp", "add", "tanh"]
    assert len(launch.arrays) == 2


def test_constant_repeated_and_unused_work_is_left_out(linked):
    def function(x):
        x.log()
        return [x.exp() * x.exp() + torch.tensor([1.0, 2.0]).tanh()]

    check(function, batches(2))
    (launch,), _ = linked[-1]
    assert functions(launch) == ["exp", "mul", "add"]


def test_a_long_chain_takes_turns_with_two_blocks_of_memory(linked):
    def function(x):
        for _ in range(10):
            x = x.t().tanh() + x.sum()
        return [x]

    check(function, batches(9, 9))
    arrays = [array for launch in linked[-1][0] for array in launch.arrays]
    blocks = {array.ctypes.data for array in arrays if array.size == 81 and all(array.strides)}
    assert len(blocks) == 3  # with the input's


def test_a_map_that_reads_another_in_another_order_is_not_fused_with_it():
    check(lambda x: [(y := x.exp()) + y.t(), (z := x.tanh())[1:] * z[:-1]], batches(9, 9))


def test_a_draw_does_not_cut_a_program_in_two(linked):
    weight = torch.randn(4, 3)
    check(lambda x: [Categorical(logits=x @ weight).sample()], batches(1, 4), [weight])
    assert len(linked[-1][1]) == 2


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_minibatch_of_ppo_is_one_native_call_with_its_gather(env, cpu, linked, monkeypatch):
    use_cpu(monkeypatch, cpu)
    model = PPO("MlpPolicy", env, n_steps=128, n_epochs=1).learn(128)
    assert model.fast_path["gradient"] == "traced"
    gathering = [x for x in linked if x[0] and type(getattr(x[0][0], "kernel", 0)) is Gather]
    ((actions, calls),) = gathering
    assert sum(isinstance(x.kernel, Product) for x in actions) >= 10  # both networks, both ways
    assert len(calls) == 1


def run_beside_a_copy(function, state, calls):
    """`function(*state, x)` changes the state in place."""
    twin, traced = deepcopy(state), Traced(lambda x: function(*state, x), state)
    for seed, arrays in enumerate(calls):
        torch.manual_seed(seed)
        expected = eager(lambda x: function(*twin, x), arrays)
        torch.manual_seed(seed)
        assert_same(traced(*arrays), expected)
        assert traced.replayed, traced.status
        torch.testing.assert_close(state, twin, rtol=1e-5, atol=1e-6)


WRITES = {
    "added to": lambda a, b, x: [a.add_(x) * 2],
    "read before and after": lambda a, b, x: [a * 2, a.add_(x) * 2, a.exp()],
    "read long before": lambda a, b, x: [a.tanh() * a.add_(x).sum() + a],
    "each from the other": lambda a, b, x: [a.add_(b).tanh() + b.sub_(a).mul_(x)],
    "strided": lambda a, b, x: [a[::2].add_(x[::2]).sum() + a],
    "shifted": lambda a, b, x: [a[1:].copy_(a[:-1] + x[1:]) * 2],
}


@pytest.mark.parametrize("size", [5, 32, 37, 2051])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_in_place(name, size):
    torch.manual_seed(0)
    run_beside_a_copy(WRITES[name], [torch.randn(size), torch.randn(size)], batches(size))


# Each makes a square matrix of two others. `kept` is one that outlives the call.
MOVES = [
    lambda x, y, kept: x + y,
    lambda x, y, kept: (x * y).tanh(),
    lambda x, y, kept: x.t() - y,
    lambda x, y, kept: x - y.mean(0),
    lambda x, y, kept: x * y.amax().sigmoid(),
    lambda x, y, kept: (x @ y).tanh(),
    lambda x, y, kept: torch.cat([x[:2] * 2, y[2:]]),
    lambda x, y, kept: x.cos() + y[:, :1],
    lambda x, y, kept: x + torch.rand(y.shape),
    lambda x, y, kept: kept.tanh(),
    lambda x, y, kept: kept.t() / 2 + x,
    lambda x, y, kept: kept.mul_(0.5).add_(x.tanh()) + y,
    lambda x, y, kept: x - kept.copy_(y.sigmoid()).sum(1),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("OPERATOR_DRAWS", "30"))))
def test_a_random_mix_of_steps_and_writes(seed):
    rng = random.Random(seed)
    plan = [(rng.choice(MOVES), *rng.choices(range(60), k=3)) for _ in range(20)]
    size, others = rng.choice([3, 9, 16, 47]), rng.sample(range(20), 2)

    def function(a, b, x):
        values = [x]
        for move, i, j, k in plan:
            recent = values[-4:]
            values.append(move(recent[i % len(recent)], values[j % len(values)], (a, b)[k % 2]))
        return [values[n] for n in (-1, *others)]

    state = [torch.full((size, size), fill, dtype=torch.float64) for fill in (1, -2)]
    run_beside_a_copy(function, state, batches(size, size, dtype=np.float64))


def adam_step(parameter, mean, square, count, gradient):
    options = {"amsgrad": False, "maximize": False, "capturable": True, "foreach": False}
    numbers = {"beta1": 0.9, "beta2": 0.999, "lr": 0.1, "weight_decay": 0.01, "eps": 1e-5}
    adam([parameter], [gradient], [mean], [square], [], [count], **options, **numbers)
    return []


def rmsprop_step(parameter, mean, square, count, gradient):
    numbers = {"lr": 0.1, "alpha": 0.99, "eps": 1e-5, "weight_decay": 0, "momentum": 0.9}
    rmsprop([parameter], [gradient], [square], [], [mean], [count], centered=False, **numbers)
    return []


def sgd_step(parameter, mean, square, count, gradient):
    numbers = {"lr": 0.1, "momentum": 0.9, "dampening": 0, "weight_decay": 0.01}
    sgd([parameter], [gradient], [mean], nesterov=True, maximize=False, **numbers)
    return []


@pytest.mark.parametrize("step", [adam_step, rmsprop_step, sgd_step])
def test_torchs_own_optimiser_code_becomes_one_native_call(step, linked, monkeypatch):
    # Adam keeps its count in a tensor only where it can be captured, which it denies of a CPU.
    module = sys.modules[adam.__module__]
    monkeypatch.setattr(module, "_get_capturable_supported_devices", partial(dict, cpu=True))
    state = [torch.linspace(-1, 1, 45), torch.zeros(45), torch.zeros(45), torch.zeros(())]
    run_beside_a_copy(step, state, batches(45, count=5))
    actions, calls = linked[-1]
    assert len(calls) == 1
    assert sum(launch.work == 45 for launch in actions) <= 2


def test_a_failed_index_comes_before_a_later_write():
    total = torch.zeros(40)

    def function(x, index):
        return [nn.functional.one_hot(index, 40)[0] * x, total.add_(x) * 2]

    traced, x = Traced(function, [total]), np.ones(40, np.float32)
    traced(x, np.array([0]))
    with pytest.raises(IndexError):
        traced(x, np.array([40]))
    assert total.tolist() == [1] * 40


def test_a_staged_function_joins_parts_from_both_stages():
    def outer(x):
        return lambda v: [torch.cat([x.exp(), v * 2]).tanh().sum() * torch.cat([v, v]).exp()]

    (x,), *calls = batches(3, count=4)
    call = Traced(outer, []).staged(x)
    for (v,) in calls:
        assert_same(call(v), eager(lambda x, v: outer(x)(v), (x, v)))
