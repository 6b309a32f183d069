"""Native TorchRL actors of each kind of distribution, and batches for them."""

import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, InteractionType, TensorDictModule
from torch import distributions as D
from torch import nn
from torchrl.modules import (
    IndependentNormal,
    MaskedCategorical,
    NormalParamExtractor,
    OneHotCategorical,
    ProbabilisticActor,
    TanhNormal,
    ValueOperator,
)

FEATURES = 3
SCALED = {"low": -2.0, "high": 3.0}
KINDS = {
    "categorical": (D.Categorical, {}),
    "one_hot": (OneHotCategorical, {}),
    "masked": (MaskedCategorical, {}),
    "bernoulli": (D.Bernoulli, {}),
    "normal": (IndependentNormal, {}),
    "tanh": (TanhNormal, {}),
    "scaled_tanh": (TanhNormal, SCALED),
    "composite": (
        CompositeDistribution,
        {
            "distribution_map": {"gear": D.Categorical, "push": IndependentNormal},
            "name_map": {"gear": ("action", "gear"), "push": ("action", "push")},
        },
    ),
}


class GearAndPush(nn.Module):
    def forward(self, x):
        return x[..., :2], x[..., 2:3], x[..., 3:].exp()


def network(outputs, *more, trunk=None):
    return nn.Sequential(trunk or nn.Linear(FEATURES, 4), nn.Tanh(), nn.Linear(4, outputs), *more)


def make_actor(kind, *, trunk=None, observation="observation", **options):
    distribution, arguments = KINDS[kind]
    head, written, read = [], ["logits"], ["logits", "mask"] if kind == "masked" else ["logits"]
    if distribution in (IndependentNormal, TanhNormal):
        head, written, read = [NormalParamExtractor()], ["loc", "scale"], ["loc", "scale"]
    elif kind == "composite":
        head, read = [GearAndPush()], ["params"]
        written = [("params", "gear", "logits"), ("params", "push", "loc")]
        written.append(("params", "push", "scale"))
        options["out_keys"] = list(arguments["name_map"].values())
    return ProbabilisticActor(
        TensorDictModule(network(4, *head, trunk=trunk), [observation], written),
        in_keys=read,
        distribution_class=distribution,
        distribution_kwargs=arguments,
        return_log_prob=True,
        default_interaction_type=InteractionType.RANDOM,
        **options,
    )


def make_critic(trunk=None, observation="observation", **options):
    return ValueOperator(network(1, trunk=trunk), [observation], **options)


@torch.no_grad()
def make_batch(actor, shape=(12,)):
    """The actor's own actions, with random advantages and value targets."""
    dtype = next(actor.parameters()).dtype
    legal = torch.rand(*shape, 4) < 0.5
    legal[..., :2] = True
    batch = TensorDict({"mask": legal}, shape)
    for key, width in [(actor.in_keys[0], FEATURES), ("advantage", 1), ("value_target", 1)]:
        batch[key] = torch.randn(*shape, width, dtype=dtype)
    return actor(batch)


def weights(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


@torch.no_grad()
def perturb(module, size=0.3):
    for weight in module.parameters():
        weight += size * torch.randn_like(weight)


def gradient(outputs, module):
    """The gradient of the sum of a loss's terms, as one vector."""
    loss = sum(x.sum() for name, x in outputs.items() if name.startswith("loss_"))
    parts = torch.autograd.grad(loss, list(module.parameters()), materialize_grads=True)
    return nn.utils.parameters_to_vector(parts)


def reference_kl(p, q):
    """`KL(p || q)` at each step of a flat batch, by torch's own formulas."""
    if isinstance(p, CompositeDistribution):
        return sum(reference_kl(p[key], q[key]) for key in p)
    if isinstance(p, TanhNormal):
        p, q = p.base_dist, q.base_dist
    kl = D.kl_divergence(p, q)
    return kl.reshape(len(kl), -1).sum(-1)
