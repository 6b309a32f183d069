"""Runs every scenario on two ranks: `python -m tests.distributed.pair FOLDER`.

Each rank leaves a pickle there of what each scenario returned, or of the error that it raised.
"""

import os
import pickle
import signal
import sys
import traceback
import warnings
from datetime import timedelta
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.distributed as dist

from tests.distributed import same_data, scenarios


def run(rank, folder):
    os.chdir(folder)
    sys.stdout = sys.stderr = open(f"output{rank}.txt", "w", buffering=1)  # noqa: SIM115
    torch.set_num_threads(1)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "rich is experimental|With batch_size")
    store, patience = f"file://{folder}/store", timedelta(seconds=120)
    dist.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    results = {}
    for name, scenario in (same_data.SCENARIOS | scenarios.SCENARIOS).items():
        try:
            results[name] = scenario(rank)
        except Exception:
            results[name] = RuntimeError(traceback.format_exc())
        Path(f"results{rank}.pickle").write_bytes(pickle.dumps(results))
    if rank == 1:
        scenarios.small().learn(64, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    scenarios.small().learn(64)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [get_context("fork").Process(target=run, args=(n, sys.argv[1])) for n in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    print([process.exitcode for process in ranks])
