"""`train`, `collect` and `export`, which bring the loop and its verdict together."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

from simple_rl.analysis.verdict import judge
from simple_rl.config.parsing import Source
from simple_rl.core.errors import Error, UsageError
from simple_rl.core.signals import stop
from simple_rl.envs import making
from simple_rl.envs.pool import PoolCache
from simple_rl.envs.stepping import controller_behavior, random_behavior
from simple_rl.export import writing
from simple_rl.policies.saved import Period, load_policy, with_verdict
from simple_rl.run import background, changes, request, schedule
from simple_rl.run.baseline import FROM_PYTHON, anchored, is_code, loader
from simple_rl.run.context import Run
from simple_rl.run.hidden_state import HIDDEN_STATE, HiddenState
from simple_rl.run.learner_process import LearnerProcess, RemoteLearning, learner_process
from simple_rl.run.opening import opened
from simple_rl.run.state import State
from simple_rl.storage import files
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.storage.status import read_counters, read_verdict, status
from simple_rl.trainer.hosts import Hosts

PathLike = str | os.PathLike[str]
REJECTED = {
    "worse": "it did worse than what it was compared with",
    "unsupported": "its data cannot support a controller",
}


def train(
    config: Source | Sequence[Source] = (),
    output_dir: PathLike | None = None,
    seed: int | None = None,
    bindings: str | Sequence[str] = (),
    env: str | making.Factory | None = None,
    *,
    accept_changes: bool = False,
    callback: schedule.Callback | None = None,
    steps: int | None = None,
    log: PathLike | Sequence[PathLike] = (),
    baseline: PathLike | Callable[..., Any] | None = None,
    ray: str | None = None,
    coordinator: str | None = None,
    processes: int | None = None,
    process: int | None = None,
    on_finding: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Trains, or resumes, and returns what `simple-rl status --json` would print.

    Args:
      config: presets or gin files; later ones win. With none, the run's own or a general preset.
      output_dir: the run directory; by default `runs/<preset or env>-<seed>`.
      seed: short for a binding of `SimPLe.seed`, whose default is 0.
      bindings: lines such as `"SimPLe.n_epochs = 20"`, which win over every file.
      env: a Gymnasium id, `module:Id`, `file.py:factory`, or a function that makes the env.
      accept_changes: resume under changed settings, if they fit the stored shapes.
      callback: gets each finished epoch's number and score, and returns True to stop there.
      steps: the budget of real steps. A larger one extends the run.
      log: a plant's log or several, with an env or without. `Log` names the columns.
      baseline: the controller to start from and to beat: a function or a class, `file.py:name`,
        `module:name`, a policy file or a run.
      ray: the address of a Ray cluster, on which the envs then run.
      coordinator: `HOST:PORT` of process 0, for one run on several hosts.
      processes: how many make this call.
      process: the number of this one. Only 0 collects and writes; the others return `{}`.
      on_finding: gets each sentence of the verdict.
    """
    sources = [config] if isinstance(config, str | os.PathLike) else config
    lines = [bindings] if isinstance(bindings, str) else bindings
    logs = [log] if isinstance(log, str | os.PathLike) else log
    handed_over = baseline if callable(baseline) else None
    name = FROM_PYTHON if callable(baseline) else os.fspath(baseline) if baseline else None
    names_data = bool(sources or logs or any(x in y for x in changes.READ_ONCE for y in lines))
    hosts = Hosts.of(coordinator, processes, process)
    command = str([x for x in (sources, output_dir, seed, lines, env, steps) if not callable(x)])

    def carried_out(lines: Sequence[str]) -> RunDirectory:
        asked = sources, output_dir, seed, lines, env, steps, logs
        resolved, directory = request.requested(*asked, pools=pools, controller=name)
        if resolved.settings.recording:
            raise UsageError(
                f"{directory.path} is a recording: `collect` resumes it, "
                "and SimPLe.initial_episodes trains on it"
            )
        named = resolved.settings.baseline.controller
        load = loader(named, handed_over) if named else None
        with opened(resolved, directory, pools, accept_changes, None, names_data, load) as begun:
            if begun:
                _train(*begun, shared, callback)
            pools.close()
            _conclude(directory, on_finding)
        return directory

    with (
        stop.listening(),
        learner_process(hosts, command) if hosts.processes > 1 else nullcontext() as shared,
        closing(PoolCache(env if callable(env) else None, ray)) as pools,
    ):
        if shared and hosts.process:
            shared.follow()
            return {}
        try:
            directory = carried_out(lines)
        except HiddenState:
            directory = carried_out([*lines, f"{HIDDEN_STATE}=True"])
    return status(directory)


