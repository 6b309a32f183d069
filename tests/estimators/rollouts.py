"""Rollouts to test on, and the definitions as plain loops over one episode at a time."""

import torch
from tensordict import TensorDict

from pg_plugins.estimators import GAE, KStepTD, MonteCarlo, QMinusV
from tests.mdp import MASK


def first_feature(observation):
    return observation[:, 0]


def _maker(kind, **fixed):
    return lambda value_network=None, **more: kind(
        gamma=0.9, value_network=value_network, **fixed, **more
    )


# Those whose result for an episode depends on no other episode.
PER_EPISODE = {
    "gae": _maker(GAE, lmbda=0.7),
    "one_step": _maker(KStepTD, k=1),
    "three_step": _maker(KStepTD, k=3),
    "all_steps": _maker(KStepTD, k=None),
    "q_minus_v": _maker(QMinusV, q_network=None, k=2),
    "reward_to_go": _maker(MonteCarlo),
    "trajectory": _maker(MonteCarlo, weights="trajectory"),
    "value_baseline": _maker(MonteCarlo, baseline="value"),
    "function_baseline": _maker(MonteCarlo, baseline=first_feature),
}
ESTIMATORS = PER_EPISODE | {
    "mean_baseline": _maker(MonteCarlo, baseline="mean"),
    "mean_trajectory": _maker(MonteCarlo, baseline="mean", weights="trajectory"),
    "optimal_baseline": _maker(MonteCarlo, baseline="optimal"),
}


def random_rollout(seed, *shape, padding=False, ends=0.2):
    """Episodes that end both ways. Its few distinct observations repeat, and padding is NaN."""
    generator = torch.Generator().manual_seed(seed)

    def draw(size=1):
        return torch.rand(*shape, size, generator=generator, dtype=torch.float64)

    done, value = draw() < ends, draw()
    data = TensorDict(
        observation=draw(2).round(),
        state_value=value,
        state_action_value=draw(),
        score_norm=draw(),
        next={
            "observation": draw(2),
            "reward": 4 * draw() - 1,
            "done": done,
            "terminated": done & (draw() < 0.5),
            "state_value": draw(),
        },
        batch_size=shape,
    )
    if padding:
        mask = draw() > 0.2
        data = data.apply(lambda x: x.where(mask, torch.nan) if x.is_floating_point() else x)
        data[MASK] = mask[..., 0]
    return data


def literal_rollout(**columns):
    """One row from lists. Names that start with `next_` go under "next"."""
    data = TensorDict(batch_size=[len(columns["next_reward"])])
    for name, column in columns.items():
        key = ("next", name.removeprefix("next_")) if name.startswith("next_") else name
        dtype = torch.bool if name in ("next_done", "next_terminated") else torch.float64
        data[key] = torch.tensor(column, dtype=dtype)[:, None]
    return data


def episodes(data):
    """The `(row, slice)` of each episode of a `[rows, T]` rollout."""
    mask = data.get(MASK, torch.ones(data.shape, dtype=torch.bool)).tolist()
    for row, done in enumerate(data["next", "done"][..., 0].tolist()):
        start = None
        for t, real in enumerate(mask[row]):
            start = t if real and start is None else start
            if real and (done[t] or t + 1 == len(done) or not mask[row][t + 1]):
                yield row, slice(start, t + 1)
                start = None


def column(data, *key):
    return data[key].flatten().tolist()


def discounted(terms, gamma):
    return sum(gamma**i * term for i, term in enumerate(terms))


def k_step_targets(episode, gamma, k):
    reward, after = column(episode, "next", "reward"), column(episode, "next", "state_value")
    if episode["next", "terminated"][-1]:
        after[-1] = 0.0
    windows = [slice(t, t + k) for t in range(len(reward))]
    return [discounted([*reward[window], after[window][-1]], gamma) for window in windows]


def assert_close(actual, expected):
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.flatten(), expected.flatten(), rtol=1e-10, atol=1e-10)
