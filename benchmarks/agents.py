"""Multi-agent PPO on VMAS: the example's returns, and our update beside TorchRL's own loop."""

import argparse
import io
import re
from contextlib import redirect_stdout
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import MultiAgentGAE

from benchmarks import machine
from benchmarks.timing import header, paced, rates, repeated, row
from benchmarks.torchrl_loops import descend, unvalidated

EXAMPLE = Path(__file__).parents[1] / "examples/mappo.py"
SEEDS = 101, 102, 103
EPISODE = 80  # steps, at most
# Changes to the example: its text, and the size of a minibatch.
UPDATES = {
    "The example": ({}, 128),
    "Weights of its own for each agent": ({'"share_params": True': '"share_params": False'}, 128),
    "Minibatches of 32": ({}, 32),
    "Minibatches of 512": ({}, 512),
    "256x256 networks, minibatches of 400": ({"[64, 64]": "[256, 256]"}, 400),
}


def source(method: str) -> str:
    code = EXAMPLE.read_text()
    return re.sub(r".*\n# TRPO: ", "", code) if method == "TRPO" else code


def example(method: str, edits: dict[str, str] | None = None, **constants: int) -> Any:
    """Runs the example with some of its text or constants changed, and returns its variables."""
    code, names = source(method), dict[str, Any]()
    for old, new in (edits or {}).items():
        code = code.replace(old, new)
    changes = "".join(f"{name} = {value}\n" for name, value in constants.items())
    with redirect_stdout(io.StringIO()):
        exec(code.replace("torch.manual_seed(", f"{changes}torch.manual_seed("), names)
    return SimpleNamespace(**names)


def update_rates(edits: dict[str, str], batch_size: int, rounds: int) -> dict[str, float]:
    """Updates per second, each with its advantages, from the same weights and the same rollout."""
    run = example("PPO", edits, ROLLOUTS=1)
    actor, critic = deepcopy((run.actor, run.critic))
    estimator = MultiAgentGAE(gamma=0.95, lmbda=0.9, value_network=critic)
    terms = {"entropy_bonus": False, "critic_coeff": 0.5, "loss_critic_type": "l2"}
    loss = ClipPPOLoss(actor, critic, **terms, **run.for_each_agent)
    for part in estimator, loss:
        part.set_keys(**run.keys)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3)
    start = deepcopy(run.loss.state_dict()), deepcopy(loss.state_dict())

    def ours() -> None:
        run.loss.load_state_dict(start[0])
        run.learner.update(run.estimator(run.rollout), n_epochs=8, batch_size=batch_size)

    @unvalidated()
    def theirs() -> None:
        loss.load_state_dict(start[1])
        with torch.no_grad():
            data = estimator(run.rollout.copy()).reshape(-1)
        for _ in range(8):
            for rows in torch.randperm(len(data)).split(batch_size):
                descend(loss(data[rows]), optimizer, 1.0)

    timed = partial(paced, seconds=0.3)
    return rates({"ours": timed(repeated(ours)), "TorchRL": timed(repeated(theirs))}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=["updates", "returns"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    machine.prepare()
    if options.table != "returns":
        header("Milliseconds for an update", "Ours", "TorchRL", "Ratio")
        for name, case in UPDATES.items():
            ours, theirs = update_rates(*case, options.rounds).values()
            row([name, f"{1000 / ours:.0f}", f"{1000 / theirs:.0f}", f"{ours / theirs:.1f}x"])
    if options.table != "updates":
        header(f"An agent's reward in the first and last {EPISODE} steps", *map(str, SEEDS))
        for method in "PPO", "TRPO":
            row([method, *(_first_and_last(example(method, SEED=seed)) for seed in SEEDS)])


def _first_and_last(run: Any) -> str:
    sums = torch.tensor(run.rewards).reshape(-1, EPISODE // run.STEPS).mean(1) * EPISODE
    return f"{sums[0]:.2f} to {sums[-1]:.2f}"


if __name__ == "__main__":
    main()
