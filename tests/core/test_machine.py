import os
import platform
from pathlib import Path

import pytest

from simple_rl import UsageError
from simple_rl.core import machine


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_memory_is_that_of_the_jobs_own_cgroup(tmp_path, monkeypatch, line, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("5000\n")
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert machine.memory() == 5000


def test_memory_for_each_cpu(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    with pytest.raises(UsageError, match=r"there are 0\.3 GB"):
        machine.check_memory(10**9, "weights")


def test_cores_are_those_that_we_may_use(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 5, 9}, raising=False)
    assert machine.cores() == 3


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="others give it back by themselves")
def test_freed_memory_goes_back_to_the_system():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    blocks = [b"x" * 50_000 for _ in range(2000)]
    blocks = blocks[::100]  # What is left pins the heap, as after a compilation.
    before = resident()
    machine.return_freed_memory()
    assert resident() < before - 50e6
