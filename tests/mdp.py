"""A finite MDP small enough to list every trajectory, so that expectations are exact sums.

Values and the true gradient come from dynamic programming, which shares nothing with the listing.
Everything is float64. The policy is a softmax of a table of logits, `[states, actions]`.
"""

import itertools
from dataclasses import dataclass

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule
from torch import Tensor, nn
from torch.distributions import Categorical
from torchrl.modules import ProbabilisticActor

MASK = ("collector", "mask")


@dataclass
class MDP:
    """An episode terminates on reaching the last state, or after `horizon` steps."""

    start: Tensor  # [states]
    transition: Tensor  # [state, action, next state]
    reward: Tensor  # [state, action, next state]
    gamma: float
    horizon: int

    @classmethod
    def random(cls, seed=0, *, states=3, actions=2, gamma=0.9, horizon=3):
        """An MDP, and the logits of a policy for it."""
        generator = torch.Generator().manual_seed(seed)

        def draw(*shape):
            return torch.randn(shape, generator=generator, dtype=torch.float64)

        start = nn.functional.pad(draw(states - 1).softmax(0), (0, 1))
        transition = draw(states, actions, states).softmax(-1)
        mdp = cls(start, transition, 1 + draw(states, actions, states), gamma, horizon)
        return mdp, draw(states, actions)

    def values(self, logits):
        """V as `[horizon + 1, states]` and Q as `[horizon, states, actions]`, indexed by time."""
        alive = nn.functional.pad(torch.ones_like(self.start[1:]), (0, 1))
        v, q = [torch.zeros_like(self.start)], []
        for _ in range(self.horizon):
            q.insert(0, (self.transition * (self.reward + self.gamma * v[0])).sum(-1))
            v.insert(0, alive * (logits.softmax(-1) * q[0]).sum(-1))
        return torch.stack(v), torch.stack(q)

    def objective(self, logits):
        """J, the expected discounted return."""
        return self.start @ self.values(logits)[0][0]

    def gradient(self, logits):
        return torch.func.grad(self.objective)(logits.detach())

    def trajectories(self, logits):
        """Every episode, as a padded `[episodes, horizon]` tensordict, and its probability.

        "observation" is the state's index, and "step_count" is the time, as `[..., 1]`.
        """
        policy = logits.detach().softmax(-1)
        paths, probabilities = zip(*self._paths(policy), strict=True)
        padded = [path + [(0, 0, 0)] * (self.horizon - len(path)) for path in paths]
        state, action, reached = torch.tensor(padded).unbind(-1)
        time = torch.arange(self.horizon).expand_as(state)
        length = torch.tensor([len(path) for path in paths])[:, None]
        done = (time == length - 1)[..., None]
        entries = {
            "observation": state,
            "step_count": time[..., None],
            "action": action,
            "action_log_prob": policy[state, action].log(),
            MASK: time < length,
            "next": {
                "observation": reached,
                "step_count": time[..., None] + 1,
                "reward": self.reward[state, action, reached][..., None],
                "done": done,
                "terminated": done.clone(),
            },
        }
        return TensorDict(entries, state.shape).contiguous(), torch.stack(probabilities)

    def batches(self, logits, episodes):
        """Every `[episodes, horizon]` batch of independent episodes, with its probability."""
        data, probability = self.trajectories(logits)
        for rows in map(list, itertools.product(range(len(data)), repeat=episodes)):
            yield data[torch.tensor(rows)], probability[rows].prod()

    def _paths(self, policy):
        states, actions = policy.shape

        def extend(path, state, probability):
            if state == states - 1 or len(path) == self.horizon:
                yield path, probability
                return
            for action, reached in itertools.product(range(actions), range(states)):
                chance = policy[state, action] * self.transition[state, action, reached]
                yield from extend([*path, (state, action, reached)], reached, probability * chance)

        for state in range(states - 1):
            yield from extend([], state, self.start[state])


class Table(nn.Module):
    """Looks its inputs up in a trainable table."""

    def __init__(self, table):
        super().__init__()
        self.table = nn.Parameter(table.detach().clone())

    def forward(self, *indices):
        return self.table[indices]


class TimedTable(Table):
    def forward(self, step_count, *indices):
        return super().forward(step_count[..., 0], *indices)[..., None]


def actor(logits):
    """The softmax policy. Its one parameter is a copy of `logits`."""
    return ProbabilisticActor(
        TensorDictModule(Table(logits), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=Categorical,
        return_log_prob=True,
        default_interaction_type=InteractionType.RANDOM,
    )


def critic(v):
    """A critic from a `[time, state]` table."""
    return TensorDictModule(TimedTable(v), ["step_count", "observation"], ["state_value"])


def q_critic(q):
    """A critic from a `[time, state, action]` table."""
    keys = ["step_count", "observation", "action"]
    return TensorDictModule(TimedTable(q), keys, ["state_action_value"])
