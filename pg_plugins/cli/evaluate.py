"""Score a saved model, and record a video of it if asked."""

import argparse

from pg_plugins.cli.options import add_settings_options, model_settings, overrides, path
from pg_plugins.runs.folder import model_at
from pg_plugins.runs.settings import EVALUATION_EPISODES, EVALUATION_SEED, whole_number

_CHANGEABLE = (
    *("algo", "env", "env_kwargs", "device"),
    *("env_wrapper", "vec_env_wrapper", "frame_stack"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL_OR_DIR", type=path, help="a run's or study's folder, or a zip file")
    add_settings_options(parser)
    add("--episodes", metavar="N", help="episodes to play (default: %(default)s)")
    add("--seed", metavar="S", help="random seed (default: %(default)s)")
    add("--stochastic", action="store_true", help="sample actions instead of taking the likeliest")
    add("--video", metavar="FILE", type=path, help="record the first episode to an .mp4 file")
    add("--trust", action="store_true", help="let the model file run the code that it holds")
    parser.set_defaults(episodes=EVALUATION_EPISODES, seed=EVALUATION_SEED)


def run(arguments: argparse.Namespace) -> None:
    episodes, seed = (whole_number(name, getattr(arguments, name)) for name in ("episodes", "seed"))
    model = model_at(arguments.model)
    changes = overrides(arguments, "algo", "env")
    for key, _ in changes:
        if key.partition(".")[0] not in _CHANGEABLE:
            raise ValueError(f"evaluate can set only {', '.join(_CHANGEABLE)}, not {key!r}")
    settings = model_settings(model, changes)
    if arguments.video and arguments.video.suffix.lower() != ".mp4":
        raise ValueError(f"the video's name must end in .mp4, not {arguments.video}")
    if arguments.video and arguments.video.exists():
        raise ValueError(f"{arguments.video} would be overwritten. Choose another name")

    from pg_plugins.runs.evaluation import evaluate

    score = evaluate(
        model,
        settings,
        episodes=episodes,
        seed=seed,
        deterministic=not arguments.stochastic,
        video=arguments.video,
        trust=arguments.trust,
    )
    print(score)
    if arguments.video:
        print(f"  video     {arguments.video}")
