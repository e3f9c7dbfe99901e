"""What a run's record says of it, in plain words. It says only what was measured."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from simple_rl.analysis.comparison import (
    Comparison,
    Score,
    Scores,
    cap,
    mean_length,
    mean_return,
    reward_per_step,
    terminated_share,
)
from simple_rl.config import parsing
from simple_rl.data.episodes import EpisodeStore
from simple_rl.policies.saved import Verdict
from simple_rl.storage import status
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.storage.metrics import Row
from simple_rl.storage.shards import Shard

RECENT_EPOCHS = 3
GAP = 0.25  # A difference that matters, as a share of the figures that differ.
NO_SKILL = 0.95  # A model's error, as a share of that of "nothing changes".
ENOUGH = 5  # Episodes on each side, for a test that survives some overlap.
TROUBLING = ("failed", "weak", "unknown", "worse", "ending pays", "exploited", "unsupported")

# The errors of a model and of "nothing changes", for the "numbers" and the "images".
Errors = Mapping[str, tuple[Float[np.ndarray, " horizon"], Float[np.ndarray, " horizon"]]]


class Finding(NamedTuple):
    kind: str
    text: str
    outcome: Verdict | None = None  # Of the one finding that held_out_members the policy, which comes first.

    @property
    def troubling(self) -> bool:
        return self.kind in TROUBLING


@dataclass(frozen=True)
class Evidence:
    rows: list[Row]
    steps: dict[str, int]  # Real ones, by what they were spent on.
    evaluated: Scores = ()  # In the latest evaluation.
    random: Scores = ()
    collected: Mapping[int, Scores] = field(default_factory=dict)  # Up to the end of each epoch.
    clipped: bool = False  # Whether dreams pay clipped rewards.
    capped: Collection[int] = ()  # The epochs whose evaluation scored unfinished episodes.
    repeatable: bool = True

    @classmethod
    def read(cls, directory: RunDirectory) -> "Evidence":
        counters, rows = status.read_counters(directory), status.read_metrics(directory)
        bindings = parsing.read_stored(Manifest.read(directory).config).bindings
        values = {key: binding.value for key, binding in bindings.items()}
        store = EpisodeStore(directory.episodes, counters.episode_sizes)
        collected = _collected(store, series(rows, "collect", "steps"))
        shard = Shard(directory.evaluations, "evaluation", counters.evaluations_size)
        scores = [record.notes for _, record in shard.scan()][counters.scores_from :]
        random: list[Score] = []
        evaluated: dict[int, list[Score]] = defaultdict(list)
        for x in scores:
            score = Score(x["return"], x["length"], x["cut"], x.get("terminated"))
            if x["temperature"] is None:
                random.append(score)
            elif x["temperature"] == values["Eval.temperature"]:
                evaluated[x["epoch"]].append(score)
        rows = [x for x in rows if x["mode"] != "eval" or x["epoch"] in evaluated]
        latest = max(series(rows, "eval", "return"), default=-1)
        # Unless it was cloned or loaded, the first epoch's policy knows nothing.
        if not values["Cloning.steps"] and not values["SimPLe.recording"]:
            random += collected.get(0, [])
        steps = {
            "training": counters.real_steps,
            "evaluation": counters.eval_steps,
            "taking up unfinished episodes": counters.repeated_steps,
        }
        return cls(
            *(rows, steps, evaluated[latest], random, collected),
            clipped=bool(values["SimPLe.reward_clip"]),
            capped={epoch for epoch, each in evaluated.items() if cap(each) < math.inf},
            repeatable=values.get("Env.repeatable") is not False,
        )

    @property
    def comparable_return(self) -> str:
        """The name of the real returns that are in the dreams' units."""
        return "clipped_return" if self.clipped else "return"

    @property
    def real_returns(self) -> dict[int, float]:
        """Of each epoch's policy: the next collection samples as dreams do; else its evaluation.

        Where a long episode was cut, those that did end are no fair sample.
        """
        name = self.comparable_return
        evaluated = {
            n: x for n, x in series(self.rows, "eval", name).items() if n not in self.capped
        }
        collected = {
            row["epoch"] - 1: row[name]
            for row in self.rows
            if row["mode"] == "collect" and row["epoch"] and name in row
            if row["steps_in_cut_episodes"] <= row["steps"] / (row["episodes"] + 1)
        }
        return dict(sorted((evaluated | collected).items()))


def _collected(store: EpisodeStore, epochs: Iterable[int]) -> dict[int, list[Score]]:
    scores: dict[int, list[Score]] = {}
    so_far: dict[int, Float[np.ndarray, " steps"]] = {}  # Of each stream's latest episode.
    for epoch in epochs:
        for piece in store.episodes(epoch):
            earlier = so_far.get(piece.stream, ()) if piece.continues else ()
            rewards = so_far[piece.stream] = np.concatenate([earlier, piece.arrays["rewards"]])
            cut = not (piece.terminated or piece.truncated)
            score = Score(float(rewards.sum()), len(rewards), cut, piece.terminated, rewards)
            scores.setdefault(epoch, []).append(score)
    return scores


