import copy
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch import nn, optim

from pg_plugins.functional.errors import NotFinite
from pg_plugins.optim import GradientStep


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, batch):
        error = self.net(batch["x"]) - batch["nested", "y"]
        return TensorDict({"loss_fit": error.square().mean(), "bias": error.mean().detach()})


def batches(count, shape=(6,)):
    torch.manual_seed(0)
    for _ in range(count):
        x = torch.randn(*shape, 3)
        yield TensorDict({"x": x, "nested": {"y": x.sum(-1, keepdim=True)}}, shape)


def two_groups(parameters):
    first, *rest = parameters
    return optim.Adam([{"params": rest[::-1], "lr": 0.03}, {"params": [first]}], 0.01)


@pytest.mark.parametrize("shape", [(6,), (2, 4)])
@pytest.mark.parametrize(
    ("make", "path"),
    [
        (partial(optim.Adam, lr=0.01), "fused"),
        (partial(optim.Adam, lr=0.01, amsgrad=True, weight_decay=0.1, maximize=True), "fused"),
        (partial(optim.AdamW, lr=0.01, weight_decay=0.5), "fused"),
        (partial(optim.RMSprop, lr=0.01), "fused"),
        (partial(optim.RMSprop, lr=0.01, alpha=0.9, weight_decay=0.1, maximize=True), "fused"),
        (partial(optim.RMSprop, lr=0.01, momentum=0.5, centered=True), "fused"),
        (partial(optim.SGD, lr=0.1), "fused"),
        (partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5, weight_decay=0.1), "fused"),
        (two_groups, "fused"),
        (partial(optim.Adagrad, lr=0.1), "eager: Adagrad has a step of its own"),
    ],
)
def test_equals_backward_clip_and_step(make, path, shape):
    torch.manual_seed(0)
    loss = Regression()
    plain = copy.deepcopy(loss)
    step = GradientStep(loss, make(loss.parameters()), max_grad_norm=2.0)
    optimizer = make(plain.parameters())
    for batch in batches(6, shape):
        stats, expected = step(batch), plain(batch)
        optimizer.zero_grad()
        expected["loss_fit"].backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 2.0)
        optimizer.step()
        expected.update({"loss": expected["loss_fit"], "grad_norm": norm})
        assert stats == pytest.approx({k: x.item() for k, x in expected.items()}, abs=1e-5)
    close = partial(torch.testing.assert_close, atol=1e-5, rtol=1e-5)
    close(loss.state_dict(), plain.state_dict())
    close(step.optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    close([p.grad for p in loss.parameters()], [p.grad for p in plain.parameters()])
    assert step.status == {
        "gradient": "traced, with islands: Regression.forward",
        "optimizer": path,
    }


def test_parameters_keep_their_memory():
    loss = Regression()
    alias = loss.net[0].weight.data
    step = GradientStep(loss, optim.Adam(loss.parameters()))
    for batch in batches(3):
        step(batch)
    assert alias.equal(loss.net[0].weight)


def test_a_scheduler_sets_the_rate():
    loss = Regression()
    optimizer = optim.SGD(loss.parameters(), 0.1)
    step, scheduler = GradientStep(loss, optimizer), optim.lr_scheduler.StepLR(optimizer, 3, 0.0)
    moved = []
    for batch in batches(5):
        before = loss.net[0].weight.clone()
        step(batch)
        scheduler.step()
        moved.append(not loss.net[0].weight.equal(before))
    assert moved == [True, True, True, False, False]
    assert step.status["optimizer"] == "fused"


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("cause", ["loss_fit is nan", "a weight is no longer finite"])
def test_an_overflow_keeps_the_weights(cause, trace):
    loss = Regression()
    step = GradientStep(loss, optim.SGD(loss.parameters(), 0.1), trace=trace)
    *good, bad = batches(3)
    for batch in good:
        step(batch)
    before = copy.deepcopy(loss.state_dict())
    if "loss" in cause:
        bad["x"][0, 0] = torch.nan
    else:
        step.optimizer.param_groups[0]["lr"] = 1e38
    with pytest.raises(NotFinite, match=cause):
        step(bad)
    torch.testing.assert_close(loss.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("edit_at", [1, 4])
def test_weights_that_have_taken_different_numbers_of_steps_keep_their_own_counts(edit_at):
    torch.manual_seed(0)
    losses = [loss := Regression(), copy.deepcopy(loss)]
    for each, trace in zip(losses, (True, False), strict=True):
        step = GradientStep(each, optim.Adam(each.parameters(), 0.01), trace=trace)
        for n, batch in enumerate(batches(7)):
            if n == edit_at:
                step.optimizer.state[each.net[0].bias]["step"].fill_(50)
            step(batch)
        assert step.optimizer.state[each.net[0].bias]["step"] == 50 + 7 - edit_at
    torch.testing.assert_close(*(x.state_dict() for x in losses), atol=1e-6, rtol=1e-5)


def tie(loss):
    loss.net[2].weight.data = loss.net[0].bias.data[None]
    return loss.parameters()


def transpose(loss):
    loss.net[0].weight.data = loss.net[0].weight.data.t().contiguous().t()
    return loss.parameters()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    ("weights_of", "path"),
    [
        (lambda loss: [*loss.parameters(), loss.net[0].bias], "eager: it has a weight twice"),
        (tie, "eager: it has a weight twice"),
        (transpose, "fused"),
    ],
)
def test_weights_that_lie_oddly_in_memory_move_as_in_torch(weights_of, path):
    torch.manual_seed(0)
    losses = [loss := Regression(), copy.deepcopy(loss)]
    for each, trace in zip(losses, (False, True), strict=True):
        step = GradientStep(each, optim.Adam(weights_of(each), 0.01), trace=trace)
        for batch in batches(5):
            step(batch)
    torch.testing.assert_close(*(x.state_dict() for x in losses), atol=1e-6, rtol=1e-5)
    assert step.status["optimizer"] == path
    assert step._stepper.stayed_finite() == (path == "fused")  # Only a traced step can tell.


def test_an_overflow_is_noticed_once_torch_has_taken_over_the_steps(monkeypatch):
    loss = Regression()
    step = GradientStep(loss, optim.SGD(loss.parameters(), 0.1))
    for batch in batches(3):
        step(batch)
    monkeypatch.setattr(step.optimizer, "zero_grad", lambda: None)
    step.optimizer.param_groups[0]["lr"] = 1e38
    with pytest.raises(NotFinite, match="a weight is no longer finite"):
        step(batch)


def test_the_status_says_when_a_step_was_left_to_the_optimiser():
    loss = Regression()
    step = GradientStep(loss, optim.SGD(loss.parameters(), 0.01), max_grad_norm=0.1)
    for batch, rate in zip(batches(3), (0.01, 2, 0.01), strict=True):
        step.optimizer.param_groups[0]["lr"] = rate
        step(batch)
        expected = "eager: its learning rate is above 1" if rate > 1 else "fused"
        assert step.status["optimizer"] == expected
