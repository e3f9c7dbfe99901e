"""Reads a log's files into sequences of evenly spaced rows, and says what it left out."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.logs import numbers, tables, times
from simple_rl.logs.settings import Log, matching
from simple_rl.logs.tables import ROW, SPILLED

log = logging.getLogger(__name__)
# In periods. A row that comes sooner is left out; a later one follows a gap.
EARLY, LATE = 0.3, 1.6
SHOWN = 8  # Runs of row numbers in a message.

Places = NDArray[np.int64]


@dataclass
class Record:
    """One file's rows, in its own order."""

    path: Path
    rows: Places  # As its owner counts them.
    values: dict[str, NDArray[np.float32]]  # NaN for a bad reading.
    times: NDArray[np.float64] | None = None
    dated: bool = False  # Whether the times are seconds, and not numbers in a unit of their own.
    period: float | None = None
    # The places of the rows that are used, in the order of time, and which begin a sequence.
    order: Places = field(default_factory=lambda: np.zeros(0, np.int64))
    begins: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    notes: list[str] = field(default_factory=list)

    def note(self, what: str, rows: Places) -> None:
        if len(rows):
            self.notes.append(f"{what}: {listed(rows)}")

    @property
    def summary(self) -> str:
        count, unit = int(self.begins.sum()), " s" * self.dated
        spacing = f", {self.period:.4g}{unit} apart" if self.period else ""
        used = f"{len(self.order):,} in {count:,} sequence{'s' * (count != 1)}"
        return f"{self.path.name}: read {len(self.rows):,} rows{spacing}, and used {used}"

    def sequences(self) -> list[Places]:
        return np.split(self.order, np.flatnonzero(self.begins)[1:])


def read(settings: Log, asking: bool = False) -> list[Record]:
    """In a log that is `asking` what would happen, empty readings are no fault."""
    paths = [path for name in settings.files for path in _found(name)]
    tables.check_bytes(sum(path.stat().st_size for path in paths))
    records: list[Record] = []
    for path in dict.fromkeys(paths):
        try:
            records.append(_record(path, settings, records, asking))
        except (UsageError, pl.exceptions.PolarsError, OSError) as error:
            raise UsageError(f"cannot use {path}: {error}".splitlines()[0]) from error
    periods = [each for each in records if each.period]
    for each in periods:
        check_period(each, periods[0].period, f"those of {periods[0].path}")
    for each in records:
        log.info("%s", "\n  ".join([each.summary, *each.notes]))
    return records


def check_period(record: Record, period: float | None, whose: str) -> None:
    if period and record.period and not 0.9 < record.period / period < 1.1:
        raise UsageError(
            f"the rows of {record.path} are {record.period:g} apart in time, and {whose} "
            f"{period:g}; a model knows one spacing, so export them alike"
        )


def listed(rows: Places) -> str:
    ordered = np.unique(rows)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1)[:SHOWN] + 1)
    shown = [f"{x[0]}" if len(x) == 1 else f"{x[0]} to {x[-1]}" for x in runs[:SHOWN]]
    more = f" and {len(runs[SHOWN]):,} more" if len(runs) > SHOWN else ""
    return f"row{'s' * (len(ordered) > 1)} {', '.join(shown)}{more}"


def _found(name: str) -> list[Path]:
    found = matching(name)
    if not found or not all(each.is_file() for each in found):
        raise UsageError(f"there is no file {name}")
    return found


def _record(path: Path, settings: Log, earlier: list[Record], asking: bool) -> Record:
    frame, names = tables.read(path, settings)
    numeric = [names[name] for name in [*settings.numbers, *settings.times[:1]]]
    texts = [names[name] for name in [*settings.times, settings.episode] if name]
    parsed = numbers.spelled(frame, list(dict.fromkeys(numeric)), settings.decimal)
    filled = pl.any_horizontal(
        pl.col(x).cast(pl.String).str.contains(r"\S").fill_null(False) for x in names.values()
    )
    selected = [*parsed, *(pl.col(x).alias(f"{x} as it is") for x in dict.fromkeys(texts))]
    table = frame.filter(filled).select(ROW, SPILLED, *selected).collect(engine="streaming")
    del frame
    if not len(table):
        raise UsageError("it has no rows below its header")

    record = Record(path, table[ROW].to_numpy().astype(np.int64), {})
    if settings.time:
        cells = [table[f"{names[name]} as it is"] for name in settings.times]
        record.times, record.dated = _times(cells, table[numeric[-1]], record.rows, settings)
    record.values = {x: table[names[x]].cast(pl.Float32).to_numpy() for x in settings.numbers}
    spilled = table[SPILLED].to_numpy()
    if spilled.mean() > 0.5:
        raise UsageError(
            f"there are more cells than names in {listed(record.rows[spilled])}. If those are "
            "decimal commas, save it with semicolons between the cells"
        )
    batches = np.zeros(len(table), np.int64)
    if settings.episode:
        labels = table[f"{names[settings.episode]} as it is"].cast(pl.String).str.strip_chars()
        labels = labels.replace("", None).forward_fill().fill_null("")
        _, firsts, ranks = np.unique(labels.rank("dense").to_numpy(), True, True)
        # Without times, a label that comes back is another batch.
        batches = firsts[ranks] if settings.time else labels.rle_id().to_numpy().astype(np.int64)
    batches = batches[_keep_data(record, spilled)]
    _arrange(record, batches, earlier)
    _check_cells(record, settings, asking)
    return record


