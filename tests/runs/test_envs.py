"""The envs that settings describe: their wrappers, their scores and their files."""

import re
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results

from pg_plugins import preset
from pg_plugins.runs import envs
from pg_plugins.runs.envs import make_env, make_envs
from pg_plugins.runs.models import build_model, make_callbacks
from pg_plugins.runs.own_code import OwnCode
from pg_plugins.runs.settings import Settings
from pg_plugins.runs.yaml_data import parse_yaml

SB3 = "stable_baselines3.common"
ATARI = f"env_wrapper: {SB3}.atari_wrappers.AtariWrapper"
pytestmark = pytest.mark.usefixtures("imported")


def settings(text="", env="MineCorridor-v0"):
    return Settings.from_data({"algo": "a2c", "env": env} | (parse_yaml(text, "text") or {}))


def play(env, steps):
    """The first env's rewards, and the (return, length) of its scored episodes."""
    rewards, episodes = [], []
    with closing(env):
        env.reset()
        for _ in range(steps):
            _, reward, _, infos = env.step(np.zeros(env.num_envs, int))
            rewards.append(float(reward[0]))
            if episode := infos[0].get("episode"):
                episodes.append((episode["r"], episode["l"]))
    return rewards, episodes


@pytest.mark.parametrize(
    ("text", "reward", "episodes"),
    [
        ("env: MineScaled-v0", 0.1, [(6, 6)] * 2),
        ("{env: MineScaled-v0, env_wrapper: mine.doubled}", 0.2, [(6, 6)] * 2),
        ("env_wrapper: [mine.Scale: {by: '3'}, mine.doubled]", 6, [(6, 6)] * 2),
        (
            "env_wrapper: {gymnasium.wrappers.TransformReward: {func: mine.halved}}",
            0.5,
            [(6, 6)] * 2,
        ),
        (
            "env_wrapper: [mine.Scale, gymnasium.wrappers.RecordEpisodeStatistics]",
            0.1,
            [(6, 6)] * 2,
        ),
        (f"env_wrapper: [mine.Scale, {SB3}.monitor.Monitor]", 0.1, [(6, 6)] * 2),
        (
            f"{{env_wrapper: mine.Scale, vec_env_wrapper: {SB3}.vec_env.VecMonitor}}",
            0.1,
            [(6, 6)] * 2,
        ),
        ("env_wrapper: {gymnasium.wrappers.TimeLimit: {max_episode_steps: '5'}}", 1, [(5, 5)] * 2),
        ("env_wrapper: [mine.Scale, mine.GiveUp]", 0.1, [(4, 4)] * 3),
        ("env_wrapper: mine.Lives", 1, [(6, 6)] * 2),
    ],
)
def test_wrappers_change_the_rewards_but_not_the_scores(text, reward, episodes):
    assert play(make_envs(settings(text), 2), 12) == (pytest.approx([reward] * 12), episodes)


@pytest.mark.parametrize("env", ["MineCorridor-v0", "MineScaled-v0"])
def test_only_evaluation_cuts_long_episodes(env, monkeypatch):
    monkeypatch.setattr(envs, "MAX_EPISODE_STEPS", 4)
    assert play(make_envs(settings(env=env), training=False), 6)[1] == [(4, 4)]
    assert play(make_envs(settings(env=env)), 6)[1] == [(6, 6)]


