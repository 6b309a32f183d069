"""The smallest models, and how to compare them across devices."""

import io

import torch

from tests.sb3.policies.toys import tiny


def small(algorithm, env, device, policy="MlpPolicy", **settings):
    lengths = {"n_episodes": 2} if algorithm == "REINFORCE" else {"n_steps": 4}
    batches = {"batch_size": 4} if "PPO" in algorithm or algorithm in ("NPG", "TRPO") else {}
    return tiny(algorithm, env, policy, device=device, **lengths | batches | settings)


def weights(model):
    return {name: x.cpu().clone() for name, x in model.policy.state_dict().items()}


def assert_close(model, other, atol=2e-5):
    torch.testing.assert_close(weights(model), weights(other), rtol=0, atol=atol)


def reloaded(model, env=None, kind=None, **settings):
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    return (kind or type(model)).load(file, env, **settings)
