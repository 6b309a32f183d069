"""Foreign code between known layers: it runs once a call, and the gradients are torch's."""

import gc
import weakref
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pg_plugins.tracing import Traced, shortcuts
from tests.tracing.compare import Training, assert_same, batches, eager, plain_training

CALLS = batches(5, 3, count=8)


@pytest.fixture(autouse=True)
def small_blocks_are_replayed(monkeypatch):
    monkeypatch.setattr(shortcuts, "_MIN_OPERATORS", 4)


def block(*middle):
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), *middle, nn.Linear(3, 3), nn.Tanh())


class Own(nn.Module):
    """Runs `body(self, x)`, and counts its calls."""

    def __init__(self, body):
        super().__init__()
        self.body, self.calls, self.kept = body, 0, []
        self.known, self.gru = block(), nn.GRU(3, 3)
        self.noisy = block(nn.Dropout(), nn.BatchNorm1d(3))

    def forward(self, x):
        self.calls += 1
        return self.body(self, x)


def around(body):
    """An island between known layers that draw and that keep statistics."""
    torch.manual_seed(0)
    before = nn.Linear(3, 3), nn.Dropout(0.2), nn.BatchNorm1d(3), nn.Linear(3, 3)
    return nn.Sequential(*before, Own(body), nn.Linear(3, 3), nn.Dropout(0.2), nn.Tanh())


def edits_through_data(self, x):
    x.data = x.data.sign()
    return x


def penalises_its_slope(self, x):
    y = self.noisy(self.known(x))
    if not y.requires_grad:
        return y
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return y + slope


def differentiates_what_came_before(self, x):
    if not x.requires_grad:
        return x
    (slope,) = torch.autograd.grad(x.square().sum(), self.first[0].weight, create_graph=True)
    return x * slope.sum()


def differentiates_a_shared_weight(self, x):
    y = self.known(self.known(x))
    if not y.requires_grad:
        return y
    (slope,) = torch.autograd.grad(y.square().sum(), self.known[0].weight, create_graph=True)
    return y * slope.sum()


def changes_a_later_layer(self, x):
    self.last[0].p = 0.1 * (self.calls % 3)
    return x


