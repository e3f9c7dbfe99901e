"""Turns the records of `scripts/race.py` into a table and curves."""

import json
import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from scripts.contestant import BUDGET, TASKS
from simple_rl.report import plots

Curve = list[dict[str, float]]
NAMES = {
    "ours": "simple-rl",
    "ours-general": "simple-rl, untuned",
    "sb3-ppo": "SB3 PPO",
    "sb3-sac": "SB3 SAC",
    "sbx-sac": "SBX SAC",
}
MARK = "<!-- What lies between these two marks is written by `make bench`. -->\n"
COLUMNS = [
    *("task", "contestant", "seeds", "real steps", "seconds, warm", "seconds, cold"),
    *("peak MB, warm", "peak MB, cold", f"score at {BUDGET:,} steps", "hold the threshold there"),
]


def curves(folder: Path, timed_only: bool = False) -> list[Curve]:
    """One for each seed. A timed record replaces an untimed one."""
    paths = sorted(folder.glob("timed-*" if timed_only else "*timed-*"), reverse=True)
    return [json.loads(x.read_text()) for x in {x.stem.split("-")[1]: x for x in paths}.values()]


def at_threshold(curve: Curve, threshold: float, key: str) -> float:
    return next((point[key] for point in curve if point["score"] >= threshold), math.inf)


def at_budget(curve: Curve) -> float:
    return [point["score"] for point in curve if point["steps"] <= BUDGET][-1]


def interval(values: list[float], digits: int = 0) -> str:
    """The median, and its 95% bootstrap interval."""
    if not values:
        return ""
    medians = np.median(np.random.default_rng(0).choice(values, (10_000, len(values))), axis=1)
    ends = np.percentile(medians, [2.5, 97.5], method="nearest")
    return "{} ({} to {})".format(*(f"{x:,.{digits}f}" for x in (np.median(values), *ends)))


def row(folder: Path, task: str, name: str) -> list[str]:
    env, threshold = TASKS[task]
    every = curves(folder / task / name)
    timed = [curves(folder / task / each, timed_only=True) for each in (name, f"{name}-cold")]
    scores = [at_budget(curve) for curve in every]

    def crossing(some: list[Curve], key: str, digits: int = 0) -> str:
        return interval([at_threshold(curve, threshold, key) for curve in some], digits)

    return [
        *(f"{env}, {threshold}", NAMES[name], f"{len(every)} ({len(timed[0])} timed)"),
        crossing(every, "steps"),
        *(crossing(some, "seconds", 1) for some in timed),
        *(crossing(some, "megabytes").split(" ")[0] for some in timed),
        interval(scores),
        f"{sum(score >= threshold for score in scores)} of {len(scores)}",
    ]


def picture(folder: Path) -> bytes:
    with plots.style():
        figure = Figure(figsize=(10, 5.5))
        for task, column in zip(TASKS, figure.subplots(2, len(TASKS)).T, strict=True):
            for axes, key in zip(column, ("steps", "seconds"), strict=True):
                for name, colour in zip(NAMES, plots.GROUPS, strict=False):
                    for number, curve in enumerate(curves(folder / task / name, key == "seconds")):
                        x, y = zip(
                            *[(p[key], p["score"]) for p in curve if p["steps"]], strict=True
                        )
                        label = None if number else NAMES[name]
                        axes.plot(x, y, color=colour, alpha=0.6, linewidth=0.9, label=label)
                axes.axhline(TASKS[task][1], color=plots.BASELINE, linestyle=":")
                axes.set(xlabel="real steps" if key == "steps" else "seconds, warm", ylabel="score")
            column[0].set(title=TASKS[task][0], xscale="log")
            column[0].xaxis.set_major_formatter("{x:,.0f}")  # The style keeps formulas as text.
            if column[1].get_legend_handles_labels()[0]:
                column[1].legend()
        return plots.rendered(figure, "png")


def write(folder: Path, page: Path) -> str:
    entered = [(task, name) for task in TASKS for name in NAMES if (folder / task / name).is_dir()]
    rows = [COLUMNS, ["---"] * len(COLUMNS), *(row(folder, *each) for each in entered)]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    page.with_name("race.png").write_bytes(picture(folder))
    before, _, after = page.read_text().split(MARK)
    middle = f"\n{table}\n![Each seed's score, by real steps and by seconds](race.png)\n\n"
    page.write_text(MARK.join([before, middle, after]))
    return table
