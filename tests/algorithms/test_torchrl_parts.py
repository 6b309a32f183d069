"""TorchRL's own losses and estimators in our algorithms. Ours, which follow SB3, are the truth."""

import copy
import io
import pickle

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import A2CLoss, ClipPPOLoss, KLPENPPOLoss, ReinforceLoss, value

from pg_plugins import A2C, PPO, REINFORCE, TRPO, MaskablePPO, RecurrentPPO
from pg_plugins.estimators import QMinusV
from pg_plugins.objectives import PPOClipLoss, TRPOLoss
from tests.tasks import Noise, assert_same_weights, build, weights

SQUARED = {"loss_critic_type": "l2"}
EPOCHS = {"n_steps": 16, "batch_size": 8, "n_epochs": 2, "learning_rate": 0.01}
WEIGHTED = {"ent_coef": 0.02, "vf_coef": 0.3}
SGD = {"policy_kwargs": {"optimizer_class": torch.optim.SGD}}  # Adam would hide a wrong scale.
SQUASHED = {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": 2.0}}


class Bonus(ClipPPOLoss):
    calls = 0

    def forward(self, tensordict):
        Bonus.calls += 1
        terms = super().forward(tensordict)
        terms["loss_bonus"] = terms["loss_entropy"]
        terms["parts", "half"] = torch.tensor([0.0, 1.0])
        return terms.set("size", tensordict["advantage"].abs())


class ObjectiveOnly(PPOClipLoss):
    def policy_terms(self, batch, log_prob, advantage):
        terms = super().policy_terms(batch, log_prob, advantage)
        return {"loss_objective": terms["loss_objective"]}


class Closed(ClipPPOLoss):
    def __init__(self, actor, critic, clip_epsilon):
        super().__init__(actor, critic, clip_epsilon=clip_epsilon)


class TermsOnly(TRPOLoss):
    def forward(self, tensordict):
        return super().forward(tensordict).select("loss_objective", "loss_critic")


class Halved(value.GAE):
    def forward(self, tensordict):
        return super().forward(tensordict).set("advantage", tensordict["advantage"] / 2)


def logs(model):
    return {name.removeprefix("train/"): x for name, x in model.logger.name_to_value.items()}


def is_fast(model):
    return set(model.fast_path.values()) <= {"traced", "fused"}


@pytest.mark.parametrize(
    ("algorithm", "loss", "settings"),
    [
        (PPO, ClipPPOLoss, EPOCHS | WEIGHTED | {"clip_range": lambda left: 0.01 + left / 20}),
        (A2C, A2CLoss, WEIGHTED | {"actions": "box", "normalize_advantage": True}),
        (REINFORCE, ReinforceLoss, WEIGHTED | SGD | {"n_envs": 3, "discount_gradient": True}),
    ],
)
def test_a_loss_makes_the_default_update_on_the_fast_path(algorithm, loss, settings):
    model = build(algorithm, loss_class=loss, loss_kwargs=SQUARED, **settings).learn(48)
    expected = build(algorithm, trace=False, **settings).learn(48)
    assert_same_weights(model, expected, atol=2e-5)
    assert type(model.loss_module) is loss
    assert is_fast(model), model.fast_path
    for name in ("value_loss", "entropy_loss", "grad_norm"):
        assert logs(model)[name] == pytest.approx(logs(expected)[name], rel=0.05)


@pytest.mark.parametrize(
    ("algorithm", "loss", "settings"),
    [
        (PPO, ClipPPOLoss, EPOCHS | {"actions": "multi_discrete", "observations": "dict"}),
        (PPO, ClipPPOLoss, EPOCHS | {"actions": "multi_binary", "observations": "discrete"}),
        (PPO, ClipPPOLoss, EPOCHS | SQUASHED | {"actions": "box", "learning_rate": 1e-4}),
        (PPO, ClipPPOLoss, EPOCHS | {"actions": "box", "distribution": "beta", "vf_coef": 0}),
        (PPO, ClipPPOLoss, EPOCHS | {"discount_gradient": True, "normalize_observations": True}),
        (MaskablePPO, ClipPPOLoss, EPOCHS | WEIGHTED),
        (RecurrentPPO, ClipPPOLoss, EPOCHS | WEIGHTED),
        (A2C, A2CLoss, {"policy": "MlpLstmPolicy", "n_envs": 2}),
        (A2C, A2CLoss, SQUASHED | {"actions": "box", "n_steps": 16}),
        (A2C, ReinforceLoss, WEIGHTED | {"observations": "image"}),
        (REINFORCE, ClipPPOLoss, SGD | {"normalize_advantage": True, "n_envs": 3}),
        (REINFORCE, A2CLoss, {"baseline": None}),
        (TRPO, ClipPPOLoss, {"n_steps": 16, "batch_size": 8, "n_critic_updates": 1}),
    ],
)
def test_other_spaces_policies_and_algorithms(algorithm, loss, settings):
    theirs = {"loss_class": loss, "loss_kwargs": SQUARED}
    if "policy" in settings:
        small = {"n_steps": 8, "seed": 0, "policy_kwargs": {"lstm_hidden_size": 4}, "trace": False}
        models = [A2C(settings["policy"], "CartPole-v1", **small, **x) for x in (theirs, {})]
    else:
        models = [build(algorithm, trace=False, **settings, **x) for x in (theirs, {})]
    assert_same_weights(*(model.learn(16) for model in models), atol=5e-5)


@pytest.mark.parametrize(
    ("algorithm", "settings"), [(PPO, SGD | {"n_epochs": 2, "learning_rate": 0.1}), (TRPO, {})]
)
def test_steps_spent_on_resets_stay_out_of_normalised_advantages(algorithm, settings):
    def trained(**loss):
        env = gym.make_vec("CartPole-v1", 2, "vector_entry_point", max_episode_steps=4)
        sizes = {"n_steps": 16, "batch_size": 32, "seed": 0, "trace": False}
        return algorithm("MlpPolicy", env, **sizes, **settings, **loss).learn(1)

    model = trained(loss_class=ClipPPOLoss, loss_kwargs=SQUARED)
    assert not model._rollout.mask.all()
    assert_same_weights(model, trained(), atol=5e-5)


def test_the_penalty_has_the_exact_kl():
    settings = EPOCHS | {"actions": "multi_discrete", "kl_penalty": 3, "trace": False}
    fixed = SQUARED | {"increment": 1.0, "decrement": 1.0}
    model = build(PPO, loss_class=KLPENPPOLoss, loss_kwargs=fixed, **settings).learn(32)
    assert_same_weights(model, build(PPO, **settings).learn(32), atol=2e-5)


def test_the_penalty_adapts_on_the_fast_path_and_is_saved():
    settings = EPOCHS | {"kl_penalty": 0.5, "kl_penalty_target": 1e-3, "loss_class": KLPENPPOLoss}
    model, eager = (build(PPO, trace=trace, **settings).learn(64) for trace in (True, False))
    assert_same_weights(model, eager, atol=2e-5)
    assert is_fast(model), model.fast_path
    assert model.loss_module.dtarg == 1e-3
    assert model.loss_module.beta == eager.loss_module.beta == logs(model)["kl_penalty"] != 0.5
    assert logs(model)["kl"] == pytest.approx(logs(eager)["kl"], rel=1e-2)
    model.save(file := io.BytesIO())
    assert PPO.load(file).loss_module.beta == model.loss_module.beta


@pytest.mark.parametrize("loss", [A2CLoss, ReinforceLoss])
def test_a_changed_setting_acts_at_once(loss):
    theirs = {"loss_class": loss, "loss_kwargs": SQUARED}
    models = [build(A2C, trace=False, **SGD, **x).learn(10) for x in (theirs, {})]
    for model in models:
        model.ent_coef, model.vf_coef, model.normalize_advantage = 5.0, 2, True
        model.policy = copy.deepcopy(model.policy)
    assert_same_weights(*(model.learn(10) for model in models))


def test_value_clipping_may_be_turned_on_later():
    settings = EPOCHS | {"loss_class": ClipPPOLoss, "trace": False}
    model = build(PPO, **settings)
    model.clip_range_vf = 0.01
    assert_same_weights(model.learn(16), build(PPO, clip_range_vf=0.01, **settings).learn(16))


def test_a_subclass_really_runs_and_its_diagnostics_are_logged(monkeypatch):
    monkeypatch.setattr(Bonus, "calls", 0)
    model = build(PPO, loss_class=Bonus, loss_kwargs=SQUARED, ent_coef=0.1, **EPOCHS).learn(32)
    assert_same_weights(model, build(PPO, ent_coef=0.2, trace=False, **EPOCHS).learn(32), 2e-5)
    assert Bonus.calls == 8
    assert model.fast_path["gradient"] == "traced, with islands: loss (Bonus.forward)"
    assert logs(model)["size"] == pytest.approx(abs(model.rollout_buffer.advantages).mean())
    assert logs(model)["parts/half"] == 0.5
    assert 0 < logs(model)["ESS"] <= 1
    assert type(pickle.loads(pickle.dumps(model.loss_module))) is type(model.loss_module)


def test_a_loss_owes_no_diagnostic():
    models = [build(PPO, trace=False, **EPOCHS, **x) for x in ({"loss_class": ObjectiveOnly}, {})]
    assert_same_weights(*(model.learn(16) for model in models))
    assert "approx_kl" not in logs(models[0])
    settings = {"n_steps": 8, "batch_size": 8, "n_critic_updates": 1, "trace": False}
    assert_same_weights(
        *(build(TRPO, loss_class=x, **settings).learn(8) for x in (TermsOnly, None))
    )


def test_a_deep_copy_trains_its_own_weights():
    theirs = {"loss_class": A2CLoss, "loss_kwargs": SQUARED}
    assert_same_weights(
        *(copy.deepcopy(build(A2C, trace=False, **x)).learn(5) for x in (theirs, {}))
    )


@pytest.mark.parametrize("loss", [ClipPPOLoss, ReinforceLoss])
def test_separate_losses_keep_the_critics_error_from_shared_layers_only(loss):
    def learnt(**options):
        settings = {"max_grad_norm": 1e9, "learning_rate": 0.1, "trace": False} | SGD
        return build(A2C, "image", loss_class=loss, **settings, **options).learn(5).policy

    separate = learnt(loss_kwargs={"separate_losses": True})
    for part, expected in (("value_net", learnt()), ("features_extractor", learnt(vf_coef=1e-20))):
        torch.testing.assert_close(*(getattr(x, part).state_dict() for x in (separate, expected)))


def test_a_torchrl_actor_with_a_grid_of_actions_under_the_penalty():
    def learnt(**options):
        torch.manual_seed(0)
        body = nn.Sequential(nn.Linear(3, 12), nn.Unflatten(1, (2, 6)), NormalParamExtractor())
        body = TensorDictModule(body, ["observation"], ["loc", "scale"])
        actor = ProbabilisticActor(body, body.out_keys, distribution_class=IndependentNormal)
        env, networks = Noise(), {"actor": actor, "critic": ValueOperator(nn.Linear(3, 1))}
        env.action_space = spaces.Box(-1, 1, (2, 3))
        settings = EPOCHS | {"policy_kwargs": networks, "kl_penalty": 1, "trace": False, "seed": 0}
        return PPO("TorchRLPolicy", env, **settings, **options).learn(16)

    fixed = SQUARED | {"increment": 1.0, "decrement": 1.0}
    assert_same_weights(learnt(loss_class=KLPENPPOLoss, loss_kwargs=fixed), learnt(), atol=2e-5)


def test_a_setting_that_the_loss_cannot_follow_is_an_error():
    with pytest.raises(ValueError, match="ClipPPOLoss has no KL penalty"):
        build(PPO, loss_class=ClipPPOLoss, kl_penalty=1.0)
    with pytest.raises(ValueError, match=r"Closed would ignore .* entropy_coeff"):
        build(PPO, loss_class=Closed)
    with pytest.raises(ValueError, match="QMinusV needs a loss that fits its Q"):
        build(A2C, loss_class=A2CLoss, advantage_class=QMinusV)
    model = build(PPO, loss_class=ClipPPOLoss, vf_coef=0, trace=False, **EPOCHS)
    model.vf_coef = 0.5
    with pytest.raises(ValueError, match="`vf_coef` was 0"):
        model.learn(16)


@pytest.mark.parametrize(
    ("estimator", "lmbda", "n_steps", "is_traced"),
    [
        (value.GAE, 0.7, 8, True),
        (value.TDLambdaEstimator, 0.7, 8, True),
        (value.TD0Estimator, 0.0, 8, True),
        (value.TD1Estimator, 1.0, 8, False),
        (value.GAE, 0.7, 130, False),
    ],
)
def test_an_estimator_gives_the_default_advantages(estimator, lmbda, n_steps, is_traced):
    settings = {"gamma": 0.9, "gae_lambda": lmbda, "n_steps": n_steps, "n_envs": 2} | SGD
    model = build(A2C, advantage_class=estimator, **settings).learn(4 * n_steps)
    assert_same_weights(model, build(A2C, trace=False, **settings).learn(4 * n_steps))
    assert is_fast(model) == is_traced, model.fast_path


def test_v_trace_and_a_subclass_of_an_estimator():
    model = build(A2C, advantage_class=value.VTrace, trace=False)
    before = weights(model)
    assert (weights(model.learn(10)) - before).abs().max() > 1e-4
    halved, whole = (build(A2C, advantage_class=x, trace=False).learn(5) for x in (Halved, None))
    assert 2 * halved.rollout_buffer.advantages == pytest.approx(whole.rollout_buffer.advantages)
