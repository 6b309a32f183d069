"""Counts the cores that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def available_cores(root: Path = Path("/")) -> int:
    """The cores that the process may run on, or fewer if a container or service has a quota."""
    return min([os.process_cpu_count() or 1, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """The limits of Linux's control groups, in cores. Most of these files are usually absent."""
    groups = root / "sys/fs/cgroup"
    own = Path()
    with suppress(OSError, IndexError):
        own = Path((root / "proc/self/cgroup").read_text().split("0::/")[1].strip())
    sources = [[groups / group / "cpu.max"] for group in (own, *own.parents)]
    sources.append([groups / "cpu/cpu.cfs_quota_us", groups / "cpu/cpu.cfs_period_us"])
    for files in sources:
        with suppress(OSError):
            quota, period = " ".join(file.read_text() for file in files).split()
            if quota.isdigit():  # No limit is written as "max" or -1.
                yield int(quota) / int(period)
