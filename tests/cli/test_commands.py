import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import time

import pytest
from PIL import Image

from scripts.sameness import differences
from tests.support import PROBES, PROGRAM, TINY, cli, contents, rows, wait_until


@contextlib.contextmanager
def training(run, *more, **options):
    command = [*PROGRAM, "train", "--config", TINY, "--output-dir", run, *more]
    with subprocess.Popen(command, **{"stderr": subprocess.PIPE, **options}) as process:
        try:
            yield process
        finally:
            process.kill()


def status(run):
    return json.loads(cli("status", run, "--json").stdout)


def test_help_and_status_do_not_import_jax(finished_run):
    for arguments in (["--help"], ["train", "--help"], ["configs"], ["status", finished_run]):
        result = cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert result.returncode == 0
        assert " click" in result.stderr
        assert " jax" not in result.stderr


def test_status(finished_run):
    evaluations = rows(finished_run, "eval")
    assert status(finished_run) == {
        "run": str(finished_run),
        "state": "finished",
        "epoch": 2,
        "n_epochs": 2,
        "real_steps": 144,
        "eval_steps": sum(row["steps"] for row in evaluations),
        "repeated_steps": 0,
        "local_steps": {"collect": 144, "world_model": 7, "policy": 6, "eval": 4},
        "eval_return": evaluations[-1]["return"],
        "verdict": "not shown",  # Two episodes are too few.
    }
    result = cli("status", "nowhere", finished_run)
    assert (result.returncode, len(result.stdout.splitlines())) == (2, 1)


def test_a_folder_whose_name_is_not_text_is_shown_escaped(run, tmp_path):
    odd, page = run.rename(tmp_path / os.fsdecode(b"caf\xe9")), tmp_path / "report.html"
    strict = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    assert "caf\\udce9: finished" in cli("status", odd, env=strict).stdout
    assert cli("report", odd, "--output", page, env=strict).returncode == 0
    assert "caf" in page.read_text(encoding="utf-8")


def test_evaluate_with_a_video(finished_run, tmp_path):
    arguments = "--episodes", 3, "--json", "--video", tmp_path / "film.gif"
    result = json.loads(cli("evaluate", finished_run / "policy.safetensors", *arguments).stdout)
    assert result["returns"] == result["lengths"]
    assert result["mean_return"] == pytest.approx(sum(result["returns"]) / 3)
    assert 1 < Image.open(tmp_path / "film.gif").n_frames <= result["lengths"][0]


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["--config", "cartpol"], "'cartpol'; did you mean cartpole"),
        (["--env", "Nowhere-v0"], "Nowhere-v0"),
        (["--config", "cartpole", "--set", "PPO.clipp=1"], "clipp"),
    ],
)
def test_an_unknown_name_is_one_line_and_writes_nothing(tmp_path, arguments, name):
    result = cli("train", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, list(tmp_path.iterdir())) == (2, "", [])
    [line] = result.stderr.splitlines()
    assert name in line


@pytest.mark.slow
def test_signals_a_kill_and_a_torn_compile_cache_change_nothing(finished_run, tmp_path):
    run, cache = tmp_path / "run", tmp_path / "cache"
    shutil.copytree(os.environ["JAX_COMPILATION_CACHE_DIR"], cache)
    options = {"env": os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}}
    with training(run, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as process:
        next(line for line in process.stderr if b"jaxlib" in line)  # Still starting up.
        process.send_signal(signal.SIGUSR2)
        process.communicate()
        assert process.returncode == 75
    with training(run, **options) as process:
        next(line for line in process.stderr if b"collect" in line)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 75
    with training(run, **options) as process:
        next(line for line in process.stderr if b"world_model" in line or b"policy" in line)
    assert status(run)["state"] == "stopped"
    torn = list(cache.glob("jit_start-*"))
    for entry in torn:
        entry.write_bytes(entry.read_bytes()[:100])
    result = cli("train", "--output-dir", run, **options)
    assert (result.returncode, result.stdout[: len(str(run))]) == (0, str(run))
    first, *lines = result.stderr.splitlines()
    assert first.startswith("simple-rl: at most ")
    assert all(line.startswith("epoch") and "\x1b" not in line for line in lines)
    assert torn
    assert min(entry.stat().st_size for entry in cache.glob("jit_start-*")) > 100
    assert not differences(run, finished_run)


@pytest.mark.slow
def test_a_live_run_keeps_others_out_and_leaves_an_env_that_hangs(tmp_path):
    run, stall = tmp_path / "run", tmp_path / "stall"
    arguments = "--env", f"{PROBES}:gated_cartpole", "--set=Env.kwargs={'free_steps': 9}"
    stall.touch()
    for signals, code in [([signal.SIGUSR1], 75), ([signal.SIGINT] * 2, 130)]:
        stall.with_suffix(".reached").unlink(missing_ok=True)
        with training(run, *arguments, env=os.environ | {"GATE": str(stall)}) as process:
            wait_until(stall.with_suffix(".reached").exists)
            if code == 75:
                before, second = contents(run), cli("train", "--output-dir", run)
                assert (second.returncode, status(run)["state"]) == (1, "running")
                assert f"in use by process {process.pid} on" in second.stderr
                assert contents(run) == before
            for number in signals:
                process.send_signal(number)
                time.sleep(0.2)
            assert process.wait(timeout=60) == code


def test_a_signal_inside_a_mode_saves_its_steps_and_a_terminal_shows_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    endless, shown = "--set=world_model/Trainer.first_steps=1000000", b""
    with training(tmp_path, endless, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        while not re.search(rb"[1-9]\d*/1000000.*\d:\d\d.* left", shown):
            shown = shown[-999:] + os.read(ours, 999)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while os.read(ours, 999):
                pass
        assert process.wait() == 75
    assert 0 < status(tmp_path)["local_steps"]["world_model"] < 1_000_000
