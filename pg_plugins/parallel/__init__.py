"""The processes behind `ParallelVecEnv`. Workers import this package, so it brings in no torch.

| File | Job |
|---|---|
| `block` | Steps the envs that one process holds, and writes into shared arrays |
| `worker` | Starts, asks and ends the process around a block |
| `mailbox` | Passes messages between two processes, and waits for them |
| `packing` | Turns actions, infos and errors into bytes |
| `inheritance` | Gives a worker its registered envs and its random seeds |
| `cores` | Counts the cores that this process may use |
"""
