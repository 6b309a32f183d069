"""A Stable-Baselines3 policy as TorchRL modules, which share its parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModule, dispatch
from tensordict.nn.probabilistic import interaction_type
from tensordict.utils import NestedKey
from torch import Tensor
from torch import distributions as D
from torchrl.data import Unbounded
from torchrl.envs import TensorDictPrimer

from pg_plugins.functional.actions import Product, ScaledBeta
from pg_plugins.functional.distributions import squashed_log_prob
from pg_plugins.functional.surrogates import sampled_entropy
from pg_plugins.sb3.inspection import is_our_own, is_row_wise
from pg_plugins.sb3.policies import context
from pg_plugins.sb3.policies.context import (
    ACTION_MASK,
    IS_INIT,
    MEMORY,
    STEP_INDEX,
    Context,
    is_recurrent,
)
from pg_plugins.sb3.policies.native import TorchRLPolicy
from pg_plugins.tracing.islands import hook_tables


def observation_keys(space: spaces.Space) -> list[NestedKey]:
    """Where a tensordict holds an observation: one entry, or one for each key of a Dict."""
    if isinstance(space, spaces.Dict):
        return [("observation", key) for key in space.spaces]
    return ["observation"]


class _View(TensorDictModule):
    module: ActorCriticPolicy

    def __init__(
        self, policy: ActorCriticPolicy, out_keys: Sequence[str], also: Sequence[str] = ()
    ) -> None:
        memory = [("next", key) for key in MEMORY if is_recurrent(policy)]
        in_keys = [*observation_keys(policy.observation_space), *also]
        super().__init__(policy, in_keys, [*out_keys, *memory])

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """The transform that makes a TorchRL env carry the policy's memory from step to step."""
        blank = context.blank_memory(self.module, 1) if is_recurrent(self.module) else {}
        specs = {key: Unbounded(blank[key].shape[1:]) for key in MEMORY if blank}
        return TensorDictPrimer(specs, expand_specs=True)

    def _observations(self, batch: TensorDictBase) -> tuple[PyTorchObs, torch.Size]:
        """The observations as rows, and the shape that their leading axes had."""
        observation: Any = batch["observation"]
        space: Any = self.module.observation_space
        if isinstance(observation, Tensor):
            shape = _leading_shape(observation, space, batch.shape)
            return _rows(observation, shape), shape
        key = next(iter(space.spaces))
        shape = _leading_shape(observation[key], space[key], batch.shape)
        return {key: _rows(observation[key], shape) for key in space.spaces}, shape

    def _context(self, batch: TensorDictBase, shape: torch.Size) -> Context:
        """The batch's masks and memory, as rows. Memory that it lacks is blank."""
        keys, blank = context.context_keys(self.module), {}
        if is_recurrent(self.module):
            if MEMORY[0] not in batch and IS_INIT in batch and not batch[IS_INIT].all():
                raise ValueError(
                    "The policy's memory is missing in the middle of an episode. Add the "
                    "transform `actor.make_tensordict_primer()` to the env."
                )
            keys, blank = (*keys, STEP_INDEX), context.blank_memory(self.module, shape.numel())
        return blank | {key: _rows(batch[key], shape) for key in keys if key in batch}

    def _sequences(self, batch: TensorDictBase, shape: torch.Size) -> Context:
        """`_context`. With no index, a row follows the one before if it took over its memory."""
        given = self._context(batch, shape)
        if IS_INIT not in given or STEP_INDEX in given or ("next", MEMORY[0]) not in batch:
            return given
        handed_on = _rows(batch["next", MEMORY[0]], shape).roll(1, 0)
        breaks = (given[MEMORY[0]] != handed_on).flatten(1).any(1)
        return {**given, STEP_INDEX: (1 + breaks).cumsum(0)}

    def _step(self, batch: TensorDictBase, deterministic: bool) -> list[Tensor]:
        """Actions, values and log-probabilities. Any new memory is written into the batch."""
        observations, shape = self._observations(batch)
        outputs = context.act(self.module, observations, self._context(batch, shape), deterministic)
        shaped = [output.reshape((*shape, *output.shape[1:])) for output in outputs]
        for key, state in zip(MEMORY, shaped[3:], strict=False):
            batch.set(("next", key), state)
        return shaped[:3]


class CriticView(_View):
    """Reads ``"observation"`` and writes ``"state_value"``."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        super().__init__(policy, ["state_value"], _memory_keys(policy))

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if is_recurrent(self.module) and STEP_INDEX not in tensordict:
            return tensordict.set("state_value", self._step(tensordict, deterministic=True)[1])
        observations, shape = self._observations(tensordict)
        values = context.values(self.module, observations, self._context(tensordict, shape))
        return tensordict.set("state_value", values.reshape(*shape, 1))


class QView(_View):
    """Reads ``"observation"`` and ``"action"``, and writes ``"state_action_value"``."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        super().__init__(policy, ["state_action_value"], also=["action"])

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        observations, shape = self._observations(tensordict)
        actions = policy_actions(self.module, _rows(tensordict["action"], shape))
        values = self.module.predict_q(observations, actions)  # type: ignore[operator]
        return tensordict.set("state_action_value", values.reshape(*shape, 1))


