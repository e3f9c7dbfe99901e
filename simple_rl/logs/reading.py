"""Reads a log's files: stacks those with the same columns, and joins the others on time."""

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
from simple_rl.logs import channels, excitation, grid, headers, samples, tables, times
from simple_rl.logs.channels import Channels
from simple_rl.logs.grid import Record
from simple_rl.logs.samples import Samples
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
            samples.of_file(each, next(clocks), number * (kind != "date"), batches, notes)
            for number, each in enumerate(group)
        ]
        if not (log.times or groups[1:]) and any(map(samples.shares_times, files)):
            kind = None  # The dates that we found have given the direction, but are too coarse.
            files = [
                Samples(np.arange(len(x.times)), x.stretches + number * len(batches), x.values)
                for number, x in enumerate(files)
            ]
        stacked.append(samples.in_order(files, notes))
    if not log.period and any(map(samples.shares_times, stacked)):
        raise UsageError(
            "many rows with other values share a time. If the seconds were lost in saving, leave "
            "Log.time out; if several batches or units share the file, set Log.episode"
        )
    joined = samples.joinable(stacked, notes) if groups[1:] else [samples.in_stretches(stacked[0])]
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
