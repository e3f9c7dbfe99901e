"""What a log's run can be trusted with, in plain words. It errs toward doubt."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from simple_rl.analysis import off_policy, step_response
from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.analysis.verdict import Finding
from simple_rl.logs.settings import Log
from simple_rl.models.recurrent import Recurrent
from simple_rl.policies.controller import ControllerNetwork
from simple_rl.policies.saved import load_policy
from simple_rl.storage.directory import RunDirectory
from simple_rl.trainer import devices

USEFUL = 0.7  # A model's error must be below this share of that of "nothing changes".
AGREEMENT = 0.3  # The members' responses must differ by less than this share of their size.
RESPONSE_ROWS = 50  # The part of a response that a controller depends on.
OFTEN, FAR = 0.01, 0.25  # Shares of the steps: past a limit, and outside the logged range.
VARY = "log larger and more changes of the setpoints, or moves of each action by hand, up and down"


@dataclass(frozen=True)
class Case:
    log: Log
    facts: dict[str, Any]  # As `Manifest.log`.
    has_policy: bool
    checks: step_response.Checks | None  # None for another kind of model.
    trial: off_policy.Trial | None

    @classmethod
    @devices.set_up_jax()
    def read(cls, path: Path) -> "Case":
        world = TrainedModel(path)
        settings, checks, tried = world.settings, None, None
        has_policy = RunDirectory(path).policy.exists()
        if isinstance(settings.model, Recurrent):
            checks, policy = step_response.checked(world), has_policy and load_policy(path).network
            if settings.model.held_out_members and isinstance(policy, ControllerNetwork):
                tried = off_policy.tried(world, policy)
        return cls(settings.log, world.log or {}, has_policy, checks, tried)


def verdict(case: Case) -> list[Finding]:
    doubts = [Finding("unsupported", text) for text in _doubts(case)]
    findings = [*_fit(case), *doubts]
    if not case.has_policy:
        asking = "ask it with `simple-rl simulate`, or give Log.track to train a controller"
        return [*findings, Finding("advice", f"Next, {VARY if doubts else asking}.")]
    if doubts:
        text = "This log cannot support a controller, so do not put the policy on the plant."
        refusal = Finding("unsupported", text, "unsupported")
        return [refusal, *findings, Finding("advice", f"Next, {VARY}.")]
    if case.trial is None:
        text = "The policy has not been judged, so it may be no good: that takes the preset log's "
        text += "model and policy, and Recurrent.held_out_members."
        return [Finding("unknown", text, "not shown"), *findings]
    cautions = [*_limits(case.trial), _evidence(case.trial)]
    outcome = _outcome(case.trial, bool(case.log.track), any(x.troubling for x in cautions))
    advice = "try it on the plant under watch, log that, and train again from this run"
    if outcome.kind != "better":
        advice = f"keep the controller that you have, or {VARY}"
    return [outcome, *cautions, *findings, Finding("advice", f"Next, {advice}.")]


def _fit(case: Case) -> list[Finding]:
    if not (case.checks and (runs := case.checks.held_out)):
        return []
    errors = (runs.error(x) for x in (runs.mean, runs.linear, runs.unchanged))
    return [
        Finding(
            "fit",
            f"Running free for up to {len(runs.by_horizon(runs.mean))} held-out rows, the model's "
            f"error in {name!r} is {ours:.3g} (a linear model: {linear:.3g}; if nothing changed: "
            f"{still:.3g}), and {inside:.0%} of the readings lie in its 90% band.",
        )
        for name, inside, ours, linear, still in zip(
            case.log.measured, runs.coverage, *errors, strict=True
        )
    ]


def _doubts(case: Case) -> list[str]:
    doubts, checks = list(case.facts.get("warnings", ())), case.checks
    if checks is None:
        return doubts
    if (runs := checks.held_out) is None:
        return [*doubts, "No rows were held out, so the model is unchecked."]
    matters = case.log.track or case.log.measured
    poor = runs.error(runs.mean) > USEFUL * runs.error(runs.unchanged)
    doubts += [
        f"The model foresees {name!r} hardly better than saying that nothing changes."
        for name, bad in zip(case.log.measured, poor, strict=True)
        if bad and name in matters
    ]
    scales = np.where(checks.spreads[1] > 0, checks.spreads[1], 1)
    for name, response in zip(
        case.log.actions, checks.responses[:, :, :RESPONSE_ROWS] / scales, strict=True
    ):
        size, apart = np.linalg.norm(response.mean(0)), np.linalg.norm(response.std(0))
        if apart > AGREEMENT * size:
            doubts.append(f"The ensemble's members disagree on what {name!r} does.")
    return doubts


def _outcome(found: off_policy.Trial, tracks: bool, troubled: bool) -> Finding:
    logged, expected, low, high = found[:4]
    figures = f"a reward of {expected:.4g} a step ({low:.4g} to {high:.4g}), against {logged:.4g}"
    if tracks:
        span = f"{max(-high, 0):.3g} to {-low:.3g}"
        figures = f"a mean error of {-expected:.3g} ({span}), against {-logged:.3g}"
    figures += " in the log. That is an estimate, from models that it was not trained in."
    if low > logged and not troubled:
        text = f"The policy is expected to be better than the logged controller: {figures}"
        return Finding("better", text, "better")
    if high < logged:
        text = f"The policy is expected to be worse than the logged controller: {figures}"
        return Finding("worse", text, "worse")
    text = f"The policy is not shown to beat the logged controller: {figures}"
    return Finding("unknown", text, "not shown")


def _limits(found: off_policy.Trial) -> list[Finding]:
    return [
        Finding(
            "weak" if ours > theirs + OFTEN else "limits",
            f"{name!r} would pass its limits in {ours:.1%} of the steps; in the log it did in "
            f"{theirs:.1%}.",
        )
        for name, (ours, theirs) in found.passed.items()
    ]


def _evidence(found: off_policy.Trial) -> Finding:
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