def _train(
    run: Run, state: State, shared: LearnerProcess | None, callback: schedule.Callback | None
) -> None:
    """A real system runs on beside its learner. Any other env waits for it."""
    if not (run.settings.env.repeatable or run.settings.offline):
        with nullcontext(shared) if shared else learner_process(Hosts()) as process:
            background.train(run, state, process, callback)
    else:
        learning = RemoteLearning(shared, run) if shared else schedule.Learning(run.data)
        schedule.train(run, state, learning, callback)


def collect(
    env: str,
    steps: int,
    output_dir: PathLike,
    policy: PathLike | None = None,
    seed: int | None = None,
    bindings: Sequence[str] = (),
) -> dict[str, Any]:
    """Records episodes as a run of one epoch that has no other mode."""
    only_collecting = [
        *("SimPLe.n_epochs=1", f"SimPLe.real_steps_per_epoch={steps}"),
        *("SimPLe.model=None", "Eval.episodes=0"),
    ]
    with stop.listening(), closing(PoolCache()) as pools:
        code = anchored(str(policy), Path()) if policy and is_code(str(policy)) else None
        loaded = load_policy(policy) if policy and not code else None
        # The policy's checksum is a setting of the run, so that another cannot resume it.
        only_collecting.append(f"SimPLe.recording={loaded.name if loaded else code or 'random'!r}")
        images = loaded and loaded.codecs.observation.images
        seeing = (
            [f"Images.{key}={value!r}" for key, value in vars(images).items()] if images else []
        )
        sources = ["base"] if loaded and not images else []
        asked = sources, output_dir, seed, [*seeing, *bindings, *only_collecting], env
        resolved, directory = request.requested(*asked, pools=pools, recording=True)
        acting, load = loaded.codecs if loaded else None, loader(code) if code else None
        with opened(resolved, directory, pools, acting=acting, load_controller=load) as begun:
            if begun:
                run, state = begun
                unloaded = (
                    controller_behavior if code else random_behavior(run.codecs.layouts.action)
                )
                schedule.record(run, state, loaded.behavior if loaded else unloaded)
    return status(directory)


def export(
    run_or_policy: Path,
    output: Path,
    name: str = "policy",
    force: bool = False,
    batch: int | None = None,
) -> list[Path]:
    """Gives the files that it wrote. A run's policy that has no verdict yet is judged first."""
    policy = load_policy(run_or_policy)
    run = RunDirectory(run_or_policy if run_or_policy.is_dir() else run_or_policy.parent)
    if run.begun and run.policy.is_file() and load_policy(run.path).name == policy.name:
        policy.period = policy.period or Period.of_log(Manifest.read(run).log)
        policy.verdict = policy.verdict or judge(run, briefly=True)[0].outcome
    if policy.verdict in REJECTED and not force:
        raise UsageError(
            f"the verdict on {run_or_policy} is {policy.verdict!r}: {REJECTED[policy.verdict]}. "
            "Nothing was written; to export it all the same, give --force"
        )
    return writing.write(policy, output, name, batch)


def _conclude(run: RunDirectory, on_finding: Callable[[str], None] | None) -> None:
    """A finished run's policy file gets the verdict, so that it goes wherever the policy goes."""
    finished = read_counters(run).epoch >= Manifest.read(run).n_epochs
    unjudged = finished and run.policy.exists() and not read_verdict(run)
    findings = judge(run, briefly=not on_finding) if unjudged or on_finding else []
    if unjudged:
        judged = with_verdict(run.policy, findings[0].outcome)
        with suppress(Error, FileNotFoundError):
            if with_verdict(run.best_policy, None) == with_verdict(run.policy, None):
                files.write_if_changed(run.best_policy, judged)
        files.write_if_changed(run.policy, judged)
    for finding in findings:
        if on_finding:
            on_finding(finding.text)
