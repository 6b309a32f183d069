"""Each way in which a trace can stop being true."""

import reprlib
import sys
import time
import types
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune, vector_to_parameters

from pg_plugins.tracing import Traced
from tests.tracing.compare import Training, assert_same, batches, check, eager, plain_training

CALLS = batches(3, 2, count=6)
SCALE = 1.0
SETTINGS = types.ModuleType("settings")
SETTINGS.scale = 1.0


def helper(x, scale=1.0):
    return x * scale * SCALE * SETTINGS.scale


class Slotted:
    __slots__ = ("scale",)


class Network(nn.Module):
    """Depends on one of everything."""

    shared = 1.0

    def __init__(self):
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(), nn.Dropout(), nn.Linear(2, 2))
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("shift", torch.ones(2))
        self.plain, self.array = torch.ones(2), np.ones(2, np.float32)
        self.scale, self.optional, self.list, self.dict = 1, None, [1.0], {"inner": {"scale": 1.0}}
        self.config = Config()
        self.steps = {"halve": lambda x: x / 2, "raise": lambda x: x + 1}
        self.activation = torch.tanh
        enclosed = 1.0

        def enclose(value):
            nonlocal enclosed
            enclosed = value

        self.enclose, self.closure = enclose, lambda x: x * enclosed

    def forward(self, x):
        x = self.body(x) * self.gain + self.shift + self.plain + float(self.array[0])
        x = x * self.scale * self.shared * self.list[-1] * self.dict["inner"]["scale"]
        x = x * self.config.scale * getattr(self, "later", 1) * getattr(self.config, "later", 1)
        for step in self.steps.values():
            x = step(x)
        x = x if self.optional is None else self.optional(x)
        return self.activation(self.closure(helper(x)) / 9)


class Config:
    def __init__(self):
        self.scale = 1.0


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def gradients_of(network):
    def function(x):
        result = network(x)
        parameters = [p for p in network.parameters() if p.requires_grad]
        return [result, *torch.autograd.grad(result.sum(), parameters)]

    return function


def doubled(network):
    return {name: value * 2 for name, value in network.state_dict().items()}


def sgd_step(network):
    network(torch.ones(9, 2)).sum().backward()
    torch.optim.SGD(network.parameters(), lr=1).step()


def set_data(tensor, value):
    tensor.data = value


def assign(owner, name, value):
    """A change that sets an attribute of `owner(network)`."""
    return lambda net, _: setattr(owner(net), name, value)


def itself(network):
    return network


