"""A log's rows as they were written, and how they are put in the order of time."""

from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from simple_rl.logs.channels import Channels


class Samples(NamedTuple):
    """Of columns that share their times. Those only grow within a stretch, such as a batch."""

    times: NDArray[Any]
    stretches: NDArray[np.int32]
    values: dict[str, NDArray[np.float32]]  # As in `Channels`.

    def at(self, rows: Any) -> Self:
        values = {name: x[rows] for name, x in self.values.items()}
        return type(self)(self.times[rows], self.stretches[rows], values)

    @classmethod
    def stacked(cls, parts: list[Self]) -> Self:
        if not parts[1:]:
            return parts[0]
        values = {x: np.concatenate([each.values[x] for each in parts]) for x in parts[0].values}
        times, stretches = (np.concatenate([each[n] for each in parts]) for n in range(2))
        return cls(times, stretches, values)


def of_file(
    part: Channels, clock: Any, file: int, batches: dict[Any, int], notes: list[str]
) -> Samples:
    """Without the lines that are no rows of data, such as units and totals, and oldest first."""
    batch = np.full(len(part.rows), batches.setdefault(file, len(batches)), np.int32)
    if part.episodes is not None:
        labels = part.episodes.cast(pl.String).forward_fill().fill_null("")
        labels = labels.rle_id() if clock is None else labels  # One that comes back is another.
        distinct = labels.unique(maintain_order=True)
        numbers = {label: batches.setdefault((file, label), len(batches)) for label in distinct}
        batch = labels.replace_strict(numbers, return_dtype=pl.Int32).to_numpy()
    if clock is None:
        numbered = np.any([np.isfinite(x) for x in part.values.values()], axis=0)
        kept = np.maximum.accumulate(numbered) & np.maximum.accumulate(numbered[::-1])[::-1]
        notes += part.note("left out, as there is no number", ~kept)
        clock = np.arange(len(kept), dtype=float)
    else:
        notes += part.note("left out, as there is no time", ~(kept := np.isfinite(clock)))
    found = Samples(clock, batch, part.values).at(slice(None) if kept.all() else kept)
    if np.nansum(np.sign(_steps(found))) < 0:
        notes.append(f"the newest row comes first in {part.path.name}")
        return found.at(slice(None, None, -1))
    return found


def in_order(files: list[Samples], notes: list[str]) -> Samples:
    """Without repeats, and sorted, unless that would shuffle two stretches of time together."""
    files = sorted(files, key=lambda x: (x.stretches[:1].tolist(), x.times[:1].tolist()))
    found = Samples.stacked(files)
    if (np.diff(found.stretches) < 0).any():
        found = found.at(np.argsort(found.stretches, kind="stable"))
    if not (_steps(found) <= 0).any():
        return found
    rows = pl.DataFrame([found.times, found.stretches, *found.values.values()], orient="col")
    new = rows.hash_rows().is_first_distinct().to_numpy()
    notes += [f"rows left out, as they repeat others: {(~new).sum():,}"] * (not new.all())
    found = found.at(new)
    ordered, before = found.at(np.lexsort((found.times, found.stretches))), np.abs(_steps(found))
    close = 0.6 * np.median(np.nan_to_num(before))
    crowded = (_steps(ordered) < close).sum() > (before < close).sum()
    return ordered if (_steps(found) < 0).mean() > 0.2 or not crowded else found


def _steps(samples: Samples) -> NDArray[np.float64]:
    """The time since the row before, and NaN at the first of a stretch."""
    steps = np.diff(samples.times, prepend=np.nan)
    steps[1:][np.diff(samples.stretches) != 0] = np.nan
    return steps


def shares_times(samples: Samples) -> bool:
    return bool((_steps(samples) == 0).sum() > 0.3 * len(samples.times))


def in_stretches(samples: Samples) -> Samples:
    """A new one begins where the clock was put back."""
    return samples._replace(stretches=np.cumsum(~(_steps(samples) >= 0), dtype=np.int32) - 1)


def joinable(stacked: list[Samples], notes: list[str]) -> list[Samples]:
    """Where a clock was put back, as in autumn, the times that came twice cannot be matched."""
    twice = {(x.times[n], x.times[n - 1]) for x in stacked for n in np.flatnonzero(_steps(x) < 0)}
    notes += ["left out: the times that came twice, as a clock was put back"] * bool(twice)
    for first, last in twice:
        stacked = [x.at((x.times < first) | (x.times > last)) for x in stacked]
    return stacked