class ActorView(_View):
    """Reads ``"observation"``, and writes ``"action"`` and ``"action_log_prob"``.

    It samples, unless TorchRL's exploration type says otherwise. Actions are not clipped. A policy
    with masks or memory also reads the keys of :mod:`pg_plugins.sb3.policies.context`, and writes
    its new memory under ``"next"``. Give the env :meth:`make_tensordict_primer` to carry it. A loss
    then differentiates through every run of consecutive steps in its batch.
    """

    # TorchRL's losses and its V-trace look for these, which a `ProbabilisticActor` has.
    default_interaction_type, num_samples = InteractionType.RANDOM, None
    dist_sample_keys, log_prob_keys = ("action",), ("action_log_prob",)

    def __init__(self, policy: ActorCriticPolicy) -> None:
        super().__init__(policy, ["action", "action_log_prob"], context.context_keys(policy))

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        deterministic = interaction_type() not in (None, InteractionType.RANDOM)
        action, _, log_prob = self._step(tensordict, deterministic)
        return tensordict.set("action", action).set("action_log_prob", log_prob)

    def get_dist(self, tensordict: TensorDictBase) -> D.Distribution:
        """A new torch distribution of flat actions, which later calls leave alone."""
        observations, shape = self._observations(tensordict)
        given = self._sequences(tensordict, shape)
        return as_torch(context.distribution(self.module, observations, given), shape)

    def evaluate_with(
        self, critic: Any, batch: TensorDictBase, action: Tensor, unsquashed: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Log-probabilities, entropies and the critic's values, by ``evaluate_actions``."""
        policy, (observations, shape) = self.module, self._observations(batch)
        actions, given = policy_actions(policy, _rows(action, shape)), self._sequences(batch, shape)
        values, log_prob, entropy = context.evaluate(policy, observations, given, actions)
        if unsquashed is not None:
            log_prob = exact_log_prob(policy, _rows(unsquashed, shape))
        if entropy is None and isinstance(policy, TorchRLPolicy):  # SB3's keep SB3's estimate
            entropy = sampled_entropy(log_prob)
        own = type(critic) is CriticView and critic.module is policy
        if critic is not None and (not own or any(hook_tables(critic)[:2])):
            values = critic(batch.copy())["state_value"]
        entropy = None if entropy is None else entropy.reshape(batch.shape)
        value = None if critic is None else values.reshape(batch.shape)
        return log_prob.reshape(batch.shape), entropy, value


def is_row_wise_view(network: Any) -> bool:
    """Whether this is a view, with no hook, of a policy whose rows do not depend on each other."""
    return isinstance(network, _View) and is_our_own(network) and is_row_wise(network.module)


def is_row_wise_loss(loss: Any) -> bool:
    """Whether the loss is surely a mean of terms that depend on one row each."""
    if not (is_our_own(loss) and loss.reduction == "mean"):
        return False
    networks = loss.actor_network, loss.critic_network, loss.q_network
    return all(network is None or is_row_wise_view(network) for network in networks)


def _memory_keys(policy: ActorCriticPolicy) -> list[str]:
    return [key for key in context.context_keys(policy) if key != ACTION_MASK]


def policy_actions(policy: ActorCriticPolicy, actions: Tensor) -> Tensor:
    """A buffer's rows of actions, as ``evaluate_actions`` takes them."""
    if isinstance(policy.action_space, spaces.Discrete):
        return actions.long().flatten()
    return actions.float().reshape(len(actions), -1)


def exact_log_prob(policy: ActorCriticPolicy, unsquashed: Tensor) -> Tensor:
    """The log-probability of squashed actions, under the policy's latest distribution."""
    return squashed_log_prob(as_torch(policy.action_dist, unsquashed.shape[:1]), unsquashed)


def as_torch(action_dist: Any, batch: Sequence[int]) -> D.Distribution:
    """The torch distribution that one of SB3's now stands for."""
    inner = action_dist.distribution
    inner = _reshaped(Product(inner) if isinstance(inner, list) else inner, batch)
    inner = D.Independent(inner, len(inner.batch_shape) - len(batch), validate_args=False)
    squashed = isinstance(action_dist, SquashedDiagGaussianDistribution)
    if squashed or getattr(action_dist, "bijector", None) is not None:
        tanh = D.TanhTransform(cache_size=1)  # A saturated sample cannot be inverted.
        return D.TransformedDistribution(inner, tanh, validate_args=False)
    return inner if inner.reinterpreted_batch_ndims else inner.base_dist


def _reshaped(distribution: Any, batch: Sequence[int]) -> Any:
    """`distribution`, with its leading axis unfolded into `batch`."""
    if len(batch) == 1:
        return distribution
    if isinstance(distribution, Product):
        return Product([_reshaped(part, batch) for part in distribution.parts])
    if isinstance(distribution, ScaledBeta):
        unit, low = _reshaped(distribution.unit, batch), distribution.low
        return ScaledBeta(unit.concentration1, unit.concentration0, low, low + distribution.width)
    if isinstance(distribution, D.Independent):
        base = _reshaped(distribution.base_dist, batch)
        return D.Independent(base, distribution.reinterpreted_batch_ndims)
    if isinstance(distribution, D.TransformedDistribution):
        base = _reshaped(distribution.base_dist, batch)
        return D.TransformedDistribution(base, distribution.transforms, validate_args=False)
    names = ["logits"] if hasattr(distribution, "logits") else distribution.arg_constraints
    tensors = {name: getattr(distribution, name) for name in names}
    return type(distribution)(**{k: x.reshape(*batch, *x.shape[1:]) for k, x in tensors.items()})


def _leading_shape(observation: Tensor, space: Any, batch: torch.Size) -> torch.Size:
    shape = observation.shape[: observation.ndim - len(space.shape)]
    # A rollout buffer gives each Discrete observation an axis of its own.
    return batch if space.shape == () and batch and shape == (*batch, 1) else shape


def _rows(tensor: Tensor, shape: torch.Size) -> Tensor:
    return tensor.reshape(shape.numel(), *tensor.shape[len(shape) :])
