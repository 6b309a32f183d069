"""Runs a script in a process of its own, without waiting for torch to be imported each time.

The process is a fork of a server that has imported other projects' libraries. So the script
still imports our algorithms afresh, and nothing that it does reaches the next script.
"""

import atexit
import gc
import json
import os
import runpy
import subprocess
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

LIBRARIES = [
    *("torch._dynamo", "stable_baselines3", "sb3_contrib", "optuna", "matplotlib.figure"),
    "pg_plugins._torchrl",  # TorchRL, without its changes to the process.
]


def run_script(code, folder):
    """Runs the code as `python script.py` would in that folder."""
    (folder / "script.py").write_text(code)
    server = _server()
    try:
        print(json.dumps(str(folder)), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
    except BaseException:  # Its answer would otherwise go to the next script.
        _server.cache_clear()
        raise
    assert status == 0, f"It exited with {status}:\n{(folder / 'stderr.txt').read_text()}"


@cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-P", __file__], **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    """Returns only in a fork, with the folder of its script."""
    for name in LIBRARIES:
        import_module(name)
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            return Path(json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def _end_if(succeeded):
    """Runs after all other exit handlers, and saves the half second of unloading torch."""
    if succeeded:
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    atexit.register(_end_if, succeeded := [])
    os.chdir(folder := _serve())
    for number, name, mode in [
        (0, os.devnull, "r"),
        (1, "stdout.txt", "w"),
        (2, "stderr.txt", "w"),
    ]:
        with open(name, mode) as file:
            os.dup2(file.fileno(), number)
    sys.path.insert(0, str(folder))
    runpy.run_path(str(folder / "script.py"), run_name="__main__")
    succeeded.append(True)
