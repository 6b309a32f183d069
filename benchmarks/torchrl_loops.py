"""Eager TorchRL training loops, on TorchRL's own env wrapper and collector."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torch.distributions import Categorical, Distribution
from torchrl.collectors import Collector
from torchrl.envs import DoubleToFloat, GymEnv, TransformedEnv
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from benchmarks.timing import Work
from pg_plugins import NPG, REINFORCE
from pg_plugins.optim import NaturalGradientStep


def networks(inputs: int, outputs: int, continuous: bool) -> tuple[Any, Any]:
    """An actor and a critic of TorchRL's own modules, as large as SB3's default ones."""
    body = MLP(inputs, outputs, num_cells=[64, 64])
    keys: Any = ["logits"]
    distribution: Any = Categorical
    if continuous:
        body = nn.Sequential(body, AddStateIndependentNormalScale(outputs))
        keys, distribution = ["loc", "scale"], IndependentNormal
    module = TensorDictModule(body, ["observation"], keys)
    actor = ProbabilisticActor(module, keys, distribution_class=distribution, return_log_prob=True)
    return actor, ValueOperator(MLP(inputs, 1, num_cells=[64, 64]))


def stock_ppo(env_id: str) -> Work:
    """TorchRL's PPO, with the settings of SB3's defaults."""
    env = _env(env_id)
    inputs, spec = env.observation_spec["observation"].shape[-1], env.action_spec
    continuous = spec.dtype.is_floating_point
    actor, critic = networks(inputs, spec.shape[-1] if continuous else spec.n, continuous)
    estimator = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    loss = ClipPPOLoss(actor, critic, loss_critic_type="l2", normalize_advantage=True)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4, eps=1e-5)

    def update(batch: TensorDictBase) -> None:
        for _ in range(10):
            for rows in torch.randperm(len(batch)).split(64):
                descend(loss(batch[rows]), optimizer, 0.5)

    return _loop(env, actor, estimator, 2048, update)


def our_parts(model: Any, env_id: str) -> Work:
    """A model's actor, estimator, loss and optimiser, with nothing traced."""
    loss, optimizer = model.loss_module, model.policy.optimizer

    def update(batch: TensorDictBase) -> None:
        if not isinstance(model, NPG):
            return descend(loss(batch), optimizer, model.max_grad_norm)
        NaturalGradientStep(loss, trace=False)(batch)
        for _ in range(model.n_critic_updates):
            for rows in torch.randperm(len(batch)).split(model.batch_size):
                descend(loss(batch[rows]).select("loss_critic"), optimizer, torch.inf)
        return None

    # A collector counts steps, so REINFORCE gets about as many as its episodes hold.
    frames = 1024 if isinstance(model, REINFORCE) else model.n_steps
    return _loop(_env(env_id), model.actor, model.advantage_module, frames, update)


def _env(env_id: str) -> TransformedEnv:
    return TransformedEnv(GymEnv(env_id, categorical_action_encoding=True), DoubleToFloat())


def _loop(env: Any, actor: Any, estimator: Any, frames: int, update: Any) -> Work:
    batches = iter(Collector(env, actor, frames_per_batch=frames))

    @unvalidated()
    def train(steps: int) -> int:
        for _ in range(rollouts := max(steps // frames, 1)):
            with torch.no_grad():
                batch = estimator(next(batches))
            update(batch)
        return rollouts * frames

    return train


@contextmanager
def unvalidated() -> Iterator[None]:
    """Distributions do not check their arguments, as in a process that imports only TorchRL."""
    validate = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validate)


def descend(terms: TensorDictBase, optimizer: torch.optim.Optimizer, max_norm: float) -> None:
    optimizer.zero_grad()
    loss: Any = sum(x for name, x in terms.items() if name.startswith("loss_"))
    loss.backward()
    nn.utils.clip_grad_norm_([p for g in optimizer.param_groups for p in g["params"]], max_norm)
    optimizer.step()
