"""What a run's record says of it, in plain words. It errs toward doubt."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simple_rl.config import reading
from simple_rl.data.episodes import EpisodeStore
from simple_rl.storage import status
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.storage.metrics import Row
from simple_rl.storage.shards import Shard

RECENT_EPOCHS = 3
GAP = 0.25  # A difference that matters, as a share of the range of the run's real returns.
USEFUL_TRUST = 0.25
# Of the two-sided 95% interval of Student's t, by degrees of freedom.
T_VALUES = {1: 12.7, 2: 4.3, 3: 3.2, 5: 2.6, 10: 2.2, 30: 2.0}

Returns = Sequence[float]


class Finding(NamedTuple):
    kind: str
    text: str

    @property
    def troubling(self) -> bool:
        return self.kind in ("failed", "weak", "unknown", "worse", "exploited", "unsupported")


@dataclass(frozen=True)
class Evidence:
    rows: list[Row]
    steps: dict[str, int]  # Real ones, by what they were spent on.
    evaluated: Returns = ()  # In the latest evaluation.
    random: Returns = ()
    collected: Sequence[Returns] = ()  # In each epoch.
    clipped: bool = False  # Whether dreams pay clipped rewards.

    @classmethod
    def read(cls, directory: RunDirectory) -> "Evidence":
        counters, rows = status.read_counters(directory), status.read_metrics(directory)
        bindings = reading.read_stored(Manifest.read(directory).config).bindings
        values = {key: binding.value for key, binding in bindings.items()}
        store = EpisodeStore(directory.episodes, counters.episode_sizes)
        collected = [store.returns(epoch) for epoch in series(rows, "collect", "steps")]
        shard = Shard(directory.evaluations, "evaluation", counters.evaluations_size)
        scores = [record.notes for _, record in shard.scan()]
        latest = max(series(rows, "eval", "return"), default=None), values["Eval.temperature"]
        evaluated = [x["return"] for x in scores if (x["epoch"], x["temperature"]) == latest]
        random = [x["return"] for x in scores if x["temperature"] is None]
        # Unless it was cloned or loaded, the first epoch's policy knows nothing.
        if collected and not values["Cloning.steps"] and not values["SimPLe.recording"]:
            random += collected[0]
        steps = {
            "training": counters.real_steps,
            "evaluation": counters.eval_steps,
            "taking up unfinished episodes": counters.repeated_steps,
        }
        return cls(rows, steps, evaluated, random, collected, bool(values["SimPLe.reward_clip"]))

    @property
    def comparable_return(self) -> str:
        """The name of the real returns that are in the dreams' units."""
        return "clipped_return" if self.clipped else "return"


def verdict(evidence: Evidence) -> list[Finding]:
    findings = [against_random(evidence), trend(evidence), use_of_model(evidence)]
    parts = " and ".join(f"{count:,} on {what}" for what, count in evidence.steps.items() if count)
    spent = f"It spent {sum(evidence.steps.values()):,} real steps in all"
    return [
        *findings,
        Finding("steps", f"{spent}: {parts}." if parts else f"{spent}."),
        Finding("advice", _advice(evidence, *(each.kind for each in findings))),
    ]


def against_random(evidence: Evidence) -> Finding:
    ours, random = evidence.evaluated, evidence.random
    if not ours:
        return Finding("unknown", "The policy has not been evaluated, so it may be no good.")
    score = f"it scores {np.mean(ours):.4g}"
    if len(ours) < 2 or len(random) < 2:
        text = (
            f"There are too few episodes to tell whether the policy beats random actions: {score}."
        )
        return Finding("unknown", text)
    figures = (
        f"{score} over {len(ours)} episodes, and they {np.mean(random):.4g} over {len(random)}"
    )
    if _compared(ours, random) <= 0:
        return Finding("failed", f"The policy is not shown to beat random actions: {figures}.")
    luck = min(2 * np.std(random), np.max(random) - np.mean(random))
    if np.mean(ours) - np.mean(random) < max(luck, abs(np.mean(random)) / 2):
        return Finding(
            "weak", f"The policy is only a little better than random actions: {figures}."
        )
    return Finding("better", f"The policy beats random actions: {figures}.")


