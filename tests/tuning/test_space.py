import math
import warnings
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import optuna
import pytest
from optuna.distributions import FloatDistribution, IntDistribution
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

import pg_plugins
from pg_plugins.runs.models import build_model
from pg_plugins.runs.settings import Settings, read_settings
from pg_plugins.sb3.envs import as_vec_env
from pg_plugins.tuning import search_space
from pg_plugins.tuning.envs import Envs
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.tasks import Tasks
from tests.cli.helpers import Crane, Gates
from tests.tuning.toys import Bandit

CARTPOLE = gym.make("CartPole-v1")
STUDIES = sorted((Path(__file__).parents[2] / "tuning").glob("*.yaml"))


def draws(space, count):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    return [space.settings(space.sample(study.ask())) for _ in range(count)]


def plan(**keys):
    return StudyPlan.from_settings(Settings.from_data({"algo": "ppo", "env": "CartPole-v1"} | keys))


@pytest.mark.parametrize("algo", pg_plugins.ALGORITHMS)
@pytest.mark.parametrize(("env_id", "n_envs"), [("CartPole-v1", 3), ("Pendulum-v1", 1)])
def test_every_draw_builds_without_a_warning(algo, env_id, n_envs):
    env = make_vec_env(Gates if algo == "maskableppo" else env_id, n_envs)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for settings in draws(search_space(algo, env), 12):
            model = build_model(settings, env)
            assert getattr(model, "batch_size", 0) <= model.n_steps * n_envs
            assert getattr(model, "k", 0) <= model.n_steps


@pytest.mark.parametrize("algo", pg_plugins.ALGORITHMS)
def test_the_default_params_give_the_constructors_own_model(algo):
    env = Gates() if algo == "maskableppo" else gym.make("Pendulum-v1")
    cls = getattr(pg_plugins, pg_plugins.ALGORITHMS[algo])
    space, study = search_space(algo, env), optuna.create_study()
    study.enqueue_trial(space.default_params)
    arguments = space.suggest(study.ask())
    ours, stock = cls(space.policy, env, seed=0, **arguments), cls(space.policy, env, seed=0)
    for name in arguments.keys() - {"policy_kwargs"}:
        mine, theirs = getattr(ours, name), getattr(stock, name)
        assert (mine(1) == theirs(1)) if callable(mine) else (mine == theirs), name
    assert str(ours.policy) == str(stock.policy)
    assert (ours.policy.parameters_to_vector() == stock.policy.parameters_to_vector()).all()
    assert space.settings(space.default_params) == space.defaults()


@pytest.mark.parametrize("algo", [x for x in pg_plugins.ALGORITHMS if x != "maskableppo"])
def test_every_draw_builds_with_every_feature(algo):
    features = {"use_masking": True, "distribution": "beta", "actor_keys": ["seen"]}
    env = as_vec_env(Crane())
    space = search_space(algo, env, policy="MultiInputGruPolicy", **features)
    sizes = {build_model(run, env).policy.lstm_actor.hidden_size for run in draws(space, 4)}
    assert len(sizes) > 1


@pytest.mark.parametrize(
    ("env", "fixed", "searched"),
    [
        (Gates, {}, {"net_arch"}),
        (Gates, {"policy": "MlpLstmPolicy"}, {"net_arch", "lstm_hidden_size"}),
        (Crane, {}, {"net_arch", "log_std_init"}),
        (Crane, {"distribution": "beta"}, {"net_arch"}),
    ],
)
def test_only_what_the_policy_has_is_searched(env, fixed, searched):
    names = search_space("ppo", env(), **fixed).distributions
    own = {name.partition(".")[2] for name in names if name.startswith("policy_kwargs.")}
    assert own == searched | {"activation_fn"}


def test_users_fix_narrow_and_add():
    given = {
        "gamma": {"low": "0.9", "high": 0.95},
        "vf_coef": {"low": 0, "high": 1},
        "n_epochs": IntDistribution(2, 4),
        "policy_kwargs": {"net_arch": [[8], {"pi": [4], "vf": [16]}]},
    }
    space = search_space("ppo", CARTPOLE, given, ent_coef=0.5, kl_penalty=1.0)
    assert space.distributions["vf_coef"] == FloatDistribution(0, 1)
    assert not {"one_minus_gamma", "ent_coef", "clip_range"} & space.distributions.keys()
    runs = [settings.arguments for settings in draws(space, 20)]
    assert all(0.9 <= run["gamma"] <= 0.95 and run["ent_coef"] == 0.5 for run in runs)
    assert {str(run["policy_kwargs"]["net_arch"]) for run in runs} == {
        "[8]",
        "{'pi': [4], 'vf': [16]}",
    }
    assert (space.default_params["gamma"], space.defaults().arguments["gamma"]) == (0.95, 0.99)


@pytest.mark.parametrize("fixed", [{"batch_size": 200}, {"n_steps": 100}])
def test_minibatches_divide_the_rollout_around_a_fixed_value(fixed):
    for settings in draws(search_space("ppo", CARTPOLE, **fixed), 30):
        assert fixed.items() <= settings.arguments.items()
        assert settings.arguments["n_steps"] % settings.arguments["batch_size"] == 0


