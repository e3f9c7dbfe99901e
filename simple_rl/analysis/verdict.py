"""The verdict: whether the policy beats its reference, in plain words. It errs toward doubt.

The reference is the baseline, else the logged controller, else random actions. The comparison is
measured where there is an env, and otherwise estimated in the model.
"""

import math

import numpy as np

from simple_rl.analysis import baseline
from simple_rl.analysis.comparison import Comparison, Scores, cap, reward_per_step, terminated_share
from simple_rl.analysis.diagnostics import doubts, dreams, forecasts, lateness, readings, trend
from simple_rl.analysis.evidence import Evidence, ModelChecks
from simple_rl.analysis.findings import Finding, counted, endings, over_horizon, scored
from simple_rl.analysis.off_policy import Estimate
from simple_rl.policies.saved import Verdict
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.metrics import series
from simple_rl.trainer import devices

ENOUGH = 5  # Episodes on each side, for a test that survives some overlap.
OFTEN, FAR = 0.01, 0.25  # Shares of the steps: past a limit, and outside the logged range.
VARY = "log larger and more changes of the setpoints, or moves of each action by hand, up and down"


@devices.set_up_jax()
def judge(directory: RunDirectory, briefly: bool = False) -> list[Finding]:
    """The first finding has the outcome, which `briefly` is all that is wanted."""
    evidence = Evidence.read(directory)
    if briefly and evidence.has_env:
        return [measured(evidence)]
    return verdict(evidence, ModelChecks.read(directory))


def verdict(evidence: Evidence, checks: ModelChecks | None) -> list[Finding]:
    if not evidence.has_env:
        return estimated(evidence, checks)
    curves = checks.validation.curves if checks and checks.validation else {}
    if record := evidence.baseline:
        course = [*baseline.cost(record), *baseline.takeovers(record), *forecasts(curves)]
    else:
        course = [trend(evidence), *forecasts(curves), *dreams(evidence)]
    findings = [measured(evidence), *course, *lateness(evidence)]
    parts = " and ".join(f"{count:,} on {what}" for what, count in evidence.steps.items() if count)
    spent = f"It spent {sum(evidence.steps.values()):,} real steps in all"
    findings.append(Finding("steps", f"{spent}: {parts}." if parts else f"{spent}."))
    advice = _advice(evidence, findings[0].outcome, {each.kind for each in findings})
    return [*findings, Finding("advice", advice)] if advice else findings


def measured(evidence: Evidence) -> Finding:
    if evidence.baseline:
        return baseline.outcome(evidence.baseline)
    if not evidence.evaluated:
        return Finding("unknown", "The policy has not been evaluated, so it may be no good.")
    found = Comparison.of(evidence.evaluated, evidence.reference)
    latest = max(series(evidence.rows, "eval", "return"), default=math.inf)
    stale = any(row["epoch"] > latest for row in evidence.rows)
    subject = "The policy, as last evaluated," if stale else "The policy"
    not_shown = f"{subject} is not shown to beat {evidence.reference_name}"
    if not (found.ours and found.theirs):
        return Finding("unknown", f"{not_shown}: {_incomparable(evidence)}.", "not shown")
    ours, theirs = scored(found.ours), scored(found.theirs)
    figures = f"{over_horizon(found)}it scores {ours}, and they {theirs}.{endings(found, 'theirs')}"
    if found.pays_to_end:
        return Finding("ending pays", f"{not_shown}: {figures}", "not shown")
    if not found.testable:
        text = f"{not_shown}, since there are too few episodes for any test to tell: {figures}"
        return Finding("unknown", text, "not shown")
    if found.sign > 0:
        return Finding("better", f"{subject} beats {evidence.reference_name}: {figures}", "better")
    if found.sign < 0:
        return Finding(
            "failed", f"{subject} is worse than {evidence.reference_name}: {figures}", "worse"
        )
    return Finding("failed", f"{not_shown}: {figures}", "not shown")


def _incomparable(evidence: Evidence) -> str:
    def earned(scores: Scores) -> str:
        steps = counted(sum(x.length for x in scores), "step")
        return f"{reward_per_step(scores):.4g} a step over {steps}"

    ours = evidence.evaluated
    if not evidence.reference:
        alone = Comparison.of(ours, ())
        cause = "none is as long and has the env's reward" if evidence.log else "none were taken"
        return f"{cause}, and {over_horizon(alone)}it scores {scored(alone.ours)}"
    return (
        f"it earned {earned(ours)}, and they {earned(evidence.reference)}, but unfinished episodes "
        "of different lengths allow no test"
    )


