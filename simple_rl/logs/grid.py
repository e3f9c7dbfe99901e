"""Puts a log's samples on one grid of time, and cuts it into sequences.

Readings are averaged at the nearest step. Actions and setpoints have a zero-order hold.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.logs.samples import Samples
from simple_rl.logs.settings import Log
from simple_rl.logs.times import Kind

GAP = 5  # Periods with no reading. Fewer are bridged, with the readings masked.
JITTER = 0.35  # Periods. If nine rows in ten keep so near to their time, the steps are the rows.
MAX_STEPS = 20_000_000

Floats = NDArray[np.float64]


@dataclass
class Record:
    """A log's steps, in sequences of two or more."""

    values: dict[str, NDArray[np.float32]]  # NaN where masked, or for a last action not known.
    begins: NDArray[np.bool_]
    times: NDArray[Any] | None
    period: float | None
    dated: bool  # Whether the period is in seconds, and not in a unit of the log's own.
    notes: list[str]
    feedthrough: bool = False  # Whether each action was taken from the row after its own.

    @property
    def summary(self) -> str:
        count = int(self.begins.sum())
        spacing = f", {self.period:.4g}{' s' * self.dated} apart" if self.period else ""
        return f"{len(self.begins):,} steps in {count:,} sequence{'s' * (count != 1)}{spacing}"

    def sequences(self) -> list[NDArray[np.int64]]:
        return np.split(np.arange(len(self.begins)), np.flatnonzero(self.begins)[1:])

    def check_period(self, period: float | None, whose: str) -> None:
        if period and self.period and not 0.9 < self.period / period < 1.1:
            raise UsageError(
                f"the log's rows are {self.period:g} apart in time, and {whose} {period:g}; a "
                f"model knows one spacing, so set Log.period = {period:g}"
            )


class Grid:
    """A position counts periods. The steps lie at whole ones, outside the gaps."""

    def __init__(self, clock: Floats, stretches: NDArray[Any], period: float | None) -> None:
        """From the times of the reading that was written most often."""
        clock, firsts = np.unique(clock, return_index=True)
        spacings, within = np.diff(clock), np.diff(stretches[firsts]) == 0
        if not within.any():
            raise UsageError("no row follows another in time")
        longer = np.quantile(spacings[within], 0.9, method="lower")
        self.period = period or _usual(spacings[within], longer)
        moves = spacings / self.period
        self.longest = max(GAP + 0.5, 3 * longer / self.period)
        gaps, whole = ~within | (moves > self.longest), moves.round()
        if np.mean(((abs(moves - whole) < JITTER) & (whole > 0))[~gaps]) >= 0.9:
            moves = whole
        sequence, passed = np.r_[0, np.cumsum(gaps)], np.r_[0, np.cumsum(moves * ~gaps)]
        since = passed - passed[np.r_[True, gaps]][sequence]
        lengths = _nearest(since[np.r_[gaps, True]]) + 1
        if lengths.sum() > min(MAX_STEPS, 100 * len(clock)):
            raise UsageError(
                f"Log.period would make {lengths.sum():,} steps of {len(clock):,} rows"
            )
        origins = np.r_[0, np.cumsum(lengths[:-1] + whole[gaps])].astype(int)
        positions, starts = since + origins[sequence], np.cumsum(lengths) - lengths
        self._clock = np.r_[clock[0] - self.period, clock, clock[-1] + self.period]
        self._positions = np.r_[-1, positions, positions[-1] + 1]
        self.steps = np.repeat(origins - starts, lengths) + np.arange(lengths.sum())
        self.begins = np.isin(np.arange(len(self.steps)), starts)
        self.stretches = np.repeat(stretches[firsts][np.r_[True, gaps]], lengths)
        self.times = np.interp(self.steps, self._positions, self._clock)

    def nearest(self, times: Floats) -> NDArray[np.int64]:
        return _nearest(np.interp(times, self._clock, self._positions))

    def averaged(self, at: NDArray[np.int64], values: NDArray[np.float32]) -> NDArray[np.float32]:
        rows = np.searchsorted(self.steps, at).clip(max=len(self.steps) - 1)
        good = np.isfinite(values) & (self.steps[rows] == at)
        sums, counts = (np.bincount(rows[good], x, len(self.steps)) for x in (values[good], None))
        return np.asarray(sums / np.where(counts, counts, np.nan), np.float32)

    def held(
        self, at: NDArray[np.int64], values: NDArray[np.float32], stretches: NDArray[Any]
    ) -> NDArray[np.float32]:
        """What stood halfway to the next step. One that is written all the time holds no longer
        than a gap, since there silence means a fault.
        """
        written = np.flatnonzero(~np.isnan(values))
        latest = np.searchsorted(at[written], self.steps, "right") - 1
        rows = written[latest]
        known = (latest >= 0) & (stretches[rows] == self.stretches) & np.isfinite(values[rows])
        if np.mean(self.steps - at[rows] == 0, where=known | ~known.any()) > 0.5:
            known &= self.steps - at[rows] <= self.longest
        return np.where(known, values[rows], np.float32("nan"))


