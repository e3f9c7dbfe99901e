"""Trains each documented case on several seeds, and scores its final policy on fresh episodes.

python -m scripts.scores [CASE...]

Stopped, it resumes. A seed that has informed a setting is never reported: tune from 100 up.
"""

import json
from pathlib import Path
from typing import NamedTuple

import click

import simple_rl
from simple_rl.analysis.scoring import evaluate
from simple_rl.api import collect


class Case(NamedTuple):
    threshold: float
    preset: str
    env: str | None = None
    bindings: tuple[str, ...] = ()
    seeds: range = range(3)
    # Initial episodes: how many steps, and of which case's policy, or None for random actions.
    data: tuple[int, str | None] | None = None
    episodes: int = 100


LATER_SEEDS = range(3, 6)  # Where the first three informed the preset.
IMAGE_SEEDS = range(3, 5)
ATARI_SEEDS = range(8, 10)  # Earlier ones informed the preset.
SHORT = "SimPLe.n_epochs=5"
LONG, WHOLE, HALF = "SimPLe.steps=50000", "SimPLe.steps=10000", "SimPLe.steps=5000"
OFFLINE = "SimPLe.real_steps_per_epoch=0"
SIMPLE = {  # As published by Kaiser and others.
    "Pong": 12.8,
    "Boxing": 7.8,
    "Breakout": 16.4,
    "Freeway": 16.7,
    "Krull": 2204.8,
    "RoadRunner": 5640.6,
}
CASES = {
    "cartpole": Case(475, "cartpole", seeds=range(5)),
    "pendulum": Case(-180, "pendulum", seeds=range(5)),
    "acrobot": Case(-100, "acrobot", seeds=range(5)),
    "base-cartpole": Case(475, "base", "CartPole-v1", seeds=LATER_SEEDS),
    "base-pendulum": Case(-180, "base", "Pendulum-v1", seeds=LATER_SEEDS),
    "base-acrobot": Case(-100, "base", "Acrobot-v1", seeds=LATER_SEEDS),
    "base-frozenlake": Case(0.5, "base", "FrozenLake-v1", seeds=LATER_SEEDS),
    "base-mountaincar": Case(90, "base", "MountainCarContinuous-v0", seeds=LATER_SEEDS),
    "general-cartpole": Case(475, "general", "CartPole-v1", (WHOLE,)),
    "general-cartpole-early": Case(
        475, "general", "CartPole-v1", ("SimPLe.steps=2000",), range(1, 21), episodes=20
    ),
    "general-pendulum": Case(-180, "general", "Pendulum-v1", (WHOLE,)),
    "general-acrobot": Case(-100, "general", "Acrobot-v1", (WHOLE,)),
    "general-frozenlake": Case(0.5, "general", "FrozenLake-v1", (WHOLE,)),
    # The first six seeds informed its exploring.
    "general-mountaincar": Case(90, "general", "MountainCarContinuous-v0", (WHOLE,), range(6, 9)),
    "memory-pendulum": Case(-250, "memory", "scripts/hidden.py:pendulum", (HALF,)),
    "memory-cartpole": Case(475, "memory", "scripts/hidden.py:cartpole", (WHOLE,)),
    "offline-pendulum": Case(-180, "base", "Pendulum-v1", (OFFLINE,), data=(5000, None)),
    "general-offline": Case(-180, "general", "Pendulum-v1", (OFFLINE,), data=(5000, None)),
    "serialized": Case(195, "cartpole_serialized"),
    "serialized-fresh-policy": Case(
        195, "cartpole_serialized", bindings=("SimPLe.policy_from_model=False",)
    ),
    "dqn": Case(400, "base", "CartPole-v1", (SHORT, "SimPLe.learner=@DQN()")),
    "reinforce": Case(400, "base", "CartPole-v1", (SHORT, "SimPLe.learner=@REINFORCE()")),
    "model-free": Case(475, "model_free", "CartPole-v1"),
    "cloning": Case(
        450,
        "base",
        "CartPole-v1",
        (OFFLINE, "SimPLe.model=None", "Cloning.steps=2000"),
        data=(20 * 500, "cartpole"),
    ),
    "breakout": Case(5.5, "minatar", "MinAtar/Breakout-v1"),
    "spaceinvaders": Case(25, "minatar", "MinAtar/SpaceInvaders-v1"),
    "freeway": Case(20, "minatar", "MinAtar/Freeway-v1", episodes=10),
    "asterix": Case(1.5, "minatar", "MinAtar/Asterix-v1"),
    "pong": Case(-15, "atari_cpu", "ALE/Pong-v5", seeds=range(1, 2), episodes=10),  # 0 tuned it.
    "boxing": Case(5, "atari_cpu", "ALE/Boxing-v5", seeds=range(1), episodes=10),
    **{
        f"small-{game.lower()}": Case(
            score, "small_arcade", f"MinAtar/{game}-v1", (), IMAGE_SEEDS, episodes=20
        )
        for game, score in {
            "Breakout": 20,
            "SpaceInvaders": 60,
            "Freeway": 55,
            "Asterix": 8,
        }.items()
    },
    **{
        f"arcade-{game.lower()}": Case(
            score, "arcade", f"ALE/{game}-v5", (), ATARI_SEEDS, episodes=20
        )
        for game, score in SIMPLE.items()
    },
    "camera": Case(700, "pixels", "scripts/camera.py:cartpole", (LONG,), IMAGE_SEEDS, episodes=10),
}


def trained(name: str, seed: int, folder: Path) -> Path:
    case, run = CASES[name], folder / f"{name}-{seed}"
    bindings = [*case.bindings, "Eval.episodes=0"]
    if case.data and case.env:
        (steps, teacher), data = case.data, folder / f"{name}-{seed}-data"
        collect(case.env, steps, data, teacher and trained(teacher, seed, folder), seed)
        bindings.append(f"SimPLe.initial_episodes={str(data)!r}")
    simple_rl.train(case.preset, run, seed, bindings, case.env)
    return run


def score(name: str, seed: int, folder: Path) -> float:
    record = folder / f"{name}-{seed}.json"
    if not record.exists():
        result = evaluate(trained(name, seed, folder), CASES[name].episodes, seed)
        record.write_text(json.dumps(result))
    return float(json.loads(record.read_text())["mean_return"])


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--folder", type=Path, default="runs/scores", show_default=True)
def main(names: tuple[str, ...], folder: Path) -> None:
    print("| case | threshold | scores | seeds that reach it |\n|---|---|---|---|")
    for name in names or CASES:
        case = CASES[name]
        scores = [score(name, seed, folder) for seed in case.seeds]
        reached = sum(each >= case.threshold for each in scores)
        listed = ", ".join(f"{each:.4g}" for each in scores)
        print(
            f"| `{name}` | {case.threshold} | {listed} | {reached} of {len(scores)} |", flush=True
        )


if __name__ == "__main__":
    main()
