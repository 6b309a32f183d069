"""What the speed benchmark trains."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env: str
    note: str = "defaults"
    settings: dict[str, Any] = field(default_factory=dict)
    n_envs: int = 1
    steps: int = 8192  # in each timed round
    peers: tuple[str, ...] = ("SB3",)  # the ratio is to the first

    def __str__(self) -> str:
        return f"{self.algorithm}, {self.env}, {self.note}"


def _network(widths: list[int], activation: type[nn.Module]) -> dict[str, Any]:
    return {"policy_kwargs": {"net_arch": widths, "activation_fn": activation}}


_ALL = ("SB3", "SBX", "TorchRL")
_CLASSIC = (
    "CartPole-v1",
    "Pendulum-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Acrobot-v1",
)

WORKLOADS = [
    Workload("PPO", "CartPole-v1", peers=_ALL),
    Workload("PPO", "HalfCheetah-v5", peers=_ALL),
    Workload("PPO", "CartPole-v1", "32 ReLU", _network([32], nn.ReLU)),
    Workload("PPO", "CartPole-v1", "3 x 48 ELU", _network([48] * 3, nn.ELU)),
    Workload("PPO", "Pendulum-v1", "2 x 128 SiLU", _network([128] * 2, nn.SiLU)),
    Workload("PPO", "MountainCar-v0", "batch 100", {"batch_size": 100}),
    Workload("PPO", "CartPole-v1", "4 envs", n_envs=4, peers=("SB3", "SBX")),
    *(Workload(name, env) for name in ("A2C", "TRPO") for env in _CLASSIC),
    *(
        Workload(name, "CartPole-v1", steps=4096, peers=("TorchRL",))
        for name in ("REINFORCE", "ActorCritic", "NPG")
    ),
]