def resampled(
    parts: list[Samples], log: Log, kind: Kind | None, notes: list[str], asking: bool
) -> Record:
    shifts = _end_to_end(parts)
    rates = (
        (np.count_nonzero(~np.isnan(values)), number, name)
        for number, part in enumerate(parts)
        for name, values in part.values.items()
        if asking or name in log.measured
    )
    _, number, name = max(rates)
    times, stretches, values = parts[number]
    written = ~np.isnan(values[name]) | (kind is None)
    clock = (times + shifts[stretches])[written]
    grid, values = Grid(clock, stretches[written], log.period if kind else 1), {}
    for part in parts:
        at = grid.nearest(part.times + shifts[part.stretches])
        for name, x in part.values.items():
            holds = name in (*log.actions, *log.setpoints, *log.where)
            values[name] = grid.held(at, x, part.stretches) if holds else grid.averaged(at, x)

    goes_on = _usable(grid, values, log, notes, asking)
    kept = goes_on | np.roll(goes_on, 1)
    return Record(
        values={name: values[name][kept] for name in log.numbers},
        begins=~np.roll(goes_on, 1)[kept],
        times=_shown((grid.times - shifts[grid.stretches])[kept], kind),
        period=float(f"{grid.period:.6g}") if kind else log.period,
        dated=kind != "number" and bool(kind or log.period),
        notes=notes,
    )


def _usable(
    grid: Grid, values: dict[str, NDArray[np.float32]], log: Log, notes: list[str], asking: bool
) -> NDArray[np.bool_]:
    """Which steps lead on to the next. The notes get the causes of the others."""
    wanted = np.all([np.ones_like(grid.begins), *(values.pop(x) == 1 for x in log.where)], axis=0)
    goes_on = wanted & np.roll(wanted & ~grid.begins, -1)
    if gaps := int((grid.begins[1:] & (np.diff(grid.stretches) == 0)).sum()):
        notes.append(f"gaps in the readings, each of which ends a sequence: {gaps:,}")
    notes += [f"steps left out by Log.where: {(~wanted).sum():,}"] * (not wanted.all())
    for name, x in values.items():
        if name not in log.observed and (unknown := (np.isnan(x) & goes_on).sum()):
            notes.append(f"steps left out, as {name!r} is not known: {unknown:,}")
            goes_on &= ~np.isnan(x)
    kept = goes_on | np.roll(goes_on, 1)
    for name in log.known if asking else log.observed:
        if masked := np.isnan(values[name][kept]).sum():
            notes.append(f"steps in which {name!r} is masked: {masked:,}")
    if kept.sum() <= wanted.sum() / 2:
        raise UsageError(
            "; ".join(
                [f"only {kept.sum():,} of its {len(kept):,} steps are of use", *notes[::-1][:4]]
            )
        )
    return np.asarray(goes_on)


def _usual(spacings: Floats, longer: float) -> float:
    """The median over time, not over rows, so that bursts do not count for much. Nor do gaps."""
    median = np.quantile(spacings, 0.5, weights=spacings.clip(max=longer), method="inverted_cdf")
    return float(spacings[abs(spacings / median - 1) < JITTER].mean())


def _nearest(positions: Floats) -> NDArray[np.int64]:
    return np.floor(positions + 0.500001).astype(np.int64)


def _end_to_end(parts: list[Samples]) -> Floats:
    """What to add to the times of each stretch, to lay all well apart on one axis."""
    count = max(part.stretches.max(initial=0) for part in parts) + 1
    first, last = np.full(count, np.inf), np.full(count, -np.inf)
    for part in parts:
        np.minimum.at(first, part.stretches, part.times)
        np.maximum.at(last, part.stretches, part.times)
    first, last = np.where(first <= last, [first, last], 0)
    return np.asarray(3 * ((last - first).max() or 1) * np.arange(count) - first)


def _shown(times: Floats, kind: Kind | None) -> NDArray[Any] | None:
    if kind != "date":
        return times.round(9) if kind else None
    stamps = (times * 1000).round().astype("datetime64[ms]")
    return stamps if (stamps.astype(int) % 1000).any() else stamps.astype("datetime64[s]")
