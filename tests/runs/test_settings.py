import re

import pytest

from pg_plugins.runs.settings import Settings, read_settings

BASE = "algo: PPO\nenv: CartPole-v1\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        (tmp_path / "a.yaml").write_text(text)
        return read_settings(tmp_path / "a.yaml", overrides)

    return read


def test_overrides_go_over_the_file_in_turn(read):
    text = BASE + "steps: 1e6\ngamma: 0.9\nenv_kwargs: &k {a: 1}\nloss_kwargs: *k"
    settings = read(text, ("gamma", 0.5), ("gamma", 0.8), ("env_kwargs.b.c", 2), ("seed", "3"))
    assert settings == Settings(
        algo="ppo",
        env="CartPole-v1",
        steps=1_000_000,
        seed=3,
        env_kwargs={"a": 1, "b": {"c": 2}},
        arguments={"gamma": 0.8, "loss_kwargs": {"a": 1}},
    )
    assert Settings.from_data(settings.to_data()) == settings


def test_quoted_numbers_are_numbers_unless_text_is_expected(read):
    settings = read(BASE + "target_kl: '1e-2'\ntensorboard_log: '007'\nenv_kwargs: {map: '01'}")
    assert settings.arguments == {"target_kl": 0.01, "tensorboard_log": "007"}
    assert settings.env_kwargs == {"map": "01"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "holds no settings"),
        ("gamma=0.9", "must hold `name: value` pairs"),
        ("algo: ppo\nenv_id: A-v0", "no env is given (the settings have 'env_id')"),
        ("algo: ppo\nenv: 3", "env must be a name"),
        (BASE + "1: 2", "the key 1"),
        (BASE + "steps: 1,000", "steps must be a whole number"),
        (BASE + "steps: .inf", "steps must be a whole number"),
        (BASE + "steps: 1.5", "steps must be a whole number"),
        (BASE + "n_envs: true", "n_envs must be a whole number"),
        (BASE + "seed: -1", "seed must be a whole number"),
        (BASE + "policy_kwargs: net_arch", "policy_kwargs must hold `name: value`"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(text)


def test_only_the_command_line_can_name_a_module_to_import(read):
    text = "algo: ppo\nenv: my_envs:Maze-v0"
    with pytest.raises(ValueError, match="imports a module"):
        read(text)
    assert read(text, ("env", "my_envs:Maze-v0")).env == "my_envs:Maze-v0"


def test_differences_are_those_that_change_the_run(read):
    saved = read(BASE + "gamma: 0.9\nent_coef: 0\ndevice: cuda\nenv_kwargs: {a: .nan}")
    asked = read(BASE + "gamma: 0.8\nent_coef: 0.0\ndevice: cpu\nenv_kwargs: {a: .nan}")
    assert saved.differences(asked) == ["gamma is 0.9, not 0.8"]


@pytest.mark.parametrize(
    ("typed", "algo"),
    [
        ("ppo_lstm", "recurrentppo"),
        ("Recurrent-PPO", "recurrentppo"),
        ("ppo_recurrent", "recurrentppo"),
        ("maskable_ppo", "maskableppo"),
        ("ppo_mask", "maskableppo"),
        ("actor_critic", "actorcritic"),
    ],
)
def test_an_algorithm_is_found_by_its_other_names(typed, algo):
    assert Settings.from_data({"algo": typed, "env": "CartPole-v1"}).algo == algo