def trend(evidence: Evidence) -> Finding:
    """Sets the last quarter of the epochs beside the earlier ones."""
    count = len(evidence.collected)
    ends = [round(count * quarter / 4) for quarter in range(5)]
    quarters = [
        [x for epoch in evidence.collected[first:end] for x in epoch]
        for first, end in itertools.pairwise(ends)
    ]
    *_, before, last = quarters
    if len(before) < 2 or len(last) < 2:
        return Finding("untold", "Too few episodes ended to tell whether it was still improving.")
    means = [float(np.mean(each)) for each in quarters if each]
    best = max((each for each in quarters if len(each) > 1), key=np.mean)
    for name, later in (("evaluation", evidence.evaluated), ("last episodes", last)):
        fell = len(later) > 1 and _compared(later, best) < 0
        if fell and np.mean(best) - np.mean(later) > GAP * max(np.ptp(means), abs(np.mean(best))):
            figures = f"it once scored {np.mean(best):.4g}, and in its {name} {np.mean(later):.4g}"
            return Finding("worse", f"It has got worse: {figures}.")
    figures = (
        f"{np.mean(before):.4g} in the third quarter of the run, {np.mean(last):.4g} in the last"
    )
    if _compared(last, before) > 0:
        return Finding("improving", f"It was still improving: it scored {figures}.")
    return Finding("level", f"It was not clearly improving any more: it scored {figures}.")


def use_of_model(evidence: Evidence) -> Finding:
    rows, name = evidence.rows, evidence.comparable_return
    if trusts := list(series(rows, "policy", "trust").values()):
        mean = float(np.mean(trusts))
        figures = f"it was trusted {mean:.0%} on average, and {trusts[-1]:.0%} at the end"
        if mean < USEFUL_TRUST:
            return Finding("unused", f"The model was of little use: {figures}.")
        return Finding("used", f"The model was of use: {figures}.")
    dreamed, real = series(rows, "policy", "dreamed_return"), real_returns(rows, name)
    if not series(rows, "world_model", "steps") and not dreamed:
        return Finding("none", "No model was trained.")
    epochs = [epoch for epoch in sorted(dreamed)[-RECENT_EPOCHS:] if epoch in real]
    if not epochs:
        return Finding("untold", "There are no recent dreamed and real returns to compare.")
    gaps = np.array([dreamed[epoch] - real[epoch] for epoch in epochs])
    seen = [*real.values(), *series(rows, "collect", name).values()]
    margin = max(GAP * (max(seen) - min(seen)), 0.1 * abs(real[epochs[-1]]))
    pairs = (", ".join(f"{x[epoch]:.4g}" for epoch in epochs) for x in (dreamed, real))
    figures = "lately it has scored {} in dreams and {} in the real env".format(*pairs)
    # Gaps of either sign count, or one would hide another.
    over, under = (np.maximum(sign * gaps, 0).mean() for sign in (1, -1))
    if over + under <= margin:
        return Finding("used", f"Dreams and the real env agree on the policy: {figures}.")
    if over > under / 4:
        return Finding("exploited", f"The policy is exploiting the model's errors: {figures}.")
    return Finding("underrated", f"The model underrates the policy: {figures}.")


def _advice(evidence: Evidence, against: str, trending: str, model: str) -> str:
    steps = evidence.steps["training"]
    more = f"train on with --steps {2 * steps}" if steps else "log more, and more varied, steps"
    if not evidence.evaluated:
        return "Next, score it with `simple-rl evaluate`."
    if against == "unknown":
        return "Next time, set Eval.episodes and Eval.random_episodes to 3 or more."
    if model == "exploited":
        return f"Next, try the preset general, which measures its model; or {more}."
    if trending == "worse":
        return f"Next, {more}, and set Eval.every so that best_policy.safetensors keeps the best."
    if against != "better" and trending != "improving":
        return (
            "Next, check that the observation shows all that matters, and that chance can find a "
            f"reward; then {more}."
        )
    if trending == "level":
        return f"If that score is not enough, {more}, or try another seed."
    return f"Next, {more}."


def _compared(first: Returns, second: Returns) -> int:
    """The sign of the difference of their means, or 0 if chance explains it (Welch's test)."""
    variances = [np.var(x, ddof=1) / len(x) for x in (first, second)]
    spread = sum(v**2 / (len(x) - 1) for v, x in zip(variances, (first, second), strict=True))
    freedom = sum(variances) ** 2 / spread if spread else math.inf
    bound = np.interp(freedom, list(T_VALUES), list(T_VALUES.values())) * math.sqrt(sum(variances))
    gap = np.mean(first) - np.mean(second)
    return int(np.sign(gap)) if abs(gap) > bound else 0


def series(rows: list[Row], mode: str, name: str, against: str = "epoch") -> dict[int, float]:
    return {row[against]: row[name] for row in rows if row["mode"] == mode and name in row}


def real_returns(rows: list[Row], name: str = "return") -> dict[int, float]:
    """Of each epoch's policy: the next collection samples as dreams do; else its evaluation.

    Where the epoch's end cut a long episode, those that did end are no fair sample.
    """
    collected = {
        row["epoch"] - 1: row[name]
        for row in rows
        if row["mode"] == "collect" and row["epoch"] and name in row
        if row["steps_in_cut_episodes"] <= row["steps"] / (row["episodes"] + 1)
    }
    return dict(sorted((series(rows, "eval", name) | collected).items()))
