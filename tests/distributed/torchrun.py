"""torchrun with two ranks, and its store on loopback only, where it would use every interface.

It forks the ranks, which so need not each import the libraries.
"""

import socket
import sys

import torch
from torch.distributed import TCPStore, run

import pg_plugins.algorithms  # noqa: F401

if __name__ == "__main__":
    torch.set_num_threads(1)
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # torchrun's own store is multi-tenant too, so it shares this one's server.
    store = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    address = "--rdzv-backend=static", f"--master-addr={host}", f"--master-port={port}"
    run.main([*address, "--nproc-per-node=2", "--start-method=fork", "--run-path", *sys.argv[1:]])