def hooks_its_argument(self, x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x * 2


def swaps_its_weights(self, x):
    weights = {name: 2 * weight for name, weight in self.known.named_parameters()}
    return torch.func.functional_call(self.known, weights, x)


def copies_its_layers(self, x):
    return deepcopy(self.known)(x) + self.known(x)


def without_gradients(self, x):
    with torch.no_grad():
        fixed = self.known(x)
    return fixed * self.known(x)


STEADY = {
    "its argument": lambda _, x: x,
    "a known block": lambda self, x: x + self.known(x),
    "a block twice": lambda self, x: self.known(self.known(x) * x),
    "a block that draws": lambda self, x: self.noisy(x) + torch.randn_like(x),
    "a GRU": lambda self, x: self.gru(x)[0],
    "an unused block": lambda self, x: (self.known(x), x.sin())[1],
    "a branch": lambda self, x: self.known(x) if x.sum() > 0 else x.cos(),
    "a loop": lambda self, x: sum(self.known(x * n) for n in range(1 + self.calls % 3)),
    "NumPy": lambda _, x: x + torch.from_numpy(x.detach().numpy() ** 2),
    "an edit in place": lambda _, x: x.relu_(),
    "an edit of a block's result": lambda self, x: self.noisy[:3](x).mul_(2),
    "a gradient that comes and goes": lambda self, x: x if self.calls % 2 else x.detach(),
    "a checkpoint": lambda self, x: checkpoint(self.noisy[:3], x, use_reentrant=False),
    "a checkpointed block": lambda self, x: checkpoint(self.known, x, use_reentrant=False),
    "vmap": lambda self, x: torch.vmap(self.known)(x),
    "autocast": lambda self, x: torch.autocast("cpu")(self.known)(x).float(),
} | {
    body.__name__.replace("_", " "): body
    for body in (
        edits_through_data,
        penalises_its_slope,
        differentiates_what_came_before,
        differentiates_a_shared_weight,
        swaps_its_weights,
        copies_its_layers,
        without_gradients,
    )
}
CHANGING = {
    "a shape that changes": lambda self, x: x[: 2 + self.calls % 3],
    "a gradient that goes and comes": lambda self, x: x.detach() if self.calls % 2 else x,
    "an edit now and then": lambda self, x: x.mul_(2) if self.calls % 3 == 0 else x,
    "a later layer changed": changes_a_later_layer,
    "a hook on its argument": hooks_its_argument,
}


def twins(body):
    networks = around(body), around(body)
    for network in networks:
        network[4].first, network[4].last = [network[0]], [network[6]]
    return networks


def in_step(ours, theirs, network, twin):
    """Each call gives the same, and leaves the same state and the same generator."""
    for seed, (x,) in enumerate(CALLS):
        torch.manual_seed(seed)
        expected = theirs(x), twin.state_dict(), torch.get_rng_state()
        torch.manual_seed(seed)
        found = ours(x), network.state_dict(), torch.get_rng_state()
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", STEADY | CHANGING)
def test_training_through_an_island(name):
    network, twin = twins((STEADY | CHANGING)[name])
    training = Training(network)
    in_step(training, lambda x: plain_training(twin, x), network, twin)
    assert network[4].calls == len(CALLS)
    if name in STEADY:
        assert training.traced.status == "traced, with islands: 4 (Own.forward)"


@pytest.mark.parametrize("name", STEADY | CHANGING)
def test_calling_through_an_island(name):
    network, twin = twins((STEADY | CHANGING)[name])
    traced = Traced(lambda x: [network(x)], [network])
    in_step(traced, lambda x: eager(lambda x: [twin(x)], [x]), network, twin)
    assert network[4].calls == len(CALLS)
    assert traced.replayed or name in CHANGING, traced.status


def keep(seen):
    return lambda *args: seen.append([x.clone() for x in torch.utils._pytree.tree_leaves(args[1:])])


HOOKS = {
    "after a layer": lambda net, seen: net[2].register_forward_hook(keep(seen)),
    "before a layer": lambda net, seen: net[1].register_forward_pre_hook(keep(seen)),
    "around the network": lambda net, seen: net.register_forward_hook(keep(seen)),
    "on two layers": lambda net, seen: [net[n].register_forward_hook(keep(seen)) for n in (0, 2)],
    "on a gradient": lambda net, seen: net[2].register_full_backward_hook(keep(seen)),
    "on a parameter": lambda net, seen: net[2].bias.register_hook(lambda x: seen.append(x) or -x),
    "after accumulating": lambda net, seen: net[0].bias.register_post_accumulate_grad_hook(
        lambda bias: seen.append(bias.grad.clone())
    ),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_sees_what_it_would_in_torch(name):
    network = block()
    twin, seen, expected = deepcopy(network), [], []
    HOOKS[name](network, seen), HOOKS[name](twin, expected)
    training = Training(network)
    in_step(training, lambda x: plain_training(twin, x), network, twin)
    torch.testing.assert_close(seen, expected)
    assert len(seen) >= len(CALLS)
    assert "traced, with islands" in training.traced.status
    assert "hook" in training.traced.status


def test_the_first_call_gives_the_bits_of_later_ones():
    network = around(STEADY["a block twice"]).eval()
    training = Training(network)
    torch.testing.assert_close(training(*CALLS[0]), training(*CALLS[0]), rtol=0, atol=0)


def test_a_known_block_inside_an_island_is_replayed():
    network = around(lambda self, x: self.kept.append(y := self.known(x)) or y)
    Training(network)(*CALLS[0])
    assert "Replayed" in network[4].kept[0].grad_fn.name()
    assert "_compiled_call_impl" not in vars(network[4].known)


def test_a_patched_function_makes_an_island_of_the_layer_that_calls_it(monkeypatch):
    network, calls = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), []
    traced = Traced(function := lambda x: [network(x)], [network])
    traced(*CALLS[0])
    monkeypatch.setattr(nn.functional, "relu", lambda x, inplace: calls.append(1) or x.sin())
    results = [traced(*arrays) for arrays in CALLS]
    assert len(calls) == len(CALLS)
    assert traced.status.startswith("traced, with islands: 1 (it calls ")
    assert_same(results[-1], eager(function, CALLS[-1]))


def test_an_error_in_an_island_is_raised_once_and_breaks_nothing():
    network = around(lambda self, x: x / 1 if self.calls % 4 != 1 else {}["missing"])
    traced = Traced(lambda x: [network(x)], [network])
    for count, arrays in enumerate(CALLS, 1):
        if count % 4 == 1:
            with pytest.raises(KeyError, match="missing"):
                traced(*arrays)
        else:
            traced(*arrays)
        assert network[4].calls == network[2].num_batches_tracked == count


def test_no_call_outlives_the_next():
    network = around(lambda self, x: self.kept.append(weakref.ref(x)) or self.known(x))
    training = Training(network)
    gc.disable()
    try:
        for arrays in CALLS:
            training(*arrays)
        assert not any(kept() is not None for kept in network[4].kept[1:])
    finally:
        gc.enable()


def test_asking_about_islands_runs_none():
    network, plain = around(STEADY["its argument"]), block()
    state = deepcopy(network.state_dict()), torch.get_rng_state()
    assert not Traced(lambda x: [network(x)], [network]).has_no_islands(*CALLS[0])
    assert Traced(lambda x: [plain(x)], [plain]).has_no_islands(*CALLS[0])
    torch.testing.assert_close((network.state_dict(), torch.get_rng_state()), state)
    assert network[4].calls == 0


def test_an_island_that_does_something_else_now_and_then_stays_fast_in_between():
    network = around(lambda self, x: x[: 5 - (self.calls % 4 == 0)])
    traced, replayed = Traced(lambda x: [network(x)], [network]), []
    for _ in range(40):
        traced(*CALLS[0])
        replayed.append(traced.replayed)
    assert replayed == [True, True, True, False] * 10
