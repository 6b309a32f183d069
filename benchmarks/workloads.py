"""What the speed benchmark trains, by group, and how fast each should be."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from torch import nn

from benchmarks import envs, own_code


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env: str | Callable[[], gym.Env]
    note: str = "defaults"
    settings: dict[str, Any] = field(default_factory=dict)
    n_envs: int = 1
    policy: str | type = "MlpPolicy"
    vector: envs.Vector = "dummy"
    normalize: bool = False
    callback: type[BaseCallback] | None = None
    loss: Callable[[], type] | None = None  # makes our `loss_class`; the peers keep their own
    peers: tuple[str, ...] = ("SB3",)
    target: float | None = None  # our speed over the first peer's
    over_fastest: bool = False  # whether the target is over the fastest peer instead
    env_bound: float | None = None  # It is also enough to take this many times the env's own time.
    flops: bool = False  # whether to state the share of the machine's matrix-product rate
    script_steps: int = 20_480  # what a whole process trains for

    def __str__(self) -> str:
        env = self.env if isinstance(self.env, str) else self.env.__name__.lower()
        return f"{self.algorithm}, {env}, {self.note}"


class ReadsLocals(BaseCallback):
    total = 0.0

    def _on_step(self) -> bool:
        self.total += float(self.locals["rewards"][0]) + self.locals["values"][0].item()
        self.total += self.locals["dones"][0] + len(self.locals["infos"][0])
        return True


# With the name of each in `jax.nn`, for SBX.
ACTIVATIONS = {nn.Tanh: "tanh", nn.ReLU: "relu", nn.ELU: "elu", nn.SiLU: "silu"}
CARTPOLE, CHEETAH, PENDULUM = "CartPole-v1", "HalfCheetah-v5", "Pendulum-v1"
_CLASSIC = (CARTPOLE, PENDULUM, "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1")

# SBX has PPO, for flat observations and networks of its own, and without gSDE's learnt noise.
_ppo = partial(Workload, "PPO", peers=("SB3", "SBX"))

_ZOO_CARTPOLE = {
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "learning_rate": 1e-3,  # The zoo anneals it, but each timed turn would be at the end.
}
_ZOO_ACROBOT = {"n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94}
_ZOO_PENDULUM = {
    "n_steps": 1024,
    "gamma": 0.9,
    "learning_rate": 1e-3,
    "use_sde": True,
    "sde_sample_freq": 4,
}
_ZOO_LSTM = {
    "ortho_init": False,
    "activation_fn": nn.ReLU,
    "lstm_hidden_size": 64,
    "net_arch": {"pi": [64], "vf": [64]},
}


def groups(seed: int) -> dict[str, list[Workload]]:
    generator = random.Random(seed)
    headline = partial(_ppo, peers=("SB3", "SBX", "TorchRL"), script_steps=100_000)
    drawn = [_drawn(name, generator) for name in ("PPO", "A2C", "TRPO") * 2]
    return {
        "headline": [headline(CARTPOLE, target=20), headline(CHEETAH, target=10)],
        "small": _each(_small(), target=10, env_bound=1.5),
        "random": _each(drawn, target=10, env_bound=1.5),
        "features": _each(_features(), target=8, env_bound=1.5),
        "own code": _own_code(),
        "many": _each(_many(), target=2, over_fastest=True, env_bound=1.3),
        "compiled env": _beside_rejax(),
        "large": _each(_large(), target=1.5, flops=True),
        "masks": [Workload("MaskablePPO", envs.Masked, target=8)],
        "recurrent": _each(_recurrent(), policy="MlpLstmPolicy", script_steps=4096),
        "others": [
            Workload(name, CARTPOLE, peers=("TorchRL",))
            for name in ("REINFORCE", "ActorCritic", "NPG")
        ],
    }


def _each(workloads: list[Workload], **shared: Any) -> list[Workload]:
    return [replace(workload, **shared) for workload in workloads]


def _network(widths: list[int], activation: type[nn.Module] = nn.Tanh) -> dict[str, Any]:
    return {"policy_kwargs": {"net_arch": widths, "activation_fn": activation}}


def _small() -> list[Workload]:
    return [
        _ppo(CARTPOLE, "32 ReLU", _network([32], nn.ReLU)),
        _ppo(CARTPOLE, "48x48x48 ELU", _network([48] * 3, nn.ELU)),
        _ppo(PENDULUM, "128x128 SiLU", _network([128] * 2, nn.SiLU)),
        _ppo("MountainCar-v0", "batch 100", {"batch_size": 100}),
        _ppo(CARTPOLE, "4 envs", {"n_steps": 512}, n_envs=4),
        *(Workload(name, env) for name in ("A2C", "TRPO") for env in _CLASSIC),
    ]


def _drawn(algorithm: str, generator: random.Random) -> Workload:
    choose = generator.choice
    env, n_envs = choose(_CLASSIC), choose((1, 2, 3, 4))
    widths = [choose((16, 24, 32, 48, 64, 96, 128)) for _ in range(choose((1, 2, 3)))]
    activation = choose(list(ACTIVATIONS))
    if algorithm == "A2C":  # its batch is its rollout
        settings = {"n_steps": choose((5, 8, 16, 32))}
        batch = settings["n_steps"] * n_envs
    else:
        batch = choose((32, 64, 100, 128, 256))
        settings = {"n_steps": 2048 // n_envs, "batch_size": batch}
    note = f"{'x'.join(map(str, widths))} {activation.__name__}, n_envs {n_envs}, batch {batch}"
    make = _ppo if algorithm == "PPO" else partial(Workload, algorithm)
    return make(env, note, settings | _network(widths, activation), n_envs)


def _features() -> list[Workload]:
    return [
        Workload("PPO", PENDULUM, "gSDE", {"use_sde": True, "sde_sample_freq": 4}),
        _ppo(PENDULUM, "VecNormalize", normalize=True),
        Workload("PPO", envs.dict_cartpole, "Dict observations", policy="MultiInputPolicy"),
        _ppo(CARTPOLE, "callback reads locals", callback=ReadsLocals),
    ]


def _own_code() -> list[Workload]:
    def extractor(note: str, kind: type, target: int) -> Workload:
        settings = {"policy_kwargs": {"features_extractor_class": kind}}
        return Workload("PPO", CARTPOLE, note, settings, target=target)

    return [
        extractor("residual extractor", own_code.Residual, 4),
        extractor("extractor with state, a branch and noise", own_code.Stateful, 4),
        Workload("PPO", CARTPOLE, "forward hook", policy=own_code.Hooked, target=4),
        Workload("PPO", CARTPOLE, "own policy_terms", loss=own_code.loss_with_a_term, target=4),
        Workload(
            "PPO", CARTPOLE, "own forward of the loss", loss=own_code.loss_with_decay, target=4
        ),
        *(
            Workload("PPO", CARTPOLE, name, loss=partial(own_code.torchrl_loss, name), target=4)
            for name in ("ClipPPOLoss", "KLPENPPOLoss")
        ),
        extractor("GRU extractor", own_code.Recurrent, 2),
        extractor("attention extractor", own_code.Attending, 2),
        Workload("PPO", own_code.shaped_cartpole, "own env wrapper", target=6),
        *(
            replace(extractor("residual extractor", own_code.Residual, 1), algorithm=name)
            for name in ("A2C", "TRPO")
        ),
    ]


def _many() -> list[Workload]:
    def cartpoles(n_envs: int, note: str = "", **options: Any) -> Workload:
        settings = {"n_steps": max(2048 // n_envs, 32), "batch_size": 8 * n_envs}
        return _ppo(CARTPOLE, f"{n_envs} envs{note}", settings, n_envs, **options)

    return [
        *map(cartpoles, (8, 64, 256)),
        cartpoles(8, ", SubprocVecEnv", vector="subproc"),
        cartpoles(64, ", Gymnasium sync", vector="sync"),
        cartpoles(256, ", Gymnasium native", vector="vector_entry_point"),
        _ppo(CARTPOLE, "zoo", _ZOO_CARTPOLE, 8),
        _ppo("Acrobot-v1", "zoo", _ZOO_ACROBOT, 16, normalize=True),
        Workload("PPO", PENDULUM, "zoo", _ZOO_PENDULUM, 4),
    ]


def _beside_rejax() -> list[Workload]:
    ppo = partial(Workload, "PPO", CARTPOLE, peers=("Rejax",))
    many = {"n_steps": 32, "batch_size": 1024, "n_epochs": 4}
    return [
        ppo(target=0.7),
        ppo("256 envs, Gymnasium native", many, 256, vector="vector_entry_point", target=2),
    ]


def _large() -> list[Workload]:
    def wide(width: int, batch: int) -> Workload:
        settings = {"n_steps": 128, "batch_size": batch} | _network([width] * 2)
        return _ppo(CHEETAH, f"{width}x{width}, batch {batch}", settings, 16)

    atari = {"n_steps": 32, "batch_size": 256, "n_epochs": 4}
    return [
        wide(256, 512),
        wide(512, 2048),
        Workload("PPO", envs.pixels, "NatureCNN", atari, 8, "CnnPolicy", script_steps=2048),
    ]


def _recurrent() -> list[Workload]:
    blind = partial(Workload, "RecurrentPPO", envs.cartpole_without_velocities)
    return [
        blind(target=5),
        blind("zoo", _ZOO_CARTPOLE | {"policy_kwargs": _ZOO_LSTM}, 8, normalize=True, target=5),
        Workload("RecurrentPPO", PENDULUM, target=5),
        Workload("RecurrentPPO", CHEETAH, target=2),  # Its episodes are far longer than a rollout.
    ]
