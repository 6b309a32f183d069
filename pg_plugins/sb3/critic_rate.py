"""Gives the critic a learning rate of its own, through a parameter group of the optimiser."""

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from tensordict import TensorDict

from pg_plugins.functional.distributions import parameters
from pg_plugins.functional.natural_gradient import reached_by
from pg_plugins.sb3.inspection import set_mode
from pg_plugins.sb3.policies.native import blank_observation
from pg_plugins.sb3.policies.views import ActorView
from pg_plugins.sb3.policy_calls import latest_results
from pg_plugins.sb3.settings import require


def add_critic_group(policy: ActorCriticPolicy) -> None:
    """Move the weights that the actor does not use to a group of their own, unless that is done."""
    optimizer = policy.optimizer
    if any("critic" in group for group in optimizer.param_groups):
        return
    first, used = optimizer.param_groups[0], set(used_by_actor(policy))
    critic = [p for p in first["params"] if p.requires_grad and p not in used]
    first["params"] = [p for p in first["params"] if p in used or not p.requires_grad]
    optimizer.add_param_group(first | {"params": critic, "critic": True})


def set_critic_rate(optimizer: torch.optim.Optimizer, rate: float | None) -> None:
    """With None, the critic keeps the actor's rate. A negative rate of either is refused."""
    for group in optimizer.param_groups:
        name = "learning_rate"
        if rate is not None and "critic" in group:
            name, group["lr"] = "critic_learning_rate", rate
        # A schedule that ends at 0 may round to just below it.
        require(group["lr"] > -1e-12, name, "at least 0 throughout training", group["lr"])


def used_by_actor(policy: ActorCriticPolicy) -> list[torch.Tensor]:
    """The trainable parameters on which the action distribution depends."""
    training, latest = policy.training, latest_results(policy)
    set_mode(policy, False)
    with torch.enable_grad():
        batch = TensorDict({"observation": blank_observation(policy)}, [1])
        outputs = parameters(ActorView(policy).get_dist(batch), [1])
        weights = reached_by(outputs, list(policy.parameters()))
    vars(policy.action_dist).update(latest)
    set_mode(policy, training)
    return weights