# Each takes the network and pytest's `monkeypatch`. These leave the trace as good as it was.
WRITES = {
    "write through .data": lambda net, _: net.body[0].weight.data.mul_(2),
    "write through NumPy": lambda net, _: net.gain.detach().numpy().fill(3),
    "write to a buffer": lambda net, _: net.shift.add_(1),
    "write to a plain tensor": lambda net, _: net.plain.zero_(),
    "load_state_dict": lambda net, _: net.load_state_dict(doubled(net)),
    "optimiser step": lambda net, _: sgd_step(net),
}
CHANGES = WRITES | {
    "replaced storage": lambda net, _: set_data(net.body[0].weight, torch.eye(2)),
    "same storage, transposed": lambda net, _: set_data(w := net.body[0].weight, w.data.t()),
    "vector_to_parameters": lambda net, _: vector_to_parameters(torch.ones(13), net.parameters()),
    "load_state_dict, assigning": lambda net, _: net.load_state_dict(doubled(net), assign=True),
    "shared memory": lambda net, _: net.share_memory().gain.data.fill_(2),
    "new parameter": assign(lambda net: net.body[0], "weight", nn.Parameter(torch.eye(2))),
    "new parameter of one element": assign(itself, "gain", nn.Parameter(torch.full((1,), 2.0))),
    "equal parameter, changed later": lambda net, _: (
        setattr(net, "gain", nn.Parameter(torch.ones(1))) or net.gain.data.add_(1)
    ),
    "no bias": assign(lambda net: net.body[0], "bias", None),
    "tied weights": lambda net, _: setattr(net.body[3], "weight", net.body[0].weight),
    "new buffer": assign(itself, "shift", torch.zeros(2)),
    "new plain tensor": assign(itself, "plain", torch.zeros(2)),
    "swapped layer": lambda net, _: net.body.__setitem__(1, nn.Tanh()),
    "appended layer": lambda net, _: net.body.append(nn.Tanh()),
    "deleted layer": lambda net, _: net.body.__delitem__(1),
    "optional layer": assign(itself, "optional", nn.Tanh()),
    "layer's class": assign(lambda net: net.body[0], "__class__", Negated),
    "layer's forward": assign(lambda net: net.body[1], "forward", torch.sin),
    "layer's attribute": assign(lambda net: net.body[1], "negative_slope", 0.5),
    "parametrisation": lambda net, _: parametrizations.orthogonal(net.body[0]),
    "pruning": lambda net, _: prune.l1_unstructured(net.body[0], "weight", 2),
    "eval": lambda net, _: net.eval(),
    "eval of one layer": lambda net, _: net.body[2].eval(),
    "forward hook": lambda net, _: net.body[0].register_forward_hook(lambda m, x, y: -y),
    "pre-hook": lambda net, _: net.register_forward_pre_hook(lambda m, x: -x[0]),
    "hook on every module": lambda _, patch: patch.setitem(
        nn.modules.module._global_forward_hooks, -1, lambda m, x, y: -y
    ),
    "attribute": assign(itself, "scale", 2),
    "new attribute": assign(itself, "later", 2),
    "function attribute": assign(itself, "activation", torch.sin),
    "list": lambda net, _: net.list.append(2.0),
    "nested dict": lambda net, _: net.dict["inner"].update(scale=2.0),
    "order of a dict": lambda net, _: net.steps.update(halve=net.steps.pop("halve")),
    "array": lambda net, _: net.array.fill(2),
    "object's attribute": assign(lambda net: net.config, "scale", 2.0),
    "object's new attribute": assign(lambda net: net.config, "later", 2.0),
    "closure variable": lambda net, _: net.enclose(2.0),
    "class attribute": lambda _, patch: patch.setattr(Network, "shared", 2.0),
    "new class attribute": lambda _, patch: patch.setattr(Network, "later", 2, raising=False),
    "method": lambda _, patch: patch.setattr(Network, "forward", lambda s, x: s.body(x) * s.gain),
    "torch's method": lambda _, patch: patch.setattr(nn.LeakyReLU, "forward", lambda _, x: x),
    "global": lambda _, patch: patch.setitem(globals(), "SCALE", 2.0),
    "global function": lambda _, patch: patch.setitem(globals(), "helper", torch.sin),
    "default argument": lambda _, patch: patch.setattr(helper, "__defaults__", (2.0,)),
    "module's variable": lambda _, patch: patch.setattr(SETTINGS, "scale", 2.0),
    "another module": lambda _, patch: patch.setitem(
        globals(), "SETTINGS", types.SimpleNamespace(scale=2.0)
    ),
}
GRADIENT_CHANGES = {
    "frozen parameter": lambda net, _: net.body[0].requires_grad_(False),
    "parameter hook": lambda net, _: net.gain.register_hook(torch.neg),
    "backward hook": lambda net, _: net.body[3].register_full_backward_hook(
        lambda m, inward, _: (-inward[0],)
    ),
}


def seeded(call, *args):
    torch.default_generator.manual_seed(0)
    return call(*args)


def compare_across(change, gradients, monkeypatch):
    network = Network()
    if gradients:
        ours, plain = Training(network), partial(plain_training, network)
        traced = ours.traced
    else:
        ours = traced = Traced(function := lambda x: [network(x)], [network])
        plain = lambda x: eager(function, [x])  # noqa: E731

    def compare(calls):
        for (x,) in calls:
            torch.testing.assert_close(seeded(ours, x), seeded(plain, x), rtol=2e-4, atol=2e-5)

    compare(CALLS[:2])
    assert traced.replayed, traced.status
    before = str(seeded(plain, *CALLS[0]))
    change(network, monkeypatch)
    assert before != str(seeded(plain, *CALLS[0])), "the change must matter"
    compare(CALLS)
    return traced


