"""A finding is one sentence of the verdict. These are the phrases that findings share."""

import math
from typing import NamedTuple

from simple_rl.analysis.comparison import (
    Comparison,
    Scores,
    mean_length,
    mean_return,
    reward_per_step,
    terminated_share,
)
from simple_rl.policies.saved import Verdict

GAP = 0.25  # A difference that matters, as a share of the figures that differ.
TROUBLING = ("failed", "weak", "unknown", "worse", "ending pays", "exploited", "unsupported")


class Finding(NamedTuple):
    kind: str
    text: str
    outcome: Verdict | None = None  # Of the first finding, which judges the policy.

    @property
    def troubling(self) -> bool:
        return self.kind in TROUBLING


def scored(scores: Scores) -> str:
    return f"{mean_return(scores):.4g} over {counted(len(scores), 'episode')}"


def over_horizon(found: Comparison) -> str:
    whole = found.horizon == math.inf
    return "" if whole else f"in an episode's first {counted(int(found.horizon), 'step')} "


def endings(found: Comparison, others: str) -> str:
    """Lengths and terminations, where they help to explain the returns."""
    sides = found.ours, found.theirs
    shorter, longer = sorted(map(mean_length, sides))
    differ = any(map(terminated_share, sides)) and shorter < (1 - GAP) * longer
    if not (differ or found.pays_to_end):
        return ""

    def lasting(scores: Scores) -> str:
        ends = [x.terminated for x in scores]
        share = "" if None in ends else f" ({ends.count(True)} of {len(ends)} terminated)"
        return f"{mean_length(scores):,.0f} steps{share}"

    text = f" Its episodes average {lasting(found.ours)}, and {others} {lasting(found.theirs)}."
    if found.pays_to_end:
        ours, theirs = map(reward_per_step, sides)
        text += (
            f" It earns more in each step, {ours:.4g} against {theirs:.4g}, so the reward pays "
            "for ending early."
        )
    return text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
