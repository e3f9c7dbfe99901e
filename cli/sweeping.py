"""A grid of seeds and bindings, one run directory each, started on this machine."""

import functools
import hashlib
import itertools
import logging
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from simple_rl.config import parsing
from simple_rl.core.errors import Error, Interrupted, UsageError
from simple_rl.core.signals import stop
from simple_rl.envs import making
from simple_rl.envs.pool import PoolCache
from simple_rl.run import changes, presets, request
from simple_rl.run.settings import Resolved
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.status import read_counters

log = logging.getLogger("simple_rl")
MAX_RUNS = 1000  # Also the largest job array that Slurm takes by default.


class Job(NamedTuple):
    directory: Path
    command: list[str]
    finished: bool


def plan(
    output_dir: Path,
    sources: Sequence[str],
    bindings: Sequence[str],
    env: str | None,
    grid: Sequence[str],
    seeds: str,
) -> list[Job]:
    """Checks the config of every run. A run's name depends on its own values alone."""
    axes, seed_list = [_axis(text) for text in grid], _seeds(seeds)
    if (count := len(seed_list) * math.prod(map(len, axes))) > MAX_RUNS:
        raise UsageError(f"the sweep has {count:,} runs; the limit is {MAX_RUNS:,}")
    varied = {axis[0].partition("=")[0] for axis in axes}
    if "SimPLe.seed" in {*varied, *parsing.read([], bindings).bindings}:
        raise UsageError("give a sweep's seeds with --seeds")
    if env and "Env.id" in varied:
        raise UsageError("--env would override the grid's Env.id; give one of the two")
    runs = {}
    for point, seed in itertools.product(itertools.product(*axes), seed_list):
        directory = output_dir / "_".join([*map(_slug, sorted(point)), f"seed-{seed}"])
        lines = [*bindings, *point]
        resolved, run = _requested(sources, directory, seed, lines, env)
        if "Env.id" not in varied:  # Otherwise it is one run's failure, which stops no other.
            making.check_named(resolved.settings.env)
        command = [
            *(sys.executable, "-P", "-m", "simple_rl_cli", "train"),
            *(f"--config={source}" for source in sources),
            *(f"--set={line}" for line in lines),
            *([f"--env={env}"] if env else []),
            *(f"--seed={seed}", f"--output-dir={directory}"),
        ]
        runs[directory] = Job(directory, command, _finished(run, resolved))
    return list(runs.values())


def _requested(
    sources: Sequence[str], directory: Path, seed: int, lines: list[str], env: str | None
) -> tuple[Resolved, RunDirectory]:
    """To choose its preset a run makes its env, which this machine may be unable to do."""
    with closing(PoolCache()) as pools:
        ask = functools.partial(request.requested, pools=pools)
        named = env or parsing.read([], lines).value("Env.id")
        if sources or not named or RunDirectory(directory).begun:
            return ask(sources, directory, seed, lines, env)
        with suppress(UsageError):
            return ask([presets.IMAGES.default], directory, seed, lines, env)
        return ask([presets.VECTORS.default], directory, seed, lines, env)


def run_here(runs: Sequence[Job], jobs: int) -> None:
    """One failed run does not stop the rest. A signal is passed on to those under way."""
    waiting, failed = list(runs), []
    running: dict[Path, subprocess.Popen[bytes]] = {}
    slots: dict[Path, int] = {}
    gpus = _gpus()
    with stop.listening():
        while (waiting or running) and not stop.requested:
            if waiting and len(running) < jobs:
                run = waiting.pop(0)
                slots[run.directory] = min({*range(jobs)} - {slots[each] for each in running})
                running[run.directory] = _start(run, gpu_share(slots[run.directory], jobs, gpus))
            time.sleep(0.05)
            for directory in [each for each in running if running[each].poll() is not None]:
                code = running.pop(directory).returncode
                if code and not stop.requested:
                    failed.append(directory.name)
                log.info("%s: %s", directory, _outcome(directory, code))
        for process in running.values():
            process.terminate()
        for process in running.values():
            process.wait()
        if stop.requested:
            raise Interrupted
    if failed:
        raise Error(f"{len(failed)} of {len(runs)} runs failed: {', '.join(failed)}")


def gpu_share(slot: int, jobs: int, gpus: Sequence[str]) -> dict[str, str]:
    """The variable that gives each job one GPU in turn."""
    return {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus and jobs > 1 else {}


def _gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [each for each in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if each]
    return [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


def _start(run: Job, variables: dict[str, str]) -> subprocess.Popen[bytes]:
    _log_of(run.directory).parent.mkdir(parents=True, exist_ok=True)
    with _log_of(run.directory).open("ab") as output:
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen(
            [*run.command, "--processes=1"], env=os.environ | variables, **streams
        )


def _log_of(directory: Path) -> Path:
    # Hidden, so that `DIRECTORY/*` names the runs and nothing else.
    return directory.parent / ".logs" / f"{directory.name}.log"


def _outcome(directory: Path, code: int) -> str:
    if code == 0:
        return "finished"
    last = _log_of(directory).read_text(errors="replace").splitlines()[-1:]
    return f"exit code {code}; {_log_of(directory)} ends: {''.join(last)}"


def _finished(directory: RunDirectory, resolved: Resolved) -> bool:
    """Where in doubt, `train` is left to say what is wrong."""
    try:
        begun = RunDirectory.existing(directory.path)
        changed = changes.check(begun, resolved, accept=False, names_data=True)
        return not any(changed) and read_counters(directory).epoch >= resolved.settings.n_epochs
    except Error:
        return False


def _axis(text: str) -> list[str]:
    bindings = parsing.read([], [text]).bindings
    values = [binding.value for binding in bindings.values()]
    if len(values) != 1 or not isinstance(values[0], list | tuple) or not values[0]:
        raise UsageError(f"--grid {text!r} must give a list of values, as in 'PPO.clip=[0.1, 0.2]'")
    return [f"{key}={parsing.literal(value)}" for key in bindings for value in values[0]]


def _seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.replace(",", " ").split() or [""]:
        ends = re.fullmatch(r"(\d+)(?:-(\d+))?", part)
        if not ends or not 0 <= int(ends[2] or ends[1]) - int(ends[1]) < MAX_RUNS:
            raise UsageError(
                f"--seeds must read like 0,1,2 or 0-4, up to {MAX_RUNS:,}, not {text!r}"
            )
        seeds += range(int(ends[1]), int(ends[2] or ends[1]) + 1)
    return seeds


def _slug(binding: str) -> str:
    """A name that any shell and file system takes. Where that loses something, a hash is added."""
    if re.fullmatch(r"[\w./]+=[\w.+-]{1,30}", binding, re.ASCII):
        return binding.replace("/", ".").replace("=", "-")
    readable = re.sub(r"[^\w.]+", "-", binding, flags=re.ASCII)[:40].strip("-")
    return f"{readable}-{hashlib.sha256(binding.encode()).hexdigest()[:6]}"
