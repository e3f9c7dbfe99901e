"""`report`: one self-contained HTML page for one run or many."""

import base64
import functools
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import stats

from simple_rl.analysis.baseline import BaselineRecord
from simple_rl.analysis.evidence import Evidence, ModelChecks
from simple_rl.analysis.validation import Validation
from simple_rl.analysis.verdict import verdict
from simple_rl.config.parsing import literal
from simple_rl.data.episodes import INFO
from simple_rl.report import log_figures, plots
from simple_rl.run.settings import stored_config
from simple_rl.storage import files, status
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.metrics import Row, series
from simple_rl.trainer import devices

log = logging.getLogger(__name__)
SEED = "SimPLe.seed"


@dataclass(frozen=True)
class RunSummary:
    path: Path
    status: dict[str, Any]
    evidence: Evidence
    values: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "RunSummary":
        directory = RunDirectory.existing(path)
        values = {key: literal(x.value) for key, x in stored_config(directory).bindings.items()}
        return cls(path, status.status(directory), Evidence.read(directory), values)


@devices.set_up_jax()
def write_report(paths: Sequence[Path], output: Path) -> None:
    files.check_output(output, (".html", ".htm"))
    runs = [RunSummary.read(path) for path in {path.resolve(): path for path in paths}.values()]
    keys = sorted({key for run in runs for key in run.values})
    differing = [key for key in keys if len({run.values.get(key) for run in runs}) > 1]
    # Runs that differ in nothing but their seed form a group.
    grouped: dict[tuple[str | None, ...], list[RunSummary]] = defaultdict(list)
    for run in (run for run in runs if run.evidence.has_env):
        grouped[tuple(run.values.get(key) for key in differing if key != SEED)].append(run)
    groups = {_group_name(members): members for members in grouped.values()}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    sections = []
    with plots.style():
        for run in runs:
            sections.append(_section(run))
            if len(runs) > 1:
                log.info("%d of %d: %s", len(sections), len(runs), run.path)
        page = templates.get_template("page.html").render(
            curves=groups and _picture(_curves(groups)),
            groups=[_group_summary(name, members) for name, members in groups.items()],
            runs=sections,
            differing=differing,
        )
    files.write_atomically(output, page.encode(errors="replace"))


def _group_name(members: list[RunSummary]) -> str:
    name = os.fsencode(members[0].path).decode(errors="replace")
    return name + (f" and {len(members) - 1} more" if len(members) > 1 else "")


def _group_summary(name: str, members: list[RunSummary]) -> dict[str, Any]:
    scores = [run.status["eval_return"] for run in members if run.status["eval_return"] is not None]
    interval = _with_interval(scores) if scores else None
    return {"name": name, "count": len(members), "scored": len(scores), "interval": interval}


def _with_interval(values: list[float]) -> tuple[float, float, float]:
    """The interquartile mean and its 95% percentile bootstrap interval (Agarwal et al., 2021)."""
    iqm = functools.partial(stats.trim_mean, proportiontocut=0.25)
    if min(values) == max(values):
        return values[0], values[0], values[0]
    found = stats.bootstrap([values], iqm, n_resamples=2000, method="percentile", rng=0)
    return iqm(values), *found.confidence_interval


def _section(run: RunSummary) -> dict[str, Any]:
    checks = ModelChecks.read(RunDirectory(run.path))
    runs = checks.validation if checks else None
    section = vars(run) | {"log": run.evidence.log, "verdict": verdict(run.evidence, checks)}
    if run.evidence.has_env:
        section["numbers"] = _numbers(run.evidence.rows)
        section["picture"] = _picture(_training(run, runs))
        cause = "no step is held out yet" if checks else "the run has no trained world model"
        section["note"] = None if runs else f"No model error is shown: {cause}."
    if checks and checks.measured and len(checks.responses):
        figure, section["lags"] = log_figures.responses(checks)
        section["responses"] = _picture(figure)
    if checks and checks.measured and runs:
        section["held_out"] = _picture(log_figures.held_out(runs, checks.measured))
    return section


def _numbers(rows: list[Row]) -> dict[str, list[float | None]]:
    """What the env's info said: in the first and last collection, and in the last evaluation."""
    names = sorted({x for row in rows for x in row if x.startswith(INFO) or x == "success_rate"})
    found: dict[str, list[float | None]] = {}
    for name in names:
        collected, evaluated = ([*series(rows, x, name).values()] for x in ("collect", "eval"))
        ends = collected[:1], collected[-1:], evaluated[-1:]
        found[name] = [x[0] if x else None for x in ends]
    return found


