"""The update of a hand-built TorchRL loop: `GradientStep` beside the same loss in eager torch."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.cases import US, Cases, Options, Result, beside
from benchmarks.timing import paced, rates, repeated


def cases(options: Options) -> Cases:
    return {
        f"update: {loss}, {actions}": partial(_measure, loss, actions == "Gaussian", options)
        for loss in ("our PPOClipLoss", "stock ClipPPOLoss")
        for actions in ("categorical", "Gaussian")
    }


def _measure(loss_name: str, continuous: bool, options: Options) -> Result:
    # Imported here, so that the fresh processes of other rows do not load them.
    from tensordict import TensorDict
    from torchrl.objectives import ClipPPOLoss

    from benchmarks.torchrl_loops import descend, networks, unvalidated
    from pg_plugins.objectives import PPOClipLoss
    from pg_plugins.optim import GradientStep

    stock = partial(ClipPPOLoss, loss_critic_type="l2")
    kind = stock if loss_name.startswith("stock") else PPOClipLoss

    def parts() -> tuple[Any, torch.optim.Optimizer, TensorDict]:
        torch.manual_seed(0)
        actor, critic = networks(8, 4, continuous)
        loss = kind(actor, critic, normalize_advantage=True)
        widths = {"observation": 8, "advantage": 1, "value_target": 1}
        batch = TensorDict({key: torch.randn(64, width) for key, width in widths.items()}, [64])
        with torch.no_grad():
            batch = actor(batch).select(*widths, "action", "action_log_prob")
        # So low a rate that thousands of steps on one batch stay near the policy that drew it.
        return loss, torch.optim.Adam(loss.parameters(), 1e-6), batch

    with unvalidated():
        our_loss, our_optimizer, our_batch = parts()
        step = GradientStep(our_loss, our_optimizer, max_grad_norm=0.5)
        loss, optimizer, batch = parts()
        calls: dict[str, Any] = {
            US: partial(step, our_batch),
            "eager": lambda: descend(loss(batch), optimizer, 0.5),
        }
        runs = {name: paced(repeated(call), options.seconds / 2) for name, call in calls.items()}
        result = beside(rates(runs, options.rounds), "eager", 5, "µs")
    return replace(result, cells=result.cells | {"Path": ", ".join(step.status.values())})
