import subprocess
import sys

# An env's forked helper is ended by TERM, and another outlives the trainer.
SCRIPT = """
import multiprocessing, os, sys, time
from simple_rl.core import signals
from simple_rl.storage.directory import RunDirectory
signals.PATIENCE_SECONDS = 0
signals.stop.own_process("stopped")
fork, run = multiprocessing.get_context("fork"), RunDirectory(sys.argv[1])
with run.locked():
    started = fork.Barrier(3)
    helpers = [fork.Process(target=lambda: (started.wait(), time.sleep(9))) for _ in range(2)]
    for helper in helpers:
        helper.start()
    started.wait()
    assert run.live
    helpers[0].terminate()
    helpers[0].join()
print(helpers[0].exitcode, signals.stop.requested, run.live)
helpers[1].kill()
"""


def test_a_forked_helper_shares_neither_our_signals_nor_our_lock(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], text=True)
    assert output.split() == ["-15", "False", "False"]
