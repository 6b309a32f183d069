"""What each part of the speed benchmark provides: named cases, each of which measures one row."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

US, ENV = "pg_plugins", "env alone"
PEERS = ("SB3", "SBX", "TorchRL", "Rejax")  # "SB3" includes sb3-contrib
# The `benchmark` extra cannot bring Rejax, whose requirements conflict with ours.
INSTALLED = PEERS if find_spec("rejax") else PEERS[:-1]


@dataclass(frozen=True)
class Options:
    rounds: int = 3
    seconds: float = 0.5  # of one contender's turn
    peers: tuple[str, ...] = INSTALLED
    seed: int = 0
    processes: bool = False

    def libraries(self, *peers: str) -> tuple[str, ...]:
        """Us, and those of a row's peers that were asked for."""
        return (US, *(peer for peer in peers if peer in self.peers))


@dataclass(frozen=True)
class Result:
    cells: dict[str, str]  # as printed, by column
    figures: dict[str, Any]  # as saved
    target: str
    met: bool | None  # None if there is no target, or no peer to judge it by


# By name. The part before the colon is the group, which gets a table of its own.
Cases = dict[str, Callable[[], Result]]


def cell(value: float | None, pattern: str) -> str:
    return "" if value is None else pattern.format(value)


def beside(speeds: dict[str, float], peer: str, target: float, unit: str) -> Result:
    """The row for a short call, from each side's calls per second."""
    ratio = speeds[US] / speeds[peer] if peer in speeds else None
    cells = {f"{name}, {unit}": f"{1e6 / speed:,.1f}" for name, speed in speeds.items()}
    return Result(
        cells | {"Ratio": cell(ratio, "{:.2f}x")},
        {"per_second": speeds, "ratio": ratio},
        f"{target:g}x",
        None if ratio is None else ratio >= target,
    )
