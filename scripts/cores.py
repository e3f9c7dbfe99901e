"""Runs a benchmark's jobs side by side, each on one core."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")


def results(function: Callable[[Job], dict], jobs: Sequence[Job]) -> dict[Job, dict]:
    context, ours = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    free = context.Queue()
    for core in ours:
        free.put(core)
    with ProcessPoolExecutor(len(ours), context, _pin, (free,)) as pool:
        return dict(zip(jobs, pool.map(function, jobs), strict=True))


def _pin(free: "multiprocessing.Queue[int]") -> None:
    os.sched_setaffinity(0, {free.get()})
