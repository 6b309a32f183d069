"""Steady steps per second beside the peers and the env alone, and the cost of a whole process."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import machine
from benchmarks.cases import ENV, PEERS, US, Cases, Options, Result, cell
from benchmarks.contenders import contender, model
from benchmarks.timing import paced, rates
from benchmarks.workloads import Workload, groups


def cases(options: Options) -> Cases:
    return {
        f"{group}: {workload}": partial(measure, workload, options)
        for group, workloads in groups(options.seed).items()
        for workload in workloads
    }


def measure(workload: Workload, options: Options) -> Result:
    libraries = options.libraries(*workload.peers)
    with ExitStack() as stack:
        if workload.vector == "subproc":
            stack.enter_context(machine.pinned(machine.CORES))
        speeds = _steady(workload, libraries, options)
        scripts = {
            name: machine.in_fresh_process(_script, name, workload)
            for name in (libraries if options.processes else ())
        }

    ratio, comparison, met = judged(workload, speeds)
    cells = {name: cell(speeds.get(name), "{:,.0f}") for name in (US, *PEERS, ENV)}
    cells["Ratio"] = comparison
    figures: dict[str, Any] = {"per_second": speeds, "ratio": ratio}
    if workload.flops:
        flops, peak = flops_per_step(workload), machine.matmul_rate()
        shares = ", ".join(f"{name} {speeds[name] * flops / peak:.0%}" for name in libraries)
        cells["Share of the matrix-product rate"] = f"{shares} of {peak / 1e9:.0f} GFLOP/s"
        figures |= {"flops_per_step": flops, "matmul_flops_per_second": peak}
    if scripts:
        cells["Process, steps"] = f"{workload.script_steps:,}"
        cells["Process, s"] = " / ".join(f"{x['seconds']:.1f}" for x in scripts.values())
        cells["Peak, MB"] = " / ".join(f"{x['peak_mb']:.0f}" for x in scripts.values())
        figures["processes"] = scripts
    target = cell(workload.target, "{:g}x") + cell(workload.env_bound, ", or {:g}x env")
    return Result(cells, figures, target, met)


def judged(workload: Workload, speeds: dict[str, float]) -> tuple[float | None, str, bool | None]:
    """Our speed over that of the peer that counts, the same in words, and whether it is enough."""
    rivals = workload.peers if workload.over_fastest else workload.peers[:1]
    rival = max((name for name in rivals if name in speeds), key=speeds.__getitem__, default=None)
    if rival is None:
        return None, "", None
    ratio = speeds[US] / speeds[rival]
    words = f"{ratio:.2f}x {rival}"
    met = None if workload.target is None else ratio >= workload.target
    if workload.env_bound:
        cost = speeds[ENV] / speeds[US]
        return ratio, f"{words}, {cost:.2f}x env's cost", met or cost <= workload.env_bound
    return ratio, words, met


def flops_per_step(workload: Workload) -> int:
    """What PPO needs in matrix products: a pass to act, then one forward and back each epoch."""
    agent = model("SB3", workload)
    observation, _ = agent.policy.obs_to_tensor(agent.observation_space.sample())
    with FlopCounterMode(display=False) as acting, torch.no_grad():
        action, _, _ = agent.policy(observation)
    with FlopCounterMode(display=False) as updating:
        value, log_prob, _ = agent.policy.evaluate_actions(observation, action)
        (value + log_prob).sum().backward()
    return acting.get_total_flops() + agent.n_epochs * updating.get_total_flops()


def _steady(workload: Workload, libraries: tuple[str, ...], options: Options) -> dict[str, float]:
    turns = dict.fromkeys(libraries, options.seconds) | {ENV: options.seconds / 2}
    with ExitStack() as stack:
        runs = {
            name: paced(stack.enter_context(contender(name, workload)), seconds)
            for name, seconds in turns.items()
        }
        return rates(runs, options.rounds)


def _script(library: str, workload: Workload) -> int:
    with contender(library, workload) as train:
        return train(workload.script_steps)
