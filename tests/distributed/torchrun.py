"""torchrun, with its store on loopback only. By itself it listens on every interface."""

import socket
import sys

from torch.distributed import TCPStore, run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # torchrun's own store is multi-tenant too, so it shares this one's server.
    store = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    address = "--rdzv-backend=static", f"--master-addr={host}", f"--master-port={port}"
    run.main([*address, *sys.argv[1:]])
