"""Plot the bias and variance of the policy-gradient estimators, side by side.

An agent walks along a corridor, for noisy rewards that grow to the right. The task is small enough
for dynamic programming to give the true gradient. The critics are wrong on purpose, as learned
ones are. Writes bias_and_variance.png.
"""

import torch
from matplotlib.figure import Figure
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from pg_plugins.estimators import GAE, KStepTD, MonteCarlo, QMinusV

CELLS, STEPS, GAMMA, EPISODES = 5, 12, 0.95, 20_000

torch.manual_seed(0)
logits = 0.5 * torch.randn(CELLS, 2)
moves = (torch.arange(CELLS)[:, None] + torch.tensor([-1, 1])).clamp(0, CELLS - 1)
rewards = 1 + moves / (CELLS - 1)  # the mean for each cell and action


def solve(logits):
    """The true V as [time, cell], and Q as [time, cell, action]."""
    v, q = [torch.zeros(CELLS)], []
    for _ in range(STEPS):
        q.insert(0, rewards + GAMMA * v[0][moves])
        v.insert(0, (logits.softmax(-1) * q[0]).sum(-1))
    return torch.stack(v), torch.stack(q)


def walk():
    cell, steps = torch.zeros(EPISODES, dtype=torch.long), []
    for time in torch.arange(STEPS)[:, None].expand(-1, EPISODES):
        action = torch.distributions.Categorical(logits=logits[cell]).sample()
        after = {
            "observation": moves[cell, action],
            "time": time + 1,
            "reward": (rewards[cell, action] + 0.5 * torch.randn(EPISODES))[:, None],
            "done": (time == STEPS - 1)[:, None],
        }
        step = {"observation": cell, "time": time, "action": action, "next": after}
        steps.append(TensorDict(step, [EPISODES]))
        cell = after["observation"]
    return torch.stack(steps, dim=1)


def lookup(table, in_keys, out_key):
    return TensorDictModule(lambda *index: table[index][..., None], in_keys, [out_key])


true_gradient = torch.func.grad(lambda logits: solve(logits)[0][0, 0])(logits).flatten()
data = walk()
jacobian = torch.func.jacrev(lambda logits: logits.log_softmax(-1))(logits).flatten(2)
score = jacobian[data["observation"], data["action"]]  # grad log pi, as [episode, time, parameter]
data["score_norm"] = score.square().sum(-1, keepdim=True)

# These critics see only half of the difference between cells.
v, q = solve(logits)
average = v.mean(1, keepdim=True)
critic = lookup((v + average) / 2, ["time", "observation"], "state_value")
q_critic = lookup(
    (q + average[:-1, None]) / 2, ["time", "observation", "action"], "state_action_value"
)

shared = {"gamma": GAMMA, "value_network": critic}
estimators = {
    "whole return": MonteCarlo(weights="trajectory", **shared),
    "reward-to-go": MonteCarlo(**shared),
    **{f"{b} baseline": MonteCarlo(baseline=b, **shared) for b in ("mean", "optimal", "value")},
    **{f"{k}-step TD": KStepTD(k=k, **shared) for k in (6, 3, 1)},
    **{f"GAE, λ = {lmbda}": GAE(lmbda=lmbda, **shared) for lmbda in (0.9, 0.7, 0.3)},
    "Q minus V": QMinusV(q_network=q_critic, **shared),
}

bias, noise, variance = [], [], []
for name, estimator in estimators.items():
    weight = estimator(data)["advantage"]
    if name != "whole return":  # which holds gamma^t already
        weight = weight * GAMMA ** data["time"][..., None]
    gradients = (weight * score).sum(1) / true_gradient.norm()  # one for each episode
    bias.append((gradients.mean(0) - true_gradient / true_gradient.norm()).norm().item())
    variance.append(gradients.var(0).sum().item())
    noise.append((variance[-1] / EPISODES) ** 0.5)
    print(f"{name:>16}: bias {bias[-1]:.3f} (noise {noise[-1]:.3f}), variance {variance[-1]:.2f}")

figure = Figure(figsize=(10, 4.5), layout="constrained")
left, right = figure.subplots(1, 2, sharey=True)
left.barh(list(estimators), bias, color="tab:orange", label="bias")
chance = [b if b < 3 * n else 0 for b, n in zip(bias, noise, strict=True)]
left.barh(list(estimators), chance, color="lightgrey", label="no more than sampling noise")
left.set(title="Bias", xlabel="|mean - true gradient| / |true gradient|")
left.legend()
left.invert_yaxis()
right.barh(list(estimators), variance, log=True)
right.set(title="Variance", xlabel="trace of one episode's covariance / |true gradient|²")
figure.savefig("bias_and_variance.png", dpi=120)
