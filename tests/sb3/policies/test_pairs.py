"""Any two features either train and predict together, or are refused by the constructor."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Categorical
from torchrl.modules import ProbabilisticActor

from pg_plugins.estimators import QMinusV
from pg_plugins.evaluation import evaluate_policy
from tests.sb3.policies.toys import Game, games, tiny, weights

NEW = {
    "masks": {"use_masking": True},
    "lstm": {"layer": "Lstm"},
    "gru": {"layer": "Gru"},
    "mixed": {"actions": "dict"},
    "beta": {"distribution": "beta"},
    "keys": {"actor_keys": ["seen"]},
    "contrib": {"algorithm": "MaskablePPO"},
}
OLD = {
    "fixed": {"variance": "fixed"},
    "state": {"variance": "state"},
    "sde": {"use_sde": True},
    "q": {"advantage_class": QMinusV},
    "optimal": {"algorithm": "REINFORCE", "baseline": "optimal"},
    "critic_rate": {"critic_learning_rate": 0.01},
    "linear": {"policy": "LinearPolicy"},
    "table": {"policy": "TabularPolicy"},
    "normalized": {"normalize_observations": True, "normalize_rewards": True},
    "discount": {"discount_gradient": True},
    "cnn": {"observations": "image"},
    "penalty": {"kl_penalty": 1.0, "kl_penalty_target": 0.01},
    "npg": {"algorithm": "NPG"},
}
REFUSED = {
    **{(name, "sde"): "use_sde" for name in ("masks", "mixed", "beta")},
    **{(name, "q"): "QMinusV" for name in ("lstm", "gru")},
    **{(name, "optimal"): "optimal baseline" for name in ("lstm", "gru")},
    **{("beta", name): "Gaussian" for name in ("fixed", "state")},
    **{("contrib", name): "only supports" for name in ("fixed", "state", "sde")},
    **{(name, "contrib"): "only supports" for name in ("mixed", "beta")},
    **{("contrib", name): "unknown" for name in ("linear", "table")},
}


def can_be_asked_for(first, second):
    a, b = (NEW | OLD)[first], (NEW | OLD)[second]
    clash = a.keys() & b.keys() or ("layer" in a and "policy" in b)
    return not clash and (first, second) != ("keys", "cnn")


def build(*names):
    settings = {key: value for name in names for key, value in (NEW | OLD)[name].items()}
    continuous = {"beta", "fixed", "state", "sde"} & set(names)
    actions = ("dict" if "masks" in names else "box") if continuous else "multi"
    observations = [["box", "dict"], ["discrete", "table"]]["table" in names]["keys" in names]
    observations = settings.pop("observations", observations)
    front = {"image": "Cnn", "dict": "MultiInput"}.get(observations, "Mlp")
    policy = settings.pop("policy", f"{front}{settings.pop('layer', '')}Policy")
    strict = bool({"masks", "contrib"} & set(names))
    env = games(settings.pop("actions", actions), observations, strict=strict)
    sizes = {"net_arch": []} if {"linear", "table"} & set(names) else {}
    if "cnn" in names:
        sizes = {"features_extractor_kwargs": {"features_dim": 8}}
    return tiny(settings.pop("algorithm", "PPO"), env, policy, sizes, **settings)


PAIRS = [*itertools.combinations(NEW, 2), *itertools.product(NEW, OLD)]


@pytest.mark.filterwarnings("ignore:Evaluation environment")
@pytest.mark.parametrize("pair", [p for p in PAIRS if can_be_asked_for(*p)], ids="-".join)
def test_pair(pair):
    if pair in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[pair]):
            build(*pair)
        return
    model = build(*pair)
    before = weights(model)
    after = weights(model.learn(1))
    assert all(tensor.isfinite().all() for tensor in after.values())
    assert not before["action_net.weight"].equal(after["action_net.weight"])
    assert np.isfinite(evaluate_policy(model, model.env, 1)[0])


class OwnDistribution(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return super()._get_action_dist_from_latent(2 * latent_pi)


class OwnTrunk(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        super()._build_mlp_extractor()
        self.mlp_extractor.__class__ = type("Trunk", (type(self.mlp_extractor),), {})


def native():
    logits = TensorDictModule(nn.Linear(3, 4), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=Categorical)
    return {"policy": "TorchRLPolicy", "policy_kwargs": {"actor": actor}}


def with_keys(**settings):
    env = ("discrete", "dict")
    return {"env": env, "policy": "MultiInputPolicy", "actor_keys": ["seen"]} | settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": ["box"], "use_masking": True}, "needs an action with a discrete choice"),
        ({"policy": MaskableActorCriticPolicy}, "pass use_masking=True"),
        ({"distribution": "beta"}, "needs continuous actions"),
        ({"distribution": "Beta"}, "`distribution` must be one of"),
        ({"use_masking": "yes"}, "`use_masking` must be"),
        ({"algorithm": "MaskablePPO", "use_sde": True}, "gSDE"),
        ({"algorithm": "MaskablePPO", "policy": ActorCriticPolicy}, "a MaskableActorCriticPolicy"),
        ({"algorithm": "MaskablePPO", "use_masking": False}, "`learn` takes"),
        ({"algorithm": "RecurrentPPO", "policy": ActorCriticPolicy}, "must be recurrent"),
        (native() | {"use_masking": True}, "a TorchRL actor"),
        ({"policy": OwnDistribution, "use_masking": True}, "OwnDistribution, which makes"),
        ({"algorithm": "TRPO", "policy": "MlpGruPolicy", "sub_sampling_factor": 2}, "sequences"),
        ({"critic_keys": ["seen"]}, "needs a Dict or Tuple observation"),
        (with_keys(**native()), "`in_keys`"),
        (with_keys(policy_kwargs={"share_features_extractor": True}), "share"),
        (with_keys(policy="MultiInputLstmPolicy", policy_kwargs={"shared_lstm": True}), "share"),
        *((with_keys(actor_keys=x), "a list of the") for x in ("seen", [], ["see"], 0, [["seen"]])),
    ],
)
def test_refusals(settings, message):
    settings = dict(settings)
    with pytest.raises(ValueError, match=message):
        tiny(settings.pop("algorithm", "PPO"), games(*settings.pop("env", ())), **settings)


def test_keys_need_the_stock_trunk():
    sizes = {"features_extractor_class": CombinedExtractor}
    with pytest.raises(ValueError, match="stock MlpExtractor"):
        tiny("PPO", games("discrete", "dict"), OwnTrunk, sizes, actor_keys=["seen"])


LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Box(0, np.inf, (1,)), "finite bounds"),
        (spaces.Box(-LARGEST, LARGEST, (1,)), "finite bounds"),
        (spaces.Box(np.float32([0, 1]), np.float32([1, 1])), "low < high"),
        (spaces.Dict(word=spaces.Text(3)), "'word' is Text"),
        (spaces.Dict(), "no parts"),
    ],
)
def test_action_spaces_that_cannot_work(space, message):
    env = Game()
    env.action_space = space
    with pytest.raises(ValueError, match=message):
        tiny("A2C", env, distribution="beta")
