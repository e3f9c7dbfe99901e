"""Reads a log's files: stacks those with the same columns, and puts their rows in order."""

import csv
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fastexcel
import numpy as np
import polars as pl
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.logs import channels, excitation, grid, headers, tables, times
from simple_rl.logs.channels import Channels
from simple_rl.logs.grid import Record, Samples
from simple_rl.logs.settings import Log, matching

UNREADABLE = (
    *(UsageError, OSError, EOFError, LookupError, csv.Error, zlib.error, zipfile.BadZipFile),
    *(pl.exceptions.PolarsError, fastexcel.FastExcelError),
)


def read(log: Log, asking: bool = False) -> Record:
    """In a log that is `asking` what would happen, empty readings are no fault."""
    paths = dict.fromkeys(path for name in log.files for path in _found(name))
    tables.check_bytes(sum(path.stat().st_size for path in paths))
    notes, seen, groups = list[str](), set[str](), defaultdict(list)
    name = f"{next(iter(paths)).name}{f' and {len(paths) - 1} more' * (len(paths) > 1)}"
    try:
        for culprit in paths:
            for each in channels.read(culprit, log, notes, seen):
                groups[frozenset(each.values)].append(each)
        culprit = Path(name)
        _check_columns(groups, log, seen)
        record = _record(list(groups.values()), log, notes, asking)
    except UNREADABLE as error:
        raise UsageError(f"cannot use {culprit}: {error}".splitlines()[0]) from error
    record.notes[0] = f"{name}: {record.notes[0]}"
    return record


def _found(name: str) -> list[Path]:
    found = matching(name)
    if not found or not all(each.is_file() for each in found):
        raise UsageError(f"there is no file {name}")
    return found


def _check_columns(groups: dict[frozenset[str], list[Channels]], log: Log, seen: set[str]) -> None:
    for name in log.channels:
        having = [names for names in groups if name in names]
        if not having:
            raise headers.missing(name, seen)
        if having[1:]:
            few, many = sorted(having, key=len)[:2]
            lacking, whole = (groups[x][0].path.name for x in (few, many))
            raise UsageError(f"{lacking} has no column {min(many - few)!r}, which {whole} has")
        if not any(np.isfinite(each.values[name]).any() for each in groups[having[0]]):
            raise UsageError(f"the column {name!r} holds no numbers")


def _record(groups: list[list[Channels]], log: Log, notes: list[str], asking: bool) -> Record:
    parts = [each for group in groups for each in group]
    clocks, kind = _clocks(parts, log)
    if groups[1:] and not kind:
        raise UsageError("files with different columns are joined on time: set Log.time")
    batches: dict[Any, int] = {}
    stacked = []
    for group in groups:
        files = [
            _samples(each, next(clocks), number * (kind != "date"), batches, notes)
            for number, each in enumerate(group)
        ]
        if not (log.times or groups[1:]) and any(map(_shares_times, files)):
            kind = None  # The dates that we found have given the direction, but are too coarse.
            files = [
                Samples(np.arange(len(x.times)), x.stretches + number * len(batches), x.values)
                for number, x in enumerate(files)
            ]
        stacked.append(_in_order(files, notes))
    if not log.period and any(map(_shares_times, stacked)):
        raise UsageError(
            "many rows with other values share a time. If the seconds were lost in saving, leave "
            "Log.time out; if several batches or units share the file, set Log.episode"
        )
    joined = _joinable(stacked, notes) if groups[1:] else [_in_stretches(stacked[0])]
    record = excitation.aligned(grid.resampled(joined, log, kind, notes, asking), log)
    rows = sum(len(each.rows) for each in parts)
    record.notes.insert(0, f"read {rows:,} rows, and used {record.summary}")
    return record


def _clocks(
    parts: list[Channels], log: Log
) -> tuple[Iterator[NDArray[np.float64] | None], times.Kind | None]:
    """All files are read together, since one may show the order of day and month for another."""
    written = [each.times for each in parts if each.times is not None]
    if len(written) < len(parts):
        return (None for _ in parts), None
    distinct = pl.Series(dtype=pl.Categorical)
    for each in written:
        distinct = pl.concat([distinct, each.rename("")]).unique().drop_nulls()
    seconds, kind = times.parse(distinct.cast(pl.String), log.day_first)
    if np.isfinite(seconds).sum() <= len(seconds) / 2:
        raise UsageError(
            f"{distinct.filter(np.isnan(seconds)).first()!r:.80} is no time. Write the cells of "
            "Log.time as 2026-03-02 14:05:00 or as numbers, or leave Log.time out"
        )
    codes = distinct.to_physical().to_numpy()
    table = np.full(codes.max() + 2, np.nan)
    table[codes] = seconds

    def clock(cells: pl.Series) -> NDArray[np.float64]:
        found: NDArray[np.float64] = table[cells.to_physical().fill_null(len(table) - 1).to_numpy()]
        known = np.isfinite(found)
        if kind == "clock" and found[known].max(initial=0) < times.DAY:
            found[known] = np.unwrap(found[known], period=times.DAY)
        return found

    return map(clock, written), kind


def _samples(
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


def _in_order(files: list[Samples], notes: list[str]) -> Samples:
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


def _shares_times(samples: Samples) -> bool:
    return bool((_steps(samples) == 0).sum() > 0.3 * len(samples.times))


def _in_stretches(samples: Samples) -> Samples:
    """A new one begins where the clock was put back."""
    return samples._replace(stretches=np.cumsum(~(_steps(samples) >= 0), dtype=np.int32) - 1)


def _joinable(stacked: list[Samples], notes: list[str]) -> list[Samples]:
    """Where a clock was put back, as in autumn, the times that came twice cannot be matched."""
    twice = {(x.times[n], x.times[n - 1]) for x in stacked for n in np.flatnonzero(_steps(x) < 0)}
    notes += ["left out: the times that came twice, as a clock was put back"] * bool(twice)
    for first, last in twice:
        stacked = [x.at((x.times < first) | (x.times > last)) for x in stacked]
    return stacked
