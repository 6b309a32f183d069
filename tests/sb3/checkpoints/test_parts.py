"""Ordinary models load with no extra argument."""

from functools import partial

import pytest
import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule
from torch import nn
from torch.distributions import Categorical
from torchrl.data import Bounded
from torchrl.data import Categorical as CategoricalSpec
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator

from tests.sb3.checkpoints import parts
from tests.sb3.checkpoints.models import (
    PPO,
    STOCK,
    assert_same,
    output,
    predictions,
    reloaded,
    tiny,
)

SCRIPT = """
import dataclasses, enum, torch
from stable_baselines3.common.torch_layers import FlattenExtractor

class Sign(enum.Enum):
    MINUS = -1

@dataclasses.dataclass
class Scale:
    factor: float

class Scaled(FlattenExtractor):
    def __init__(self, space, scale, sign):
        super().__init__(space)
        self.factor = scale.factor * sign.value

    def forward(self, x):
        return self.factor * super().forward(x)

class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, progress):
        self.calls += 1
        return 0.1 / self.calls

def baseline(x):
    return sum(item for item in x)
"""
TRAIN = """
import json
from tests.sb3.checkpoints.models import predictions, tiny
kwargs = {"scale": Scale(3.0), "sign": Sign.MINUS}
settings = {"features_extractor_class": Scaled, "features_extractor_kwargs": kwargs}
model = tiny(policy_kwargs=settings, learning_rate=Counting())
model.note = {"baseline": baseline}
model.save("model")
print(json.dumps(predictions(model).tolist()))
"""
EVALUATE = """
import json, sys
from tests.sb3.checkpoints.models import PPO, predictions

def attempt(**kwargs):
    try:
        return predictions(PPO.load("model", **kwargs)).tolist()
    except ValueError as error:
        return str(error)

results = {"undefined": attempt()}
import script
from script import Scale, Sign
results["imported"] = attempt()
exec(open("script.py").read())
results["defined"] = attempt()
results["function"] = PPO.load("model").note["baseline"] is baseline
results["rate"] = PPO.load("model").lr_schedule(1)
del Scaled, Scale, Sign
results["trusted"] = attempt(trust=True)
print(json.dumps(results))
"""


def test_classes_of_the_training_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    expected = output(SCRIPT + TRAIN, cwd=tmp_path)
    results = output(EVALUATE, cwd=tmp_path)
    assert "'policy_kwargs' needs __main__.Scaled" in results["undefined"]
    assert results["imported"] == results["defined"] == results["trusted"] == expected
    assert results["function"]
    assert results["rate"] == 0.1 / 2


@pytest.mark.parametrize("writer", [PPO, STOCK[PPO]])
@pytest.mark.parametrize(
    "settings",
    [
        {"features_extractor_class": parts.Extractor, "features_extractor_kwargs": {"scale": 3}},
        {"activation_fn": parts.Cube},
        {"activation_fn": partial(nn.LeakyReLU, 0.3)},
        {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-3}},
        {"optimizer_class": torch.optim.AdamW, "share_features_extractor": False},
    ],
)
def test_imported_classes(writer, settings):
    model = tiny(writer, policy=parts.Policy, policy_kwargs=settings, n_epochs=1).learn(8)
    loaded = reloaded(model, PPO)
    assert type(loaded.policy) is parts.Policy
    assert type(loaded.policy.optimizer) is type(model.policy.optimizer)
    assert_same(predictions(loaded), predictions(model))


def test_a_class_defined_in_a_function():
    class Local(parts.Extractor):
        pass

    with pytest.warns(UserWarning, match="'policy_kwargs' holds the class .*Local"):
        loaded = reloaded(tiny(policy_kwargs={"features_extractor_class": Local}))
    assert type(loaded.policy.features_extractor) is Local


def continuous_actor(inputs=3, mapping="biased_softplus_1.0", **kwargs):
    net = nn.Sequential(MLP(inputs, 2, num_cells=[4, 4]), NormalParamExtractor(mapping))
    return ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": torch.tensor([2.0])},
        **kwargs,
    )


def discrete_actor(**kwargs):
    net = MLP(4, 2, depth=2, num_cells=4, activation_class=nn.ReLU, norm_class=nn.Identity)
    return ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["logits"]),
        in_keys=["logits"],
        return_log_prob=True,
        distribution_class=Categorical,
        default_interaction_type=InteractionType.MODE,
        **kwargs,
    )


@pytest.mark.parametrize(
    ("env", "actor"),
    [
        ("Pendulum-v1", continuous_actor),
        ("Pendulum-v1", partial(continuous_actor, spec=Bounded(-2, 2, (1,)), safe=True)),
        ("Pendulum-v1", partial(continuous_actor, inputs=None, mapping="expln")),
        ("CartPole-v1", discrete_actor),
        ("CartPole-v1", partial(discrete_actor, spec=CategoricalSpec(2))),
    ],
    ids=["tanh", "bounded", "lazy", "categorical", "spec"],
)
def test_native_torchrl_modules(env, actor):
    torch.manual_seed(0)
    critic = ValueOperator(MLP(3, 1, num_cells=[4], dropout=0.1), in_keys=["observation"])
    model = tiny(STOCK[PPO], env, parts.NativePolicy, {"actor": actor(), "critic": critic})
    expected = predictions(model)
    loaded = reloaded(reloaded(model, PPO))
    assert loaded.policy.actor is not model.policy.actor
    assert_same(loaded.policy.state_dict(), model.policy.state_dict())
    assert_same(predictions(loaded), expected)


def test_modules_that_share_layers_still_do(model):
    trunk = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.LSTM(2, 2))
    model.note = {"actor": nn.Sequential(trunk, nn.Tanh()), "critic": nn.Sequential(trunk)}
    note = reloaded(model).note
    assert note["actor"][0] is note["critic"][0]
    assert_same(note["actor"].state_dict(), model.note["actor"].state_dict())


def test_a_lambda_among_settings_is_needed_only_when_called(model):
    model.note = {"baseline": lambda x: x + 1, "k": 3}
    note = reloaded(reloaded(model)).note
    assert note["k"] == 3
    with pytest.raises(RuntimeError, match=r"'note'.*custom_objects.*trust=True"):
        note["baseline"](1)
    assert reloaded(model, trust=True).note["baseline"](1) == 2
