"""The named columns of one file, as numbers beside their times."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.logs import headers, numbers, tables
from simple_rl.logs.headers import Places
from simple_rl.logs.numbers import BAD
from simple_rl.logs.settings import Log
from simple_rl.logs.tables import NUMBER, ROW

BAD_QUALITY = r"(?i)^(bad|uncertain|questionable|invalid|fail|fault|err|comm|not|no data|stale)"
# OPC DA's "good" and "local override", each with its limit bits. Elsewhere 0 may mean good.
GOOD_OPC_CODES = [*range(192, 196), *range(216, 220)]
SLACK = 0.05  # An action may pass its bounds by this share of their range, and is then clipped.
SHOWN = 8  # Runs of row numbers in a message.


class Channels(NamedTuple):
    """Columns that share their rows: all those of a wide table, or one tag of a long one."""

    path: Path
    rows: NDArray[np.uint32]
    values: dict[str, NDArray[np.float32]]  # NaN where none was written, and `BAD` if it is so.
    times: pl.Series | None  # As they were written.
    episodes: pl.Series | None

    def note(self, what: str, chosen: NDArray[np.bool_]) -> list[str]:
        return [f"{what}: {_listed(self.rows[chosen])} of {self.path.name}"] if chosen.any() else []


def read(path: Path, log: Log, notes: list[str], seen: set[str]) -> list[Channels]:
    """Adds to the `notes`, and to the names that were `seen`."""
    table = tables.read(path, log)
    places = headers.locate(table.head, Path(path.name.removesuffix(".gz")).stem, log)
    used = [*places.values.values(), *chain(*places.times.values()), places.episode, places.tag]
    used = sorted({*used, *places.flags.values()} - {None})  # type: ignore[type-var]
    if table.count_rows(most := tables.MAX_CELLS // len(used)) > most:
        size = f"over {most:,} rows of {len(used)} columns"
        raise UsageError(f"it has {size}; the limit is {tables.MAX_CELLS:,} cells")
    mark = log.decimal or numbers.decimal_mark(table.head, table.separator)
    width = len(places.header.names)
    seen.update(places.header.names)
    parts, tags, opc = defaultdict(list), dict[str, str](), set[int]()
    for chunk in table.chunks(width + 1):
        texts = (pl.col(str(x)).str.strip_chars().replace("", None) for x in (*used, width))
        exact = pl.selectors.by_name([f"{x}{NUMBER}" for x in used], require_all=False)
        chunk = chunk.filter(pl.col(ROW) > places.header.row).select(ROW, *texts, exact)
        cells = chunk.filter(pl.any_horizontal(pl.col([*map(str, used)]).is_not_null())).collect()
        opc |= {x for x in places.flags.values() if _codes(cells, x).is_in(GOOD_OPC_CODES).any()}
        for names, rows in _by_tag(cells, places, tags, seen):
            parts[names].append(_parsed(rows, names, places, mark, log))
    if not parts:
        raise headers.missing(log.channels[0], seen)
    coded = {name for name, place in places.values.items() if places.flags.get(place) in opc}
    return [_checked(path, pl.concat(parts.pop(x)), x, coded, log, notes) for x in list(parts)]


def _listed(rows: NDArray[Any]) -> str:
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1)[:SHOWN] + 1)
    shown = [f"{x[0]}" if len(x) == 1 else f"{x[0]} to {x[-1]}" for x in runs[:SHOWN]]
    more = f" and {len(runs[SHOWN]):,} more" if len(runs) > SHOWN else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(shown)}{more}"


def _by_tag(
    cells: pl.DataFrame, places: Places, tags: dict[str, str], seen: set[str]
) -> Iterator[tuple[tuple[str, ...], pl.DataFrame]]:
    """`tags` keeps the one that each name has matched so far."""
    if places.tag is None:
        for times in dict.fromkeys(places.times.values()):
            yield tuple(name for name in places.values if places.times[name] == times), cells
        return
    column = cells[str(places.tag)]
    present = sorted({*column.drop_nulls().unique(), *tags.values()})
    seen.update(present)
    for name in places.values:
        if (at := headers.find(present, name)) is not None:
            if tags.setdefault(name, present[at]) != present[at]:
                raise UsageError(f"{name!r} could be {tags[name]!r} and {present[at]!r}")
            yield (name,), cells.filter(column == present[at])


def _parsed(
    cells: pl.DataFrame, names: tuple[str, ...], places: Places, mark: str, log: Log
) -> pl.DataFrame:
    spilled = cells[str(len(places.header.names))].is_not_null()
    found = {ROW: cells[ROW], "spilled": spilled}
    for number, name in enumerate(names):
        place = places.values[name]
        text, exact = cells[str(place)], cells.get_column(f"{place}{NUMBER}", default=None)
        if name in log.where:
            values = _equals(text, log.where[name])
        elif exact is None:
            values = numbers.parse(text, mark, bool(log.decimal))
        else:
            rest = numbers.parse(text.set(exact.is_not_null(), None), mark, bool(log.decimal))
            values = np.where(exact.is_null(), rest, exact.fill_nan(BAD))
        if place in places.flags:
            flags = places.flags[place]
            is_bad = cells[str(flags)].str.contains(BAD_QUALITY).fill_null(False)
            values = np.where(is_bad, BAD, values)
            found[f"low {number}"] = (_codes(cells, flags) < GOOD_OPC_CODES[0]).fill_null(False)
        found[f"value {number}"] = pl.Series(np.where(spilled, BAD, values), dtype=pl.Float32)
    # As categories, a long table's times take little room. A workbook gives a date its midnight,
    # and a time of day its first date.
    if times := places.times[names[0]]:
        time = pl.concat_str(pl.col([*map(str, times)]), separator=" ")
        time = time.str.replace(r" 00:00:00\S* (1[89]\d\d-\S+ )?", " ") if times[1:] else time
        found["time"] = cells.select(time.cast(pl.Categorical)).to_series()
    if places.episode is not None:
        found["episode"] = cells[str(places.episode)].cast(pl.Categorical)
    return pl.DataFrame(found)


def _equals(text: pl.Series, wanted: str | float) -> NDArray[np.float64]:
    if isinstance(wanted, str):
        return (text.str.to_lowercase() == wanted.lower()).cast(pl.Float64).to_numpy()
    values = numbers.parse(text, ".", True)
    return np.where(np.isnan(values), np.nan, values == wanted)


def _codes(cells: pl.DataFrame, place: int) -> pl.Series:
    return cells[str(place)].cast(pl.Float64, strict=False).cast(pl.Int64, strict=False)


def _checked(
    path: Path,
    frame: pl.DataFrame,
    names: tuple[str, ...],
    coded: set[str],
    log: Log,
    notes: list[str],
) -> Channels:
    """With failed sensors marked, and actions within their bounds. The quality of those that are
    `coded` is an OPC code, which only the whole file can tell.
    """
    labels = (frame.get_column(x, default=None) for x in ("time", "episode"))
    found, spilled = Channels(path, frame[ROW].to_numpy(), {}, *labels), frame["spilled"].to_numpy()
    if spilled.sum() > len(spilled) / 2:
        raise UsageError(
            f"there are more cells than names in {_listed(found.rows[spilled])}. If those are "
            "decimal commas, save it with semicolons between the cells"
        )
    notes += found.note("masked, as there are more cells than names", spilled)
    for number, name in enumerate(names):
        values = frame.drop_in_place(f"value {number}").to_numpy(writable=True)
        values[values == -BAD] = BAD
        if name in coded:
            values[frame[f"low {number}"].to_numpy()] = BAD
        notes += found.note(f"masked, as {name!r} is bad or no number", (values == BAD) & ~spilled)
        if valid := log.valid.get(name):
            failed = np.isfinite(values) & (values != values.clip(*np.array(valid, "f")))
        else:
            failed = numbers.sentinels(values)
        notes += found.note(f"masked, as the sensor {name!r} has failed", failed)
        values[failed] = BAD
        if bounds := log.bounds.get(name):
            within = np.where(np.isfinite(values), values.clip(*np.array(bounds, "f")), values)
            beyond = ~np.isclose(within, values, 0, SLACK * np.ptp(bounds), equal_nan=True)
            if beyond.any():
                raise UsageError(
                    f"in row {found.rows[beyond][0]}, {name!r} is {values[beyond][0]:g}, outside "
                    f"the bounds {bounds} that Log.actions gives it"
                )
            values = within
        found.values[name] = values
    return found
