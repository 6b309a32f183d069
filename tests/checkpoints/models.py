"""The algorithms under test, and helpers to look inside their files."""

import base64
import json
import zipfile

import numpy as np
import sb3_contrib
import stable_baselines3

from pg_plugins.sb3.checkpoints import Checkpointing


class PPO(Checkpointing, stable_baselines3.PPO):
    pass


class A2C(Checkpointing, stable_baselines3.A2C):
    pass


class TRPO(Checkpointing, sb3_contrib.TRPO):
    pass


STOCK = {PPO: stable_baselines3.PPO, A2C: stable_baselines3.A2C, TRPO: sb3_contrib.TRPO}


def tiny(cls=PPO, env="Pendulum-v1", policy="MlpPolicy", policy_kwargs=None, **kwargs):
    if cls.__name__ != "A2C":
        kwargs["batch_size"] = 8
    policy_kwargs = {"net_arch": [4]} | (policy_kwargs or {})
    return cls(policy, env, n_steps=8, seed=0, policy_kwargs=policy_kwargs, **kwargs)


def predictions(model):
    shape = (16, *model.observation_space.shape)
    return model.predict(np.random.default_rng(0).normal(size=shape), deterministic=True)[0]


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


def set_entry(path, key, value, kind="<class 'object'>"):
    """Put a JSON value in the file's data, or a pickle if `value` is bytes."""
    if isinstance(value, bytes):
        value = {":type:": kind, ":serialized:": base64.b64encode(value).decode()}
    rewrite(path, {"data": json.dumps(json.loads(members(path)["data"]) | {key: value})})
