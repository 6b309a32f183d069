"""How the core is put together."""

import gc
from types import FunctionType, ModuleType

import pytest
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

import pg_plugins
from pg_plugins.sb3.base import Algorithm
from tests.tasks import build


def test_ppo_is_two_classes_of_ours():
    assert pg_plugins.PPO.__mro__[:3] == (pg_plugins.PPO, Algorithm, OnPolicyAlgorithm)


@pytest.mark.parametrize("name", ["PPO", "TRPO", "REINFORCE"])
def test_no_part_holds_the_model(name):
    model = build(getattr(pg_plugins, name)).learn(1)
    model.predict(model.env.reset())
    found = [
        model._rollout_collector,
        model._advantage_stage,
        model._rollout_learner,
        model._action_predictor,
    ]
    seen = set(map(id, found))
    assert None not in found
    for item in found:
        is_function = isinstance(item, FunctionType)  # Its globals lead to the whole program.
        for part in item.__closure__ or () if is_function else gc.get_referents(item):
            if id(part) not in seen and not isinstance(part, type | ModuleType):
                seen.add(id(part))
                found.append(part)
    assert id(model.policy) in seen
    assert id(model) not in seen