@pytest.mark.parametrize(
    ("env", "steps", "most"),
    [
        (CARTPOLE, 48_000, 12),  # An eighth of the steps, in episodes of 500.
        (CARTPOLE, 1_000, 8),  # The default is always tried.
        (CARTPOLE, 10**6, 32),
        (make_vec_env("CartPole-v1", 5), 48_000, 10),  # Idle envs spend steps too.
        (as_vec_env(gym.make_vec("CartPole-v1", 5, "sync")), 48_000, 10),
        (gym.wrappers.TimeLimit(Bandit(), 10), 800, 10),
        (make_vec_env(Bandit), 1_000, 32),  # No time limit.
    ],
)
def test_reinforces_episodes_fit_the_budget(env, steps, most):
    assert search_space("reinforce", env, steps=steps).distributions["n_episodes"].high == most


def test_the_space_fits_the_env():
    pendulum = search_space("ppo", gym.make("Pendulum-v1")).distributions.keys()
    lake = search_space("ppo", gym.make("FrozenLake-v1"), policy="TabularPolicy")
    assert pendulum - lake.distributions.keys() == {
        "normalize_observations",
        *(f"policy_kwargs.{name}" for name in ("log_std_init", "net_arch", "activation_fn")),
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"space": {"gamma": 0.9}}, "gamma: give a list"),
        ({"space": {"gamma": {"low": 1, "high": 0.5}}}, "gamma: .*low"),
        ({"space": {"gamma": {"low": 0.5, "hi": 1}}}, "gamma: give a list"),
        ({"space": {"gamma": {"low": "0,5", "high": 1}}}, "must be numbers"),
        ({"space": {"gamma": {"low": 0.5, "high": 2}}}, "`gamma` must be between"),
        ({"space": {"gama": [0.9]}}, "Did you mean 'gamma'"),
        ({"space": {"n_epochs": {"low": 1.5, "high": 3}}}, "whole numbers"),
        ({"space": {"gamma": [0.9]}, "gamma": 0.8}, "given twice"),
        ({"space": {"steps": [1, 2]}}, "cannot be searched"),
        ({"space": {"policy_kwargs.activation_fn": [nn.ReLU]}}, "plain data"),
        ({"space": {"policy_kwargs.activation_fn": ["__import__('os')"]}}, "unknown activation"),
        ({"trails": 3}, "also has the setting 'trials'"),
    ],
)
def test_a_wrong_space_is_named_before_any_trial(keys, message):
    given = plan(**keys)
    problem = Tasks(given, Envs(given.settings, None), None).inspect()
    with pytest.raises(ValueError, match=message):
        raise problem


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trials": 0}, "trials must be"),
        ({"seeds": [1, 2]}, "seeds must be"),
        ({"objective": "best"}, "objective must be"),
        ({"objective": "time"}, "go together"),
        ({"sampler": "os.system"}, "choose from .*tpe"),
        ({"pruner": {"name": "percentile"}}, "cannot make the pruner"),
        ({"storage": "sqlite:///a.db"}, "pass --storage"),
    ],
)
def test_a_wrong_plan_is_named(keys, message):
    with pytest.raises(ValueError, match=message):
        plan(**keys)


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_samplers_and_pruners_by_name():
    given = plan(sampler="QMCSampler", pruner={"name": "successive_halving", "reduction_factor": 2})
    assert type(given.make_sampler()) is optuna.samplers.QMCSampler
    assert given.make_pruner()._reduction_factor == 2
    assert type(plan(pruner="none").make_pruner()) is optuna.pruners.NopPruner


def test_no_two_runs_share_an_envs_seed():
    given = plan(seeds=1000, finalist_seeds=1000, test_seeds=1000)
    seeds = sorted(s for stage in ("search", "final", "test") for s in given.run_seeds(stage))
    assert min(b - a for a, b in pairwise(seeds)) > 2 * 10_000
    assert seeds[-1] + 2**15 < 2**32


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
@pytest.mark.filterwarnings("ignore:BruteForceSampler is experimental")
def test_the_ready_studies_are_valid(path):
    given = StudyPlan.from_settings(read_settings(path))
    space, env, _ = Tasks(given, Envs(given.settings, None), None).inspect()
    assert env == {"env": given.settings.env}
    if given.sampler == "bruteforce":  # It must try every point, so any may come first.
        assert given.trials == math.prod(len(d.choices) for d in space.distributions.values())
    else:
        assert space.default_params.keys() == space.distributions.keys()


def test_the_start_of_a_schedule_is_searched_from_the_default_rate():
    ranges = {"learning_rate.start": {"low": 1e-4, "high": 1e-2}}
    space = search_space("ppo", gym.make("CartPole-v1"), ranges, learning_rate={"end": 0})
    assert "learning_rate" not in space.distributions
    assert space.defaults().arguments["learning_rate"] == {"start": 3e-4, "end": 0}
    chosen = space.settings(space.default_params | {"learning_rate.start": 0.002})
    assert chosen.arguments["learning_rate"] == {"start": 0.002, "end": 0}