def test_frames_are_stacked():
    env = make_envs(settings("frame_stack: 3"))
    env.reset()
    env.step([0])
    assert env.step([0])[0].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env: MineErrand-v0", "observation['mission'] is a Text space"),
        ("env: MineMaze-v0", "add --import"),
        ("env_wrapper: mine.forgetful", "mine.forgetful must return a gymnasium.core.Env"),
        ("env_wrapper: {mine.Scale: {bye: 2}}", "cannot make the env_wrapper mine.Scale"),
        ("env_wrapper: {mine.Scale: null, by: 2}", "indented under it"),
        ("env_wrapper: gymnasium.wrappers.FrameStack", "renamed"),
        ("env_wrapper: gymnasium.wrappers.NormalizeObservation", "set normalize_observations"),
        (f"vec_env_wrapper: {SB3}.vec_env.VecNormalize", "set normalize_observations"),
        ("env_wrapper: {gymnasium.wrappers.TransformReward: {func: 2}}", "unknown func '2'"),
        ("frame_stack: 0", "frame_stack must be a whole number"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_envs(settings(text))


def test_a_wrapper_may_drop_a_text_observation():
    text = "env_wrapper: {gymnasium.wrappers.FilterObservation: {filter_keys: [place]}}"
    assert [*make_env(settings(text, "MineErrand-v0")).observation_space] == ["place"]


@pytest.mark.parametrize("path", ["{outside}", "../outside", "a/../../outside", "link/a", "."])
@pytest.mark.parametrize(
    ("key", "name", "arguments"),
    [
        ("env_wrapper", "gymnasium.wrappers.RecordVideo", "video_folder: PATH"),
        ("env_wrapper", f"{SB3}.monitor.Monitor", "filename: PATH"),
        ("env_wrapper", "mine.OwnMonitor", "filename: PATH"),
        ("vec_env_wrapper", f"{SB3}.vec_env.VecMonitor", "filename: PATH"),
        ("vec_env_wrapper", f"{SB3}.vec_env.VecVideoRecorder", "video_folder: PATH"),
        ("env_wrapper", "gymnasium.wrappers.RecordVideo", "video_folder: a, name_prefix: PATH"),
        ("callback", f"{SB3}.callbacks.CheckpointCallback", "save_freq: 1, save_path: PATH"),
    ],
)
def test_nothing_stock_writes_outside_the_run(tmp_path, key, name, arguments, path):
    (run := tmp_path / "run").mkdir()
    (outside := tmp_path / "outside").mkdir()
    (run / "link").symlink_to(outside)
    arguments = arguments.replace("PATH", repr(path.format(outside=outside)))
    given = settings(f"{key}: {{{name}: {{{arguments}}}}}")
    make = make_callbacks if key == "callback" else make_envs
    with (
        OwnCode.of([f"{SB3}.callbacks", "mine"]).active(),
        pytest.raises(ValueError, match=r"inside the run's folder|a file's name alone"),
    ):
        make(given, folder=run)
    assert not [*outside.iterdir()]


def test_stock_writers_write_in_the_run_or_nowhere(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    given = settings(f"""
        n_envs: 2
        trace: false
        env_kwargs: {{render_mode: rgb_array}}
        env_wrapper:
          - gymnasium.wrappers.RecordVideo: {{video_folder: videos}}
          - {SB3}.monitor.Monitor: {{filename: logs/env}}
        callback:
          {SB3}.callbacks.CheckpointCallback: {{save_freq: 10, save_path: saved}}
    """)
    for folder in (None, tmp_path / "run", tmp_path / "run"):  # The last is a resumed run.
        with OwnCode.of([f"{SB3}.callbacks"]).active():
            callbacks = make_callbacks(given, folder)
        with closing(make_envs(given, folder=folder)) as env:
            build_model(given, env).learn(20, callbacks)
    assert not [*work.iterdir()]
    for videos in ("videos", "videos-2"):
        assert (folder / videos / "rl-video-episode-0.mp4").exists()
    assert (folder / "saved" / "rl_model_20_steps.zip").exists()
    assert load_results(folder / "logs")["r"].tolist() == [6] * 4


def test_a_callback_that_settings_cannot_give_an_env_is_refused():
    given = settings(f"callback: {SB3}.callbacks.StopTrainingOnRewardThreshold")
    with OwnCode.of([f"{SB3}.callbacks"]).active(), pytest.raises(ValueError, match="needs an env"):
        make_callbacks(given)


def test_an_atari_score_is_a_whole_games_unclipped_points():
    """Space Invaders has three lives, and each alien is worth 5 points or more."""
    fire = np.ones(1, int)
    with closing(make_envs(settings(ATARI, "ALE/SpaceInvaders-v5"), training=False)) as env:
        ale = env.envs[0].unwrapped.ale
        env.seed(0)
        env.reset()
        frame = ale.getEpisodeFrameNumber()
        env.step(fire)
        assert ale.getEpisodeFrameNumber() == frame + 4
        env.seed(0)
        env.reset()  # In mid-life, where the wrapper alone would play on.
        assert ale.getEpisodeFrameNumber() == frame
        kills = lives = 0
        info = {}
        while "episode" not in info:
            _, (reward,), (done,), (info,) = env.step(fire)
            kills, lives = kills + reward, lives + done
    assert lives == 3
    assert info["episode"]["r"] >= 5 * kills > 0


def test_atari_has_the_usual_settings():
    model = preset("ppo", "ALE/Pong-v5", n_envs=1).build()
    assert model.observation_space == gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    assert type(model.policy.features_extractor).__name__ == "NatureCNN"
    assert (model.n_epochs, model.clip_range(1), model.clip_range(0)) == (4, 0.1, 0)