def _training(run: RunSummary, validation: Validation | None) -> Figure:
    figure = Figure(figsize=(10, 2.7))
    trust = series(
        run.evidence.rows, "policy", "trust", "real_steps" if run.status["real_steps"] else "epoch"
    )
    returns, forecasts, *trusts, times = figure.subplots(1, 3 + bool(trust))
    for axis in trusts:
        axis.plot(list(trust), list(trust.values()), ".-", color=plots.DREAMED)
        label = "real steps" if run.status["real_steps"] else "epoch"
        axis.set(title="Trust in the model", xlabel=label, ylim=(0, 1.02))
    if run.evidence.baseline:
        _beside_baseline(returns, run.evidence.baseline)
    else:
        _dreamed_beside_real(returns, run)
    _time_by_mode(times, run.evidence.rows)
    if validation:
        _model_error(forecasts, validation)
    else:
        forecasts.set_axis_off()
    return figure


def _curves(groups: dict[str, list[RunSummary]]) -> Figure:
    figure = Figure(figsize=(10, 3.4 + 0.1 * len(groups)))
    axis, handles = figure.subplots(), []
    for index, members in enumerate(groups.values()):
        color = plots.GROUPS[index % len(plots.GROUPS)]
        steps, middle, low, high = _across_seeds(members, "collect")
        handles += axis.plot(steps, middle, ".-", color=color)
        axis.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)
        steps, middle, low, high = _across_seeds(members, "eval")
        axis.plot(steps, middle, "D", color=color, markerfacecolor="white")
        axis.vlines(steps, low, high, color=color)
    axis.set(xlabel="real steps", ylabel="return")
    # A leading space, because Matplotlib hides a label that begins with an underscore.
    figure.legend(handles, [f" {name}" for name in groups], loc="outside lower center", ncols=2)
    return figure


def _across_seeds(members: list[RunSummary], mode: str) -> Any:
    """Steps, interquartile means, and the two ends of their intervals: [4, points]."""
    by_steps = defaultdict(list)
    for run in members:
        for steps, value in series(run.evidence.rows, mode, "return", "real_steps").items():
            by_steps[steps].append(value)
    points = [(steps, *_with_interval(by_steps[steps])) for steps in sorted(by_steps)]
    return np.array(points).reshape(-1, 4).T


def _dreamed_beside_real(axis: Axes, run: RunSummary) -> None:
    dreamed = series(run.evidence.rows, "policy", "dreamed_return")
    real = run.evidence.real_returns
    axis.plot(list(real), list(real.values()), ".-", color=plots.REAL, label="real")
    axis.plot(list(dreamed), list(dreamed.values()), ".--", color=plots.DREAMED, label="dreamed")
    axis.set(
        title=f"Dreamed and real {run.evidence.comparable_return.replace('_', ' ')}", xlabel="epoch"
    )
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axis.legend()


def _beside_baseline(axis: Axes, record: BaselineRecord) -> None:
    edges = np.cumsum([0, *(epoch.steps for epoch in record.epochs)])
    for label, color, on_trial in ("baseline", plots.REAL, False), ("trial", plots.DREAMED, True):
        rewards = [x.reward if bool(x.freedom) == on_trial else np.nan for x in record.epochs]
        axis.hlines(rewards, edges[:-1], edges[1:], color=color, linewidth=2, label=label)
    if record.reference is not None:
        axis.axhline(record.reference, color=plots.BASELINE, linestyle=":", label="baseline alone")
    if record.takeovers:
        along = axis.get_xaxis_transform()
        marks = record.takeovers, [0.03] * len(record.takeovers)
        axis.plot(*marks, "^", color=plots.GROUPS[1], transform=along, label="takeover")
    axis.set(title="Reward a step while learning", xlabel="real steps")
    axis.legend(fontsize="x-small")


def _model_error(axis: Axes, validation: Validation) -> None:
    curves = validation.curves
    for marker, (part, (model, baseline)) in zip(".x", curves.items(), strict=False):
        horizons, of = np.arange(1, len(model) + 1), f" ({part})" * (len(curves) > 1)
        axis.plot(horizons, model, f"{marker}-", color=plots.DREAMED, label=f"model{of}")
        axis.plot(
            horizons, baseline, f"{marker}:", color=plots.BASELINE, label=f"nothing changes{of}"
        )
    axis.set(title="Model error by horizon", xlabel="steps ahead", ylim=(0, None))
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axis.legend()


def _time_by_mode(axis: Axes, rows: list[Row]) -> None:
    seconds: Counter[str] = Counter()
    for row in rows:
        seconds[row["mode"]] += row["seconds"]
    bars = axis.barh(list(seconds), list(seconds.values()), color=plots.GROUPS[0])
    axis.bar_label(bars, fmt=" %.1f")
    axis.set(title="Time by mode", xlabel="seconds", xmargin=0.15)
    axis.invert_yaxis()


def _picture(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(plots.rendered(figure, "svg")).decode()