def verdict(evidence: Evidence, errors: Errors) -> list[Finding]:
    findings = [against_random(evidence), trend(evidence), *forecasts(errors), *dreams(evidence)]
    parts = " and ".join(f"{count:,} on {what}" for what, count in evidence.steps.items() if count)
    spent = f"It spent {sum(evidence.steps.values()):,} real steps in all"
    findings.append(Finding("steps", f"{spent}: {parts}." if parts else f"{spent}."))
    advice = _advice(evidence, findings[0].outcome, {each.kind for each in findings})
    return [*findings, Finding("advice", advice)] if advice else findings


def against_random(evidence: Evidence) -> Finding:
    if not evidence.evaluated:
        return Finding("unknown", "The policy has not been evaluated, so it may be no good.")
    found = Comparison.of(evidence.evaluated, evidence.random)
    latest = max(series(evidence.rows, "eval", "return"), default=math.inf)
    stale = any(row["epoch"] > latest for row in evidence.rows)
    subject = "The policy, as last evaluated," if stale else "The policy"
    not_shown = f"{subject} is not shown to beat random actions"
    if not (found.ours and found.theirs):
        return Finding("unknown", f"{not_shown}: {_incomparable(evidence)}.", "not shown")
    ours, theirs = _scored(found.ours), _scored(found.theirs)
    figures = f"{_span(found)}it scores {ours}, and they {theirs}.{_endings(found, 'theirs')}"
    if found.pays_to_end:
        return Finding("ending pays", f"{not_shown}: {figures}", "not shown")
    if not found.testable:
        text = f"{not_shown}, since there are too few episodes for any test to tell: {figures}"
        return Finding("unknown", text, "not shown")
    if found.sign > 0:
        return Finding("better", f"{subject} beats random actions: {figures}", "better")
    if found.sign < 0:
        return Finding("failed", f"{subject} is worse than random actions: {figures}", "worse")
    return Finding("failed", f"{not_shown}: {figures}", "not shown")


def _incomparable(evidence: Evidence) -> str:
    def earned(scores: Scores) -> str:
        steps = _counted(sum(x.length for x in scores), "step")
        return f"{reward_per_step(scores):.4g} a step over {steps}"

    ours = evidence.evaluated
    if not evidence.random:
        alone = Comparison.of(ours, ())
        return f"none were taken, and {_span(alone)}it scores {_scored(alone.ours)}"
    return (
        f"it earned {earned(ours)}, and they {earned(evidence.random)}, but unfinished episodes "
        "of different lengths allow no test"
    )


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
        figures = f"{_span(found)}it once scored {once:.4g}, and in its {name} {now:.4g}."
        figures += _endings(found, "the earlier ones")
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
        f"{mean_return(last):.4g} in the last.{_endings(found, 'the earlier ones')}"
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


def _scored(scores: Scores) -> str:
    return f"{mean_return(scores):.4g} over {_counted(len(scores), 'episode')}"


def _span(found: Comparison) -> str:
    whole = found.horizon == math.inf
    return "" if whole else f"in an episode's first {_counted(int(found.horizon), 'step')} "


def _endings(found: Comparison, others: str) -> str:
    """Lengths and terminations, where they help to explain the returns."""
    sides = found.ours, found.theirs
    shorter, longer = sorted(map(mean_length, sides))
    differ = any(map(terminated_share, sides)) and shorter < (1 - GAP) * longer
    if not (differ or found.pays_to_end):
        return ""

    def lasting(scores: Scores) -> str:
        ends = [x.terminated for x in scores]
        counted = "" if None in ends else f" ({ends.count(True)} of {len(ends)} terminated)"
        return f"{mean_length(scores):,.0f} steps{counted}"

    text = f" Its episodes average {lasting(found.ours)}, and {others} {lasting(found.theirs)}."
    if found.pays_to_end:
        ours, theirs = map(reward_per_step, sides)
        text += (
            f" It earns more in each step, {ours:.4g} against {theirs:.4g}, so the reward pays "
            "for ending early."
        )
    return text


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def forecasts(errors: Errors) -> list[Finding]:
    findings = []
    for part, (model, unchanged) in errors.items():
        figures = ", and ".join(
            f"{model[n - 1]:.3g} after {_counted(n, 'step')} (if nothing changed: "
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


def _advice(evidence: Evidence, outcome: Verdict | None, kinds: set[str]) -> str | None:
    """Each piece answers something that was seen."""
    steps = evidence.steps["training"]
    more = f"train on with --steps {2 * steps}" if steps else "log more, and more varied, steps"
    if outcome is None:
        return "Next, score it with `simple-rl evaluate`."
    if "ending pays" in kinds:
        return "Next, if ending early is a failure, make the reward charge for it."
    if outcome != "better" and (reward := _only_reward(evidence)) is not None:
        return (
            f"Next, shape the reward, or start nearer the goal: every step of training gave "
            f"{reward:.4g}, so none showed what is good."
        )
    if "exploited" in kinds:
        return f"Next, try the preset general, which measures its model; or {more}."
    if "worse" in kinds:
        return f"Next, {more}, and set Eval.every so that best_policy.safetensors keeps the best."
    if "improving" in kinds:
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


def series(rows: list[Row], mode: str, name: str, against: str = "epoch") -> dict[int, float]:
    return {row[against]: row[name] for row in rows if row["mode"] == mode and name in row}
