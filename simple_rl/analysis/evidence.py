"""What a stored run shows of its policy and its model. The verdict is drawn from this alone."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from simple_rl.analysis.baseline import BaselineRecord
from simple_rl.analysis.comparison import Score, Scores, cap
from simple_rl.analysis.off_policy import Estimate, estimate
from simple_rl.analysis.step_response import step_responses
from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.analysis.validation import Validation, validate
from simple_rl.core.errors import UsageError
from simple_rl.data.store import INITIAL, EpisodeStore
from simple_rl.policies.saved import load_policy
from simple_rl.run.baseline import Baseline
from simple_rl.run.settings import stored, stored_codecs, stored_config
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.storage.metrics import Row, series
from simple_rl.storage.shards import Shard
from simple_rl.storage.status import read_counters, read_metrics

RANDOM, LOGGED = "random actions", "the logged episodes"


@dataclass(frozen=True)
class Evidence:
    rows: list[Row]
    steps: dict[str, int]  # Real ones, by what they were spent on.
    evaluated: Scores = ()  # In the latest evaluation.
    reference: Scores = ()  # What the policy is compared with.
    collected: Mapping[int, Scores] = field(default_factory=dict)  # Up to the end of each epoch.
    clipped: bool = False  # Whether dreams pay clipped rewards.
    capped: Collection[int] = ()  # The epochs whose evaluation scored unfinished episodes.
    repeatable: bool = True
    log: dict[str, Any] | None = None  # As `Manifest.log`.
    has_policy: bool = True
    baseline: BaselineRecord | None = None

    @classmethod
    def read(cls, directory: RunDirectory) -> "Evidence":
        counters, rows = read_counters(directory), read_metrics(directory)
        config, facts = stored_config(directory), Manifest.read(directory).log
        store = EpisodeStore(directory.episodes, counters.episode_sizes)
        collected = _collected(store, series(rows, "collect", "steps"))
        shard = Shard(directory.evaluations, "evaluation", counters.evaluations_size)
        scores = [record.notes for _, record in shard.scan()][counters.scores_from :]
        reference: list[Score] = []
        evaluated: dict[int, list[Score]] = defaultdict(list)
        for x in scores:
            score = Score(x["return"], x["length"], x["cut"], x.get("terminated"))
            if x["temperature"] is None:
                reference.append(score)
            elif x["temperature"] == config.value("Eval.temperature"):
                evaluated[x["epoch"]].append(score)
        rows = [x for x in rows if x["mode"] != "eval" or x["epoch"] in evaluated]
        latest = max(series(rows, "eval", "return"), default=-1)
        # Unless it was cloned or loaded, the first epoch's policy knows nothing. Its episodes are a
        # fair reference if evaluation has no scenario of its own.
        others = "Cloning.steps", "SimPLe.recording", "Eval.reset_options", "Eval.kwargs"
        if not any(map(config.value, others)):
            reference += collected.get(0, [])
        if facts and evaluated[latest]:
            longest = max(score.length for score in evaluated[latest])
            reference = _logged(store, longest) if _pays_alike(directory, store) else []
        steps = {
            "training": counters.real_steps + counters.steps_ahead,
            "evaluation": counters.eval_steps,
            "taking up unfinished episodes": counters.repeated_steps,
        }
        baseline = None
        if config.value("Baseline.controller"):
            settings = Baseline(test_signal=config.value("Baseline.test_signal"))
            last = [x for x in scores if x["epoch"] + 1 == Manifest.read(directory).n_epochs]
            baseline = BaselineRecord.read(
                store, counters.collected[0], settings, last, counters.cleared
            )
        return cls(
            *(rows, steps, evaluated[latest], reference, collected),
            clipped=bool(config.value("SimPLe.reward_clip")),
            capped={epoch for epoch, each in evaluated.items() if cap(each) < math.inf},
            repeatable=config.value("Env.repeatable") is not False,
            log=facts,
            has_policy=directory.policy.exists(),
            baseline=baseline,
        )

    @property
    def reference_name(self) -> str:
        return LOGGED if self.log else RANDOM

    @property
    def has_env(self) -> bool:
        return not self.log or self.log["with_env"]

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


@dataclass(frozen=True)
class ModelChecks:
    """Each is made when it is first asked for."""

    directory: RunDirectory
    world: TrainedModel

    @classmethod
    def read(cls, directory: RunDirectory) -> Self | None:
        """None while the run has no trained model."""
        with suppress(UsageError):
            return cls(directory, TrainedModel(directory.path))
        return None

    @functools.cached_property
    def validation(self) -> Validation | None:
        return validate(self.world)

    @functools.cached_property
    def responses(self) -> Float[np.ndarray, "actions members steps size"]:
        return step_responses(self.world)

    @functools.cached_property
    def estimate(self) -> Estimate | None:
        return estimate(self.world, load_policy(self.directory.policy).network)

    @property
    def measured(self) -> dict[str, int]:
        """The dimension of each of a log's continuous readings."""
        names, layout = (self.world.log or {}).get("observations", []), self.world.simulator.layout
        return {
            x: names.index(x)
            for x in self.world.settings.log.measured
            if x in names[: layout.reals]
        }


def _collected(store: EpisodeStore, epochs: Iterable[int]) -> dict[int, list[Score]]:
    scores: dict[int, list[Score]] = {}
    so_far: dict[int, Float[np.ndarray, " steps"]] = {}  # Of each stream's latest episode.
    for epoch in epochs:
        for segment in store.batches(epoch):
            earlier = so_far[segment.stream] if segment.continues else ()
            rewards = so_far[segment.stream] = np.concatenate([earlier, segment.arrays["rewards"]])
            terminated = bool(segment.terminated)
            cut = not (segment.terminated or segment.truncated)
            score = Score(float(rewards.sum()), len(rewards), cut, terminated, rewards)
            scores.setdefault(epoch, []).append(score)
    return scores


def _logged(store: EpisodeStore, length: int) -> list[Score]:
    """The log, in windows as long as the longest evaluation episode."""
    rewards = (x.arrays["rewards"] for batch in store.batches(INITIAL) for x in batch.split())
    windows = [
        x for each in rewards for x in each[: len(each) // length * length].reshape(-1, length)
    ]
    return [Score(float(x.sum()), length, False, False, x) for x in windows]


def _pays_alike(directory: RunDirectory, store: EpisodeStore) -> bool:
    """Whether the reward that the log's rows were given is the env's, to a tenth on its steps."""
    rules = stored(directory).settings.rules(stored_codecs(directory))
    if not (rules and rules.knows_reward):
        return True
    steps = [batch for epoch in store.epochs if epoch != INITIAL for batch in store.batches(epoch)]
    paid, known = (
        sum(x.arrays["rewards"].sum() for x in side) for side in (steps, map(rules.rewarded, steps))
    )
    return bool(steps) and math.isclose(paid, known, rel_tol=0.1)
