"""How many steps a second many streams take on a Ray cluster of two nodes, beside one stream.

python -m scripts.streams

The cluster is started on this machine, in a network namespace of its own. Use an idle machine.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import gymnasium

STREAMS, STEPS, SECONDS = 32, 50, 0.2


class Slow(gymnasium.Wrapper):
    def __init__(self) -> None:
        super().__init__(gymnasium.make("Pendulum-v1"))

    def step(self, action):
        time.sleep(SECONDS)
        return super().step(action)


def measured(address: str, streams: int) -> tuple[float, float, float]:
    """Of the last epoch, steps a second and the trainer's processor seconds for each step; and
    the seconds that the first took longer, to start the envs.
    """
    import simple_rl

    lines = [f"SimPLe.real_streams={streams}", f"SimPLe.real_steps_per_epoch={STEPS * streams}"]
    lines += ["SimPLe.n_epochs=3", "SimPLe.model=None", "SAC.iterations=1e-4", "Eval.episodes=0"]
    clock: list[float] = []
    with tempfile.TemporaryDirectory() as run:
        env, note = f"{__file__}:Slow", lambda *_: clock.append(time.process_time())
        simple_rl.train((), run, 0, lines, env, ray=address, callback=note)
        rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        first, _, last = (row for row in rows if row["mode"] == "collect")
    cost = (clock[2] - clock[1]) / last["steps"]
    return last["steps_per_second"], cost, first["seconds"] - last["seconds"]


def main() -> None:
    from scripts import cluster

    if sys.argv[1:] != ["inside"]:
        sys.exit(cluster.isolated([sys.executable, "-m", "scripts.streams", "inside"]).returncode)
    with cluster.started({}, {}) as ray:
        found = {streams: measured(ray.address, streams) for streams in (1, STREAMS)}
    print("| streams | steps a second | beside one | the trainer's ms for a step | start-up, s |")
    print("|---" * 5 + "|")
    for streams, (rate, cost, start) in found.items():
        cells = [f"{x:.1f}" for x in (rate, rate / found[1][0], 1000 * cost, start)]
        print(f"| {streams} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