@pytest.mark.parametrize("gradients", [False, True], ids=["forward", "gradients"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_acts_at_the_next_call(name, gradients, monkeypatch):
    traced = compare_across(CHANGES[name], gradients, monkeypatch)
    assert traced.replayed or name not in WRITES


@pytest.mark.parametrize("name", GRADIENT_CHANGES)
def test_a_change_to_the_backward_pass_acts_at_the_next_call(name, monkeypatch):
    compare_across(GRADIENT_CHANGES[name], True, monkeypatch)


def test_a_parameter_that_is_unfrozen_gets_its_gradient():
    network = nn.Linear(2, 2)
    network.bias.requires_grad_(False)
    traced = check(gradients_of(network), CALLS, [network], gradients=True)
    network.bias.requires_grad_(True)
    assert traced(*CALLS[0])[2].tolist() == [3, 3]


def test_a_hook_runs_once_a_call_and_tracing_resumes_without_it():
    network, seen = nn.Linear(2, 2), []
    traced = check(lambda x: [network(x)], CALLS, [network])
    with network.register_forward_hook(lambda *_: seen.append(1)):
        for arrays in CALLS:
            traced(*arrays)
        assert len(seen) == len(CALLS)
        assert "hook" in traced.status
    for _ in range(30):
        traced(*CALLS[0])
    assert traced.status == "traced"


def test_a_change_between_two_shapes_reaches_both():
    network = nn.LeakyReLU()
    small, large = -np.ones(1, np.float32), -np.ones(2, np.float32)
    traced = check(lambda x: [network(x)], [(small,), (large,)], [network])
    network.negative_slope = 0.5
    assert traced(small)[0].tolist() == [-0.5]
    assert traced(large)[0].tolist() == [-0.5, -0.5]


def test_autocast_is_followed():
    network = nn.Linear(2, 2)
    traced = check(function := lambda x: [network(x).float()], CALLS, [network])
    with torch.autocast("cpu"):
        assert_same(traced(*CALLS[0]), eager(function, CALLS[0]))


class Stateful(nn.Module):
    """Runs `body(self, x)`, which may keep state in any of these attributes."""

    def __init__(self, body):
        super().__init__()
        self.body, self.count, self.log, self.last = body, 0, [], torch.zeros(3, 2)
        self.array, self.config, self.function = np.zeros(1), Config(), lambda: None
        self.function.calls = 0
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return [self.body(self, x)]

    def state(self):
        numbers = [self.count, len(self.log), self.array[0], self.config.scale]
        return [np.array(numbers), self.total.numpy(), self.last.numpy()]


def counts(self, x):
    self.count += 1
    return x * (self.count > 3)


def counts_in_an_array(self, x):
    self.array += 1
    return x * bool(self.array > 3)


def counts_in_an_object(self, x):
    self.config.scale += 1
    return x * (self.config.scale > 3)


def counts_on_a_function(self, x):
    self.function.calls += 1
    return x * (self.function.calls > 6)


def counts_in_a_buffer_and_branches(self, x):
    self.total += 1
    return x if self.total[0] > 3 else -x


def logs(self, x):
    self.log.append(x.mean())
    return x


def remembers(self, x):
    result, self.last = x + self.last, x.clone()
    return result


def remembers_in_place(self, x):
    previous = self.last.clone()
    self.last.copy_(x)
    return x - previous


def averages(self, x):
    before = x - self.total
    self.total.mul_(0.9).add_(x.mean(0))
    return before * (x - self.total)


def averages_through_data(self, x):
    self.total.data += x.mean(0)
    return x - self.total


def replaces_data(self, x):
    self.total.data = self.total + x.mean(0)
    return x - self.total


def writes_a_slice_of_a_buffer(self, x):
    self.total[0] += x.sum()
    return x + self.total


def shifts_a_buffer(self, x):
    self.last[1:] = self.last[:-1].clone()
    self.last[0] = x[0]
    return self.last * 1


def writes_through_a_view(self, x):
    y = x * 2
    y[:, 0] = 1
    return y


def writes_under_a_view(self, x):
    y = x * 2
    row = y[0]
    y += 1
    return row


def catches_an_error(self, x):
    try:
        return torch.linalg.cholesky(x[:1, :1])
    except RuntimeError:
        return x[:1, :1]


BODIES = {
    body.__name__.replace("_", " "): body
    for body in (
        counts,
        counts_in_an_array,
        counts_in_an_object,
        counts_on_a_function,
        counts_in_a_buffer_and_branches,
        logs,
        remembers,
        remembers_in_place,
        averages,
        averages_through_data,
        replaces_data,
        writes_a_slice_of_a_buffer,
        shifts_a_buffer,
        writes_through_a_view,
        writes_under_a_view,
        catches_an_error,
    )
} | {
    "branches": lambda _, x: x if x.sum() > 0 else -x,
    "item": lambda _, x: x / x.max().item(),
    "tolist": lambda _, x: x * x.tolist()[0][0],
    "numpy": lambda _, x: torch.from_numpy(np.sin(x.numpy())),
    "asarray": lambda _, x: x * float(np.asarray(x)[0, 0]),
    "equal": lambda _, x: x * torch.equal(x[0] > 0, x[1] > 0),
    "allclose": lambda _, x: x * torch.allclose(x[0], x[1], atol=1),
    "mask": lambda _, x: x[x > 0],
    "assignment by mask": lambda _, x: x.clone().index_put_((x > 0,), torch.tensor(3.0)),
    "nonzero": lambda _, x: (x > 0).nonzero(),
    "unique": lambda _, x: x.long().unique(),
    "slice by data": lambda _, x: x[: x.argmax()],
    "one_hot of any width": lambda _, x: nn.functional.one_hot(x.argmax()),
    "tensor of tensors": lambda _, x: torch.tensor([x[0, 0], x[1, 1]]),
    "deepcopy": lambda _, x: deepcopy(x) * 2,
    "half precision": lambda _, x: x.half().float(),
    "complex": lambda _, x: torch.fft.fft(x).abs(),
}


@pytest.mark.parametrize("name", BODIES)
def test_state_and_branches_in_a_forward_behave_as_without_tracing(name):
    network, twin = Stateful(BODIES[name]), Stateful(BODIES[name])
    traced = Traced(network, [network])
    for arrays in batches(3, 2, count=12):
        assert_same(traced(*arrays), eager(twin, arrays))
        assert_same(network.state(), twin.state())


def test_a_forward_that_only_could_keep_state_is_replayed():
    network = Stateful(lambda self, x: x + self.total)
    check(network, CALLS, [network], replayed=True)


def test_an_attribute_in_a_slot_is_followed():
    network = Stateful(lambda self, x: x * self.config.scale)
    network.config = Slotted()
    network.config.scale = 1
    traced = check(network, CALLS, [network], replayed=None)
    network.config.scale = 0
    assert not traced(*CALLS[0])[0].any()


def test_a_forward_that_prints_does_so_once_a_call(capsys):
    network = Stateful(lambda _, x: print("called") or x)
    traced = Traced(network, [network])
    for arrays in CALLS:
        traced(*arrays)
    assert capsys.readouterr().out == "called\n" * len(CALLS)


def test_a_forward_that_reads_the_clock_reads_it_at_every_call():
    network = Stateful(lambda _, x: torch.tensor(time.perf_counter_ns()))
    traced = Traced(network, [network])
    times = [traced(*arrays)[0] for arrays in CALLS]
    assert times == sorted(set(map(int, times)))


def test_a_setting_imported_inside_forward_is_followed(monkeypatch):
    def body(_, x):
        from toy_settings import scale

        return x * scale

    monkeypatch.setitem(sys.modules, "toy_settings", SETTINGS)
    network = Stateful(body)
    traced = check(network, CALLS, [network], replayed=None)
    monkeypatch.setattr(SETTINGS, "scale", 0.0)
    assert not traced(*CALLS[0])[0].any()


def test_a_tensor_outside_the_watched_modules_is_read_afresh():
    box = [torch.ones(2)]
    traced = check(lambda x: [x * box[0]], CALLS, replayed=None)
    box[0] = torch.zeros(2)
    assert not traced(*CALLS[0])[0].any()


def test_a_write_to_the_input_reaches_the_callers_array_at_every_call():
    traced = Traced(lambda x: [x.add_(1)], [])
    array = np.zeros(2, np.float32)
    assert [traced(array)[0][0] for _ in range(3)] == [1, 2, 3]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient * SCALE


def test_a_backward_pass_of_the_users_own_is_followed(monkeypatch):
    network = nn.Sequential(nn.Linear(2, 2), Stateful(lambda _, x: Reversed.apply(x)))

    def function(x):
        return torch.autograd.grad(network(x)[0].sum(), network[0].bias)

    traced = check(function, CALLS, [network], gradients=True, replayed=None)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert traced(*CALLS[0])[0].tolist() == [-6, -6]


def test_backward_accumulates_into_grad_once_a_call():
    network = nn.Linear(2, 1)

    def function(x):
        network(x).sum().backward()
        return []

    traced = Traced(function, [network], gradients=True)
    for calls, arrays in enumerate(CALLS, 1):
        traced(*arrays)
        assert network.bias.grad.item() == 3 * calls


def test_an_error_in_the_function_reaches_the_caller_and_breaks_nothing():
    network = nn.Linear(2, 2)
    traced = Traced(function := lambda x: [network(x)], [network])
    validates = torch.distributions.Distribution._validate_args
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        traced(np.ones((1, 3), np.float32))
    assert torch.distributions.Distribution._validate_args == validates
    assert_same(traced(*CALLS[0]), eager(function, CALLS[0]))
    assert traced.replayed


def test_pythons_own_decorator_on_a_librarys_method_is_no_patch(monkeypatch):
    """From Python 3.13, every dataclass has such a method."""
    monkeypatch.setattr(nn.Linear, "extra_repr", reprlib.recursive_repr()(nn.Linear.extra_repr))
    network = nn.Linear(2, 2)
    assert check(lambda x: [network(x)], CALLS, [network]).replayed
