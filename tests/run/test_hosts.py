"""One run over several processes on the loopback address, each with a CPU device of its own."""

import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest

from scripts.sameness import differences
from simple_rl import UsageError
from simple_rl.trainer import hosts
from simple_rl.trainer.hosts import Hosts
from tests.support import (
    GENERAL,
    PROBES,
    PROGRAM,
    TINY,
    assert_same_weights,
    cli,
    learner_of,
    rows,
    wait_until,
)

SHARDED = "--set=Devices.shard_weights=True"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@contextmanager
def started(run, *arguments, each=((), ()), **variables):
    shared = f"--coordinator={free_address()}", "--processes=2", f"--output-dir={run}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with ExitStack() as stack:
        processes = []
        for number, own in enumerate(each):
            command = [*PROGRAM, "train", *shared, f"--process={number}", *arguments, *own]
            process = subprocess.Popen(command, env=os.environ | variables, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def ended(processes, seconds=600):
    outputs = [process.communicate(timeout=seconds)[0] for process in processes]
    return [process.returncode for process in processes], outputs


def trained(run, *arguments, **options):
    with started(run, *arguments, **options) as processes:
        codes, outputs = ended(processes)
    assert not any(codes), outputs
    return outputs


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("127.0.0.1:1234", 2, None), "need all of"),
        ((None, None, 1), "need all of"),
        (("127.0.0.1:1234", 2, 2), "from 0 to 1, not 2"),
        (("127.0.0.1", 2, 0), "must read HOST:PORT"),
        ((":1234", 2, 0), "must read HOST:PORT"),
        (("127.0.0.1:70000", 2, 1), "must read HOST:PORT"),
    ],
)
def test_options_that_cannot_work_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        Hosts.of(*given)


def test_a_port_that_is_taken_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        assert Hosts.of(address, 2, 1).process == 1
        with pytest.raises(UsageError, match=f"cannot listen on {address}"):
            Hosts.of(address, 2, 0)


def test_under_slurm_the_first_node_coordinates_by_its_address(monkeypatch):
    answers = {"hostnames": ["n7", "n8"], "node": ["NodeName=n7", "NodeAddr=first.example"]}
    monkeypatch.setattr(hosts, "_scontrol", lambda what, _: answers[what])
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS", raising=False)
    monkeypatch.setenv("SLURM_NTASKS", "2")
    assert not hosts.under_slurm()  # In the batch script itself, no other task is coming.
    for name, value in {"STEP_NUM_TASKS": 2, "STEP_NODELIST": "n[7-8]", "PROCID": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    found = []
    for job, step in (5, 0), (5, 1), (6, 0):
        monkeypatch.setenv("SLURM_JOB_ID", str(job))
        monkeypatch.setenv("SLURM_STEP_ID", str(step))
        found.append(Hosts(**hosts.under_slurm()))
    assert {(x.coordinator.partition(":")[0], *x[1:]) for x in found} == {("first.example", 2, 1)}
    assert len({*found}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("config", [TINY, GENERAL])
def test_any_number_of_hosts_makes_the_same_update_and_resumes_the_others(tmp_path, config):
    def epochs(count):
        once = "PPO.passes=1", "PPO.minibatches=1", "Dreams.iterations=1"
        lines = f"SimPLe.n_epochs={count}", "Eval.episodes=0", *once * (config == TINY)
        return f"--config={config}", *(f"--set={line}" for line in lines)

    one, mixed = tmp_path / "one", tmp_path / "mixed"
    assert cli("train", f"--output-dir={one}", *epochs(3)).returncode == 0
    first, second = trained(mixed, *epochs(1), SHARDED)
    assert ("MB on each of 2 devices" in first, "epoch" in second) == (True, False)
    assert cli("train", f"--output-dir={mixed}", *epochs(2)).returncode == 0
    trained(mixed, *epochs(3))
    assert_same_weights(one, mixed)
    assert "is finished" in trained(mixed, *epochs(3))[0]


@pytest.mark.slow
def test_sharding_halves_what_a_large_model_needs_of_two_devices(tmp_path):
    def needed(*more):
        large = f"--config={TINY}", "--set=SimPLe.n_epochs=1", "--set=Eval.episodes=0"
        large += "--set=Ensemble.width=512", "--set=Ensemble.depth=8"
        output = trained(tmp_path / str(len(more)), *large, *more)[0]
        return float(output.partition("world_model needs ")[2].split()[0])

    assert needed(SHARDED) < 0.65 * needed()


@pytest.mark.slow
def test_whichever_is_lost_the_others_ask_for_a_requeue_and_the_bytes_stay(tmp_path):
    steps = "--set=SimPLe.n_epochs=12", "--set=SAC.iterations=0.5", "--set=Saving.seconds=0"
    arguments, run = (f"--config={GENERAL}", SHARDED, *steps), tmp_path / "run"
    trained(tmp_path / "calm", *arguments)
    blows = [
        (lambda both: both[1].kill(), [75, -9]),
        (lambda both: both[0].kill(), [-9, 75]),
        (lambda both: learner_of(both[1]).kill(), [75, 137]),
        (lambda both: [x.terminate() for x in both], [75, 75]),
    ]

    def epochs():
        return len(rows(run, "policy")) if (run / "metrics.jsonl").exists() else 0

    for blow, expected in blows:
        before = epochs()
        with started(run, *arguments) as both:
            wait_until(lambda before=before: epochs() > before)
            blow(both)
            assert ended(both, seconds=60)[0] == expected
    trained(run, *arguments)
    assert not differences(run, tmp_path / "calm")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGSTOP])
def test_a_host_that_leaves_or_falls_silent_stops_a_collection(tmp_path, number):
    (gate := tmp_path / "gate").touch()
    arguments = f"--config={TINY}", f"--env={PROBES}:gated_cartpole"
    with started(tmp_path / "run", *arguments, GATE=str(gate)) as (first, second):
        wait_until(gate.with_suffix(".reached").exists)
        ours, theirs = learner_of(first), learner_of(second)
        listening = {x.laddr.ip for x in ours.net_connections() if x.status == "LISTEN"}
        assert not listening & {"0.0.0.0", "::"}
        began = time.monotonic()
        (second if number == signal.SIGTERM else theirs).send_signal(number)
        code, [output] = ended([first])
        theirs.is_running() and theirs.kill()
    assert (code, "another process of the run" in output) == ([75], True), output
    assert time.monotonic() - began < 60


@pytest.mark.slow
def test_a_mistake_ends_every_process_at_once(tmp_path):
    with started(tmp_path / "run", f"--config={TINY}", each=(["--seed=0"], ["--seed=1"])) as both:
        codes, outputs = ended(both, seconds=100)
    assert (codes, ["need the same command" in x for x in outputs]) == ([2, 2], [True, True])
    with started(tmp_path / "run", f"--config={TINY}", "--set=PPO.clap=1") as both:
        codes, outputs = ended(both, seconds=100)
    assert (codes, "PPO.clap" in outputs[0]) == ([2, 2], True)
    assert not (tmp_path / "run").exists()