def _times(
    cells: list[pl.Series], plain: pl.Series, rows: Places, settings: Log
) -> tuple[NDArray[np.float64], bool]:
    temporal = cells[0].dtype.is_temporal()
    if len(cells) == 1 and not temporal and plain.is_finite().sum() > len(plain) / 2:
        return plain.to_numpy(), False
    joined = cells[0]
    if len(cells) == 2:  # A workbook gives a date its midnight, and a time the first day.
        date, clock = (each.cast(pl.String).str.strip_chars() for each in cells)
        joined = (
            date.str.replace(r" 00:00:00\S*$", "") + " " + clock.str.replace(r"^1[89]\d\d-\S+ ", "")
        )
    found = times.seconds(joined, rows, settings.day_first)
    if (bad := np.flatnonzero(np.isnan(found))).size > len(found) / 2:
        raise UsageError(
            f"in row {rows[bad[-1]]}, {joined[int(bad[-1])]!r:.80} is no time. Write the cells of "
            "Log.time as 2026-03-02 14:05:00 or as numbers, or leave Log.time out"
        )
    return found, True


def _keep_data(record: Record, spilled: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Drops the lines that are no rows of data, such as units and totals. Gives those it kept."""
    record.note("masked, as there are more cells than names", record.rows[spilled])
    values = (
        {name: np.where(spilled, np.float32("nan"), x) for name, x in record.values.items()}
        if spilled.any()
        else record.values
    )
    if record.times is None:
        numbered = np.any([np.isfinite(x) for x in values.values()], axis=0)
        kept = np.maximum.accumulate(numbered) & np.maximum.accumulate(numbered[::-1])[::-1]
        record.note("left out, as there is no number", record.rows[~kept])
        if not kept.any():
            raise UsageError("its columns hold no numbers")
    else:
        kept = np.isfinite(record.times)
        record.note("left out, as there is no time", record.rows[~kept])
        record.times = record.times[kept]
    record.rows = record.rows[kept]
    record.values = values if kept.all() else {name: x[kept] for name, x in values.items()}
    return kept


def _arrange(record: Record, batches: Places, earlier: list[Record]) -> None:
    """Puts the rows in the order of time, without repeats, and finds where sequences begin."""
    order, clock = np.arange(len(batches)), record.times
    if clock is None:
        record.order, record.begins = order, np.diff(batches, prepend=-1) != 0
        return
    if np.sign(np.diff(clock)[np.diff(batches) == 0]).sum() < 0:
        order, batches = order[::-1], -batches
        record.notes.append("the newest row comes first")
    order = order[np.argsort(batches[order], kind="stable")]
    seen = [_hashes(each) for each in earlier if each.dated]
    hashes = _hashes(record)[order]
    repeated = np.isin(hashes, np.concatenate(seen)) if seen else np.zeros(len(order), bool)
    repeated |= (
        ~pl.DataFrame([hashes, batches[order]])
        .select(pl.struct(pl.all()).is_first_distinct())
        .to_series()
        .to_numpy()
    )
    record.note("left out as repeats", record.rows[order[repeated]])
    order = _sorted_if_harmless(order[~repeated], clock, batches)

    steps = _steps(order, clock, batches)
    record.period = float(np.median(steps[steps > 0])) if (steps > 0).any() else None
    early = np.abs(steps) <= EARLY * (record.period or 0)
    if early.mean() > 0.3 if len(order) else False:
        raise UsageError(
            f"rows with other values share a time, as in {listed(record.rows[order[early]])}. If "
            "the seconds were lost in saving, leave Log.time out; if several batches or units "
            "share the file, set Log.episode"
        )
    record.note("left out, as the time has not moved on", record.rows[order[early]])
    order = order[~early]
    steps = _steps(order, clock, batches)
    gaps = (steps < 0) | (steps > LATE * (record.period or 0))
    record.note("a gap or a jump in time comes before", record.rows[order[gaps]])
    record.order, record.begins = order, gaps | np.isnan(steps)


def _hashes(record: Record) -> NDArray[np.uint64]:
    columns: list[Any] = [record.times, *record.values.values()]
    return pl.DataFrame(columns, orient="col").hash_rows().to_numpy()


def _steps(order: Places, clock: NDArray[np.float64], batches: Places) -> NDArray[np.float64]:
    """The time since the row before, and NaN at a batch's first."""
    steps = np.diff(clock[order], prepend=np.nan)
    steps[1:][np.diff(batches[order]) != 0] = np.nan
    return steps


def _sorted_if_harmless(order: Places, clock: NDArray[np.float64], batches: Places) -> Places:
    """Where a clock was put back, as in autumn, sorting would shuffle two stretches together."""
    before = _steps(order, clock, batches)
    if not (before < 0).any():
        return order
    ordered = order[np.lexsort((clock[order], batches[order]))]
    shuffled, close = (before < 0).mean() > 0.2, np.nanmedian(np.abs(before)) * 0.6
    crowded = (_steps(ordered, clock, batches) < close).sum() > (np.abs(before) < close).sum()
    return ordered if shuffled or not crowded else order


def _check_cells(record: Record, settings: Log, asking: bool) -> None:
    """A bad reading is masked. But nothing can be learned across an unknown action."""
    for name, values in record.values.items():
        bad = np.isnan(values[record.order])
        if len(bad) and bad.all():
            raise UsageError(f"the column {name!r} holds no numbers")
        if asking and name in settings.measured:
            continue
        if name in settings.observed:
            record.note(f"masked, as {name!r} is no number", record.rows[record.order[bad]])
        else:
            bad[np.roll(record.begins, -1)] = False  # A last row's action is never used.
            record.note(
                f"a sequence ends, as {name!r} is no number", record.rows[record.order[bad]]
            )
            record.begins[1:] |= bad[:-1]
