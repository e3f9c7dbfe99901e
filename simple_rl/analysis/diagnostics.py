"""Findings on how a run went: its trend, its model's errors, and its dreams beside the env."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from simple_rl.analysis.comparison import Comparison, Scores, mean_return
from simple_rl.analysis.evidence import Evidence, ModelChecks
from simple_rl.analysis.findings import GAP, Finding, counted, endings, over_horizon
from simple_rl.analysis.validation import Curve
from simple_rl.storage.metrics import series

RECENT_EPOCHS = 3
NO_SKILL = 0.95  # A model's error, as a share of that of "nothing changes".
USEFUL = 0.7  # For a log to support a controller, that share must be below this.
AGREEMENT = 0.3  # And the members' responses must differ by less than this share of their size.
RESPONSE_ROWS = 50  # The part of a response that a controller depends on.


def trend(evidence: Evidence) -> Finding:
    """Sets the last quarter of the epochs beside the earlier ones."""
    epochs = list(evidence.collected.values())
    ends = [round(len(epochs) * quarter / 4) for quarter in range(5)]
    quarters = [
        [x for epoch in epochs[first:end] for x in epoch if not x.cut]
        for first, end in itertools.pairwise(ends)
    ]
    *_, before, last = quarters
    best = max((each for each in quarters if len(each) > 1), key=mean_return, default=[])
    for name, later in (("evaluation", evidence.evaluated), ("last episodes", last)):
        if (found := Comparison.of(later, best)).sign >= 0:
            continue
        now, once = mean_return(found.ours), mean_return(found.theirs)
        means = [mean_return(x) for each in quarters if (x := Comparison.of(later, each).theirs)]
        figures = f"{over_horizon(found)}it once scored {once:.4g}, and in its {name} {now:.4g}."
        figures += endings(found, "the earlier ones")
        if found.pays_to_end:
            return Finding("ending pays", f"Its return fell as its episodes grew longer: {figures}")
        if once - now > GAP * max(np.ptp(means), abs(once)):
            return Finding("worse", f"It has got worse: {figures}")
    untold = "Too few episodes ended to tell whether it was still improving"
    if not (before and last):
        return Finding("untold", f"{untold}{_by_step(evidence, quarters)}.")
    found = Comparison.of(last, before)
    figures = (
        f"it scored {mean_return(before):.4g} in the third quarter of the run, and "
        f"{mean_return(last):.4g} in the last.{endings(found, 'the earlier ones')}"
    )
    if not found.testable:
        return Finding("untold", f"{untold}: {figures}")
    if found.sign > 0:
        return Finding("improving", f"It was still improving: {figures}")
    return Finding("level", f"It was not clearly improving any more: {figures}")


def _by_step(evidence: Evidence, ended: Iterable[Scores]) -> str:
    """Where nothing terminates, the reward of a step stands in for a return."""
    rewards = list(series(evidence.rows, "collect", "reward_per_step").values())
    if len(rewards) < 2 or any(x.terminated for scores in ended for x in scores):
        return ""
    return (
        f": it earned {rewards[0]:.4g} a step in the first epoch, and {rewards[-1]:.4g} in the last"
    )


def forecasts(errors: Mapping[str, tuple[Curve, Curve]]) -> list[Finding]:
    findings = []
    for part, (model, unchanged) in errors.items():
        figures = ", and ".join(
            f"{model[n - 1]:.3g} after {counted(n, 'step')} (if nothing changed: "
            f"{unchanged[n - 1]:.3g})"
            for n in sorted({1, len(model)})
        )
        of = f" in the {part}" * (len(errors) > 1)
        text = f"On held-out steps, the model's forecast error{of} is {figures}."
        if model.mean() < NO_SKILL * unchanged.mean():
            findings.append(Finding("fit", text))
        else:
            text += " That is little or no better than saying that nothing changes."
            findings.append(Finding("weak", text))
    return findings


def dreams(evidence: Evidence) -> list[Finding]:
    """Sets the recent dreamed returns beside the real ones, where there are both."""
    dreamed, real = series(evidence.rows, "policy", "dreamed_return"), evidence.real_returns
    epochs = [epoch for epoch in sorted(dreamed)[-RECENT_EPOCHS:] if epoch in real]
    if not epochs:
        return []
    gaps = np.array([dreamed[epoch] - real[epoch] for epoch in epochs])
    seen = [*real.values(), *series(evidence.rows, "collect", evidence.comparable_return).values()]
    margin = max(GAP * (max(seen) - min(seen)), 0.1 * abs(real[epochs[-1]]))
    pairs = (", ".join(f"{x[epoch]:.4g}" for epoch in epochs) for x in (dreamed, real))
    figures = "lately it has scored {} in dreams and {} in the real env".format(*pairs)
    # Gaps of either sign count, or one would hide another.
    over, under = (np.maximum(sign * gaps, 0).mean() for sign in (1, -1))
    if over + under <= margin:
        return [Finding("agreed", f"Dreams and the real env agree on the policy: {figures}.")]
    if over > under / 4:
        return [Finding("exploited", f"The model overrates the policy: {figures}.")]
    return [Finding("underrated", f"The model underrates the policy: {figures}.")]


def lateness(evidence: Evidence) -> list[Finding]:
    late = int(sum(series(evidence.rows, "collect", "late_steps").values()))
    text = f"The env had to wait for {counted(late, 'step')}, which were left out of training."
    return [Finding("weak" if late > evidence.steps["training"] / 100 else "late", text)] * bool(
        late
    )


def readings(checks: ModelChecks) -> list[Finding]:
    """The validation, for each of a log's readings in its own units."""
    if not (runs := checks.validation):
        return []
    steps, findings = len(runs.by_horizon(runs.mean)), []
    for name, n in checks.measured.items():
        linear = (
            "" if runs.linear is None else f"a linear model: {runs.error(runs.linear)[n]:.3g}; "
        )
        text = (
            f"Running free for up to {steps} held-out rows, the model's error in {name!r} is "
            f"{runs.error(runs.mean)[n]:.3g} ({linear}if nothing changed: "
            f"{runs.error(runs.unchanged)[n]:.3g})."
        )
        findings.append(Finding("fit", text))
    return findings


def doubts(checks: ModelChecks) -> list[str]:
    """Why a log's model cannot support a controller."""
    world, measured, facts = checks.world, checks.measured, checks.world.log or {}
    found = list(facts["warnings"])
    if (runs := checks.validation) is None:
        return [*found, "No rows were held out, so the model is unchecked."]
    # At any horizon: noise hides a model's skill in short runs, and disturbances in long ones.
    poor = (runs.by_horizon(runs.mean) > USEFUL * runs.by_horizon(runs.unchanged)).all(0)
    found += [
        f"The model foresees {name!r} hardly better than saying that nothing changes."
        for name in world.settings.log.track or measured
        if poor[measured[name]]
    ]
    spread = world.data.replay.statistics().observations.deviation[[*measured.values()]]
    responses = checks.responses[:, :, :RESPONSE_ROWS, [*measured.values()]]
    for name, response in zip(
        facts["actions"], responses / np.where(spread, spread, 1), strict=False
    ):
        if np.linalg.norm(response.std(0)) > AGREEMENT * np.linalg.norm(response.mean(0)):
            found.append(f"The ensemble's members disagree on what {name!r} does.")
    return found
