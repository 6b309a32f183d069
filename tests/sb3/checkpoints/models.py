"""The algorithms under test, and helpers to look inside their files."""

import base64
import io
import json
import os
import subprocess
import sys
import zipfile
from collections import deque
from pathlib import Path

import numpy as np
import sb3_contrib
import stable_baselines3
import torch

from pg_plugins import A2C, PPO, TRPO

STOCK = {PPO: stable_baselines3.PPO, A2C: stable_baselines3.A2C, TRPO: sb3_contrib.TRPO}


def tiny(cls=PPO, env="Pendulum-v1", policy="MlpPolicy", policy_kwargs=None, **kwargs):
    if not issubclass(cls, A2C | stable_baselines3.A2C):
        kwargs["batch_size"] = 8
    policy_kwargs = {"net_arch": [4]} | (policy_kwargs or {})
    return cls(policy, env, n_steps=8, seed=0, policy_kwargs=policy_kwargs, **kwargs)


def predictions(model):
    """The policy's, in plain torch as SB3's are. The fast path's differ only by rounding."""
    observations = np.random.default_rng(0).normal(size=(16, *model.observation_space.shape))
    fast, plain = (x.predict(observations, deterministic=True)[0] for x in (model, model.policy))
    np.testing.assert_allclose(fast, plain, rtol=1e-5, atol=1e-6, strict=True)
    return plain


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, changes, compression=zipfile.ZIP_STORED):
    """Replace members of the archive; None removes one."""
    contents = members(path) | changes
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in contents.items():
            if content is not None:
                archive.writestr(name, content)


def set_entry(path, key, value):
    """Put a JSON value in the file's data, or a pickle if `value` is bytes."""
    if isinstance(value, bytes):
        value = {":serialized:": base64.b64encode(value).decode()}
    rewrite(path, {"data": json.dumps(json.loads(members(path)["data"]) | {key: value})})


def reloaded(model, cls=None, **kwargs):
    buffer = io.BytesIO()
    model.save(buffer)
    return (cls or type(model)).load(buffer, **kwargs)


def assert_same(actual, expected):
    """Equal in value and in type, all the way down."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | deque):
        for left, right in zip(actual, expected, strict=True):
            assert_same(left, right)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected


def python(code, *arguments, **options):
    """A new interpreter that can import these tests."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, **options)


def output(code, *arguments, **options):
    """What the program prints as JSON."""
    with python(code, *arguments, **options) as process:
        printed = process.stdout.read()
    assert process.returncode == 0
    return json.loads(printed)
