"""What a gradient step of the world model costs on one process and on two, sharded or not.

python -m scripts.hosts [--width 1024]

The processes talk over the loopback address, whose bytes are counted. Use an idle machine. Each
figure is the difference between a longer run and a shorter one, which leaves out the start-up.
"""

import json
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import psutil

SHORT, LONG = 20, 220


def trained(processes: int, bindings: list[str]) -> tuple[int, float, str]:
    """The bytes that were sent, the seconds of the model's training, and what was logged."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        hosts = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", f"--processes={processes}"]
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "simple_rl_cli", "train", "--config=pendulum"]
        command += [f"--output-dir={run}", *(f"--set={x}" for x in bindings)]
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        started = [
            subprocess.Popen(
                command + [*hosts, f"--process={number}"] * (processes > 1),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for number in range(processes)
        ]
        logs = [each.communicate()[0] for each in started]
        if any(each.returncode for each in started):
            sys.exit("".join(logs))
        rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        [seconds] = [row["seconds"] for row in rows if row["mode"] == "world_model"]
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before, seconds, logs[0]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--width", default=1024)
def main(width: int) -> None:
    print("| processes | sharded | MB on each device | MB sent in a step | ms a step |")
    print("|---|---|---|---|---|")
    for processes, sharded in (1, False), (2, False), (2, True):
        lines = ["SimPLe.n_epochs=1", "Eval.episodes=0", "Dreams.iterations=0"]
        lines += [f"Ensemble.width={width}", "Ensemble.members=2", "Ensemble.depth=3"]
        lines += ["world_model/Trainer.batch_size=256", f"Devices.shard_weights={sharded}"]
        _, short, long = (  # The first fills the compile cache.
            trained(processes, [*lines, f"world_model/Trainer.first_steps={steps}"])
            for steps in (SHORT, SHORT, LONG)
        )
        sent, seconds = np.subtract(long[:2], short[:2]) / (LONG - SHORT)
        memory = "".join(re.findall(r"world_model needs (\S+) MB", long[2]))
        figures = f"{memory} | {max(sent, 0) / 1e6:.1f} | {seconds * 1e3:.0f}"
        print(f"| {processes} | {'yes' if sharded else 'no'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
