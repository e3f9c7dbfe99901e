"""Whether the env hides a part of its state, as a dead time or an unmeasured velocity does.

It is a test of the Markov property on the first real steps: kernel ridge regression predicts each
step's change, once from the observation and the action alone, and once with their history too.
"""

import itertools
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float

from simple_rl.core.errors import Refused
from simple_rl.data.episodes import EpisodeBatch, joined
from simple_rl.data.store import INITIAL
from simple_rl.nets.layers import features
from simple_rl.run.context import Run
from simple_rl.spaces.codec import Codecs

log = logging.getLogger(__name__)

HIDDEN_STATE = "SimPLe.hidden_state"
FRAMES = 8  # That the policy and the model then see.
FEWEST_STEPS, MOST_STEPS = 100, 400
FOLDS = 10  # Of consecutive steps, so that none is predicted from its neighbours.
RIDGES = 10.0 ** np.arange(-8, 2, 2)
# A history must save half of the error, and this much of the changes' own size besides.
LEAST_GAIN = 0.02

Columns = Float[np.ndarray, "steps columns"]
Kernel = Float[np.ndarray, "steps steps"]


class HiddenState(Refused):
    """The run is to be opened again, with networks that remember."""


def check(run: Run) -> None:
    """Raises HiddenState, unless the user has chosen, or some weights are worth keeping."""
    settings, store = run.settings, run.files.episodes
    inherits = settings.baseline.controller or settings.initial_model
    if settings.hidden_state is not None or inherits or run.files.counters.has_learned:
        return
    if needs_history(itertools.chain(store.batches(INITIAL), store.batches(0)), run.codecs):
        if settings.env.repeatable or settings.offline:
            log.info("the env hides a part of its state, so the policy gets a memory")
            raise HiddenState
        log.warning(  # New networks would have to compile, and a real system cannot wait for that.
            "the env hides a part of its state. For a policy with a memory, stop, and start a run "
            "with %s = True, and with this one as its SimPLe.initial_episodes",
            HIDDEN_STATE,
        )


def needs_history(batches: Iterable[EpisodeBatch], codecs: Codecs) -> bool:
    present, last_change, last_actions, changes = map(_standardized, _columns(batches, codecs))
    if len(changes) < FEWEST_STEPS or not changes.size:
        return False
    linear = _linear(present)
    distances = np.add.outer(np.diag(linear), np.diag(linear)) - 2 * linear
    kernels = 1 + linear, 1 + linear + np.exp(-distances / 8)
    pasts = _linear(last_change), _linear(last_actions)
    without = np.min([_errors(kernel, changes) for kernel in kernels], axis=0)
    each = [_errors(kernel + past, changes) for kernel in kernels for past in (*pasts, sum(pasts))]
    return bool(np.min([without, *each], axis=0).mean() < without.mean() / 2 - LEAST_GAIN)


def _columns(batches: Iterable[EpisodeBatch], codecs: Codecs) -> list[Columns]:
    """For each step but an episode's first: its inputs, its past, and the change that followed."""
    observation, action = codecs.layouts
    predicted = np.flatnonzero(~observation.is_given[: observation.reals])
    steps: list[tuple[Any, ...]] = []
    for batch in joined(batches):
        rows, ages = (x[: 2 * MOST_STEPS] for x in batch.positions())
        seen = codecs.observation.encode(batch.arrays)[: rows[-1] + 2]
        taken = codecs.action.encode(batch.arrays)[: len(rows)]
        seen, taken = np.asarray(features(observation, seen)), np.asarray(features(action, taken))
        changes, lags = np.diff(seen, axis=0), np.arange(1, FRAMES)
        steps += [
            (
                np.r_[seen[row], taken[n]],
                changes[row - 1],
                (taken[np.maximum(n - lags, 0)] * (lags <= age)[:, None]).ravel(),
                changes[row, predicted],
            )
            for n, (row, age) in enumerate(zip(rows, ages, strict=True))
            if age
        ]
        if len(steps) >= MOST_STEPS:
            break
    columns = [np.array(x, float) for x in zip(*steps[:MOST_STEPS], strict=True)]
    return columns or [np.zeros((1, 0))] * 4


def _standardized(columns: Columns) -> Columns:
    """Without those that never vary, or that have a gap."""
    varying = columns[:, np.ptp(columns, axis=0) > 0]
    return np.asarray((varying - varying.mean(0)) / varying.std(0))


def _linear(columns: Columns) -> Kernel:
    return np.asarray(columns @ columns.T / max(columns.shape[1], 1))


def _errors(kernel: Kernel, targets: Columns) -> Float[np.ndarray, " columns"]:
    """Each target's cross-validated error under its best ridge, as a share of its own size."""
    values, vectors = np.linalg.eigh(kernel)
    folds, errors = np.array_split(np.arange(len(kernel)), FOLDS), [np.abs(targets).mean(0)]
    for ridge in RIDGES:
        inverse = vectors / (values.clip(0) + ridge) @ vectors.T
        # The residuals of a fold that is left out follow from the fit to all (An et al., 2007).
        left_out = [np.linalg.solve(inverse[np.ix_(x, x)], inverse[x] @ targets) for x in folds]
        errors.append(np.abs(np.concatenate(left_out)).mean(0))
    return np.asarray(np.min(errors, axis=0) / errors[0])
