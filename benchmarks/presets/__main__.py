import argparse
from pathlib import Path

from benchmarks import presets
from benchmarks.machine import prepare
from benchmarks.presets.ablation import ablation
from benchmarks.presets.adopt import adopt
from benchmarks.presets.dependable import dependable
from benchmarks.presets.general import generalize, unknown
from benchmarks.presets.scores import SOURCES, scores
from benchmarks.presets.solve import solve
from benchmarks.presets.story import story


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.presets", description=presets.__doc__)
    commands = parser.add_subparsers(required=True)
    add = {}
    for run in (adopt, generalize, dependable, scores, unknown, solve, story, ablation):
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        add[run] = command.add_argument
        add[run]("--steps", type=lambda text: int(float(text)), help="in place of the usual number")
    add[adopt]("studies", metavar="DIR", type=Path, nargs="+")
    for run in add.keys() - {adopt}:
        add[run]("pattern", nargs="?", default="", help="a regular expression that picks rows")
        add[run]("--out", type=Path, default=Path("runs/presets"), help="keeps the finished runs")
        add[run]("--workers", type=int, default=1)
    for run, seeds, episodes in (
        (dependable, None, 100),
        (scores, 5, 10),
        (unknown, 5, 50),
        (solve, 5, 20),
        (story, 10, 10),
        (ablation, 25, 5),
    ):
        add[run]("--seeds", type=int, default=seeds)
        add[run]("--episodes", type=int, default=episodes, help="in each evaluation")
    for run, source, points in ((scores, "preset", 30), (story, "defaults", 20)):
        add[run]("--settings", dest="source", choices=SOURCES, default=source)
        add[run]("--evaluations", type=int, default=points, help="points on each curve")
    add[story]("--env", default="CartPole-v1")
    add[story]("--image", type=Path, default=Path("docs/story.svg"))
    add[ablation]("--evaluations", type=int, default=10, help="points on each curve")
    return parser


if __name__ == "__main__":
    arguments = vars(parser().parse_args())
    prepare()
    arguments.pop("run")(**arguments)
