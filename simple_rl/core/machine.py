"""How much of the machine is ours, which under a scheduler is less than it has."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from simple_rl.core.errors import UsageError

WINDOWS = sys.platform == "win32"
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory() -> int:
    import psutil

    def slurm(name: str) -> int:
        return int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0

    granted = slurm("MEM_PER_NODE") or slurm("MEM_PER_CPU") * (slurm("CPUS_ON_NODE") or cores())
    whole: int = psutil.virtual_memory().total
    return min(whole, granted * 2**20 or whole, *_cgroup_limits())


def check_memory(needed: int, what: str) -> None:
    if needed > (ours := memory()):
        raise UsageError(
            f"{what} need {needed / 1e9:,.1f} GB of memory; there are {ours / 1e9:,.1f} GB"
        )


def return_freed_memory() -> None:
    """Compiling takes up to a gigabyte, which glibc would keep until the process ends."""
    if not WINDOWS and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def after_fork(in_child: Callable[[], object]) -> None:
    if not WINDOWS:
        os.register_at_fork(after_in_child=in_child)


def refuse_on_windows(what: str) -> None:
    if WINDOWS:
        raise UsageError(
            f"{what} needs Linux, macOS or WSL. On Windows itself, logs, policies and export work"
        )


def _cgroup_limits() -> Iterator[int]:
    """Of our own group and of each above it, in either version of cgroups."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                file = CGROUPS / controllers / folder / name
                if file.exists() and (limit := file.read_text().strip()).isdigit():
                    yield int(limit)
