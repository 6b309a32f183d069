"""Times training and single calls beside the peers, on one core, and prints Markdown tables.

Training rows are in steps per second. The process columns list the libraries in the same order.
"""

import argparse
import json
import re
from pathlib import Path

from benchmarks import machine, predicting, scaling, startup, training, updates
from benchmarks.cases import INSTALLED, PEERS, Cases, Options
from benchmarks.timing import header, row

_VERDICTS = {True: "yes", False: "**no**", None: ""}


def cases(pattern: str, options: Options) -> Cases:
    return {
        name: measure
        for part in (training, predicting, updates, startup, scaling)
        for name, measure in part.cases(options).items()
        if re.search(pattern, name)
    }


def report(chosen: Cases, out: Path | None) -> None:
    """Prints and saves each row as it comes. Rows that are not run again stay in the file."""
    saved = json.loads(out.read_text()) if out and out.exists() else {}
    table = None
    for name, measure in chosen.items():
        result = measure()
        group, label = name.split(": ")
        if group != table:
            header(table := group, *result.cells, "Target", "Met")
        row([label, *result.cells.values(), result.target, _VERDICTS[result.met]])
        saved[name] = result.figures | {"target": result.target, "met": result.met}
        if out:
            out.write_text(json.dumps(saved, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("only", nargs="?", default="", help="a regular expression for the rows to run")
    add("--list", action="store_true", help="name the rows, and run nothing")
    add("--peers", nargs="*", choices=PEERS, default=INSTALLED, help="run only these peers")
    add("--processes", action="store_true", help="add each whole process's time and peak memory")
    add("--seed", type=int, default=Options.seed, help="draws the random rows")
    add("--rounds", type=int, default=Options.rounds, help="each figure is the median of these")
    add("--seconds", type=float, default=Options.seconds, help="a contender's turn in a round")
    add("--out", type=Path, help="a JSON file to add the results to")
    given = parser.parse_args()
    options = Options(given.rounds, given.seconds, tuple(given.peers), given.seed, given.processes)
    if not (chosen := cases(given.only, options)):
        parser.error(f"no row matches {given.only!r}; --list names them")
    if given.list:
        print(*chosen, sep="\n")
        return
    machine.prepare()
    with machine.pinned({max(machine.CORES)}):
        report(chosen, given.out)


if __name__ == "__main__":
    main()