def estimated(evidence: Evidence, checks: ModelChecks | None) -> list[Finding]:
    if checks is None:
        return [Finding("unknown", "Nothing has been checked: the run has no trained world model.")]
    reasons = [Finding("unsupported", text) for text in doubts(checks)]
    findings = [*readings(checks), *reasons]
    if not evidence.has_policy:
        asking = "ask it with `simple-rl simulate`, or give Log.track to train a controller"
        return [*findings, Finding("advice", f"Next, {VARY if reasons else asking}.")]
    if reasons:
        text = "This log cannot support a controller, so do not put the policy on the plant."
        refusal = Finding("unsupported", text, "unsupported")
        return [refusal, *findings, Finding("advice", f"Next, {VARY}.")]
    if (found := checks.estimate) is None:
        text = "The policy has not been judged, so it may be no good: that takes a model with "
        text += "NARX.held_out_members, as in the preset log."
        return [Finding("unknown", text, "not shown"), *findings]
    cautions, tracks = [*_limits(found), _ranges(found)], bool(checks.world.settings.log.track)
    outcome = _expected(found, tracks, any(each.troubling for each in cautions))
    advice = "try it on the plant under watch, log that, and train again from this run"
    if outcome.kind != "better":
        advice = f"keep the controller that you have, or {VARY}"
    return [outcome, *cautions, *findings, Finding("advice", f"Next, {advice}.")]


def _expected(found: Estimate, tracks: bool, troubled: bool) -> Finding:
    logged, expected, low, high = found[:4]
    figures = f"a reward of {expected:.4g} a step ({low:.4g} to {high:.4g}), against {logged:.4g}"
    if tracks:
        span = f"{max(-high, 0):.3g} to {-low:.3g}"
        figures = f"a mean error of {-expected:.3g} ({span}), against {-logged:.3g}"
    figures += " in the log. That is an estimate, from models that it was not trained in."
    if (
        low > logged
        and found.cloned is not None
        and found.expected < found.cloned + (high - low) / 2
    ):
        text = (
            f"The policy is not shown to beat the logged controller: {figures} That controller's "
            f"clone, which leaves out any test signal, gets {found.cloned * (-1) ** tracks:.4g}."
        )
        return Finding("unknown", text, "not shown")
    if low > logged and not troubled:
        text = f"The policy is expected to be better than the logged controller: {figures}"
        return Finding("better", text, "better")
    if high < logged:
        text = f"The policy is expected to be worse than the logged controller: {figures}"
        return Finding("worse", text, "worse")
    text = f"The policy is not shown to beat the logged controller: {figures}"
    return Finding("unknown", text, "not shown")


def _limits(found: Estimate) -> list[Finding]:
    return [
        Finding(
            "weak" if ours > theirs + OFTEN else "limits",
            f"{name!r} would pass its limits in {ours:.1%} of the steps; in the log it did in "
            f"{theirs:.1%}.",
        )
        for name, (ours, theirs) in found.passed.items()
    ]


def _ranges(found: Estimate) -> Finding:
    places = [
        f"{name!r} lies outside its logged {low:.4g} to {high:.4g} in {share:.1%} of the steps"
        for name, (share, low, high) in found.outside.items()
        if share >= 0.001
    ]
    if not places:
        return Finding("evidence", "It stays within the ranges that the log shows.")
    far = max(share for share, *_ in found.outside.values()) > FAR
    return Finding(
        "weak" if far else "evidence", f"It leaves the log's evidence: {'; '.join(places)}."
    )


def _advice(evidence: Evidence, outcome: Verdict | None, kinds: set[str]) -> str | None:
    """Each piece answers something that was seen."""
    steps = evidence.steps["training"]
    more = f"train on with --steps {2 * steps}" if steps else "log more, and more varied, steps"
    if outcome is None:
        return "Next, score it with `simple-rl evaluate`."
    if record := evidence.baseline:
        hopeful = outcome == "not shown" and not record.standing.trips
        return f"Next, train on with --steps {2 * sum(evidence.steps.values())}." * hopeful or None
    if "ending pays" in kinds:
        return "Next, if ending early is a failure, make the reward charge for it."
    if outcome != "better" and (reward := _only_reward(evidence)) is not None:
        return (
            f"Next, shape the reward, or start nearer the goal: every step of training gave "
            f"{reward:.4g}, so none showed what is good."
        )
    if "exploited" in kinds and not series(evidence.rows, "policy", "trust"):
        return f"Next, try the preset general, which measures its model; or {more}."
    if "worse" in kinds:
        return f"Next, {more}, and set Eval.every so that best_policy.safetensors keeps the best."
    if kinds & {"improving", "exploited"}:
        return f"Next, {more}."
    if "unknown" in kinds and evidence.repeatable:
        return _more_episodes(evidence.evaluated)
    return None


def _more_episodes(evaluated: Scores) -> str:
    longest = max(x.length for x in evaluated)
    limit = f" and Eval.max_steps to {longest}" * (cap(evaluated) == longest)
    return (
        f"For a test, set Eval.episodes and Eval.random_episodes to {ENOUGH}{limit}. Episodes as "
        f"long as this one's would take {2 * ENOUGH * longest:,} real steps."
    )


def _only_reward(evidence: Evidence) -> float | None:
    """The reward of every step, if they all had one, and no termination made it count."""
    scores = [x for epoch in evidence.collected.values() for x in epoch]
    ends = {float(f(x.rewards)) for x in scores if x.rewards is not None for f in (np.min, np.max)}
    if len(ends) != 1 or (ends != {0} and terminated_share(scores)):
        return None
    return ends.pop()
