"""Runs a benchmark's jobs side by side, each on one core where the system can see to that."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
CAN_PIN = hasattr(os, "sched_setaffinity")


def results(function: Callable[[Job], dict], jobs: Sequence[Job]) -> dict[Job, dict]:
    context = multiprocessing.get_context("spawn")
    ours = os.sched_getaffinity(0) if CAN_PIN else range(os.cpu_count() or 1)
    free = context.Queue()
    for core in ours:
        free.put(core)
    with ProcessPoolExecutor(len(ours), context, _pin if CAN_PIN else None, (free,)) as pool:
        return dict(zip(jobs, pool.map(function, jobs), strict=True))


def _pin(free: "multiprocessing.Queue[int]") -> None:
    os.sched_setaffinity(0, {free.get()})
