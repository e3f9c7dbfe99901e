"""Cells as times, in seconds. What is no time becomes NaN."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError

SAMPLE = 200  # Cells that are tried with each spelling.
DAY = 86_400
YEARS = ("%Y", "%y")
# `_tidied` has made dashes of the marks within a date.
PLAIN_DATES = [
    *("%Y-%m-%d", "%Y%m%d"),
    *(f"{x}-{year}" for x in ("%d-%b", "%d-%B", "%b-%d", "%B-%d") for year in YEARS),
]
DAY_FIRST, MONTH_FIRST = ([f"{x}-{year}" for year in YEARS] for x in ("%d-%m", "%m-%d"))
CLOCKS = [
    "%H:%M:%S%.f",
    "%H:%M",
    "%I:%M:%S%.f %p",
    "%I:%M %p",
    "%H:%M:%S%.f%#z",
    "%H:%M%#z",
    "%H%M%S",
]

Seconds = NDArray[np.float64]


def seconds(cells: pl.Series, rows: NDArray[np.int64], day_first: bool | None) -> Seconds:
    """Since 1970 for dates, and since the first midnight for times of day."""
    if cells.dtype == pl.Duration:
        return np.asarray(cells.dt.total_microseconds().to_numpy() / 1e6)
    if cells.dtype in (pl.Datetime, pl.Date):
        return np.asarray(cells.dt.epoch("us").to_numpy() / 1e6)
    text = cells.cast(pl.String).str.strip_chars(' \t\u00a0"')
    clock = text.str.extract_groups(r"(?i)^(\d+):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([ap]m)?$")
    if clock.struct[0].count() > text.count() / 2:
        return _of_day(clock)
    # No one who writes dates with dots puts the month first.
    dotted = bool(text.head(SAMPLE).str.contains(r"^\d+\.\d+\.\d").any())
    tidied = _tidied(text)
    if day_first is not None or dotted:
        return _parsed(tidied, [*PLAIN_DATES, *(MONTH_FIRST if day_first is False else DAY_FIRST)])
    plain = _parsed(tidied, PLAIN_DATES)
    first, second = (np.fmax(plain, _parsed(tidied, each)) for each in (DAY_FIRST, MONTH_FIRST))
    counts = [np.isfinite(each).sum() for each in (first, second)]
    if counts[0] != counts[1]:
        return first if counts[0] > counts[1] else second
    # Within one day, the order changes nothing that we use.
    shifts = (first - second)[np.isfinite(first - second)]
    if len(shifts) and np.ptp(shifts) > 0.5:
        at = int(np.flatnonzero(np.abs(first - second) > 0)[0])
        raise UsageError(
            f"in row {rows[at]}, {text[at]!r} may have the day or the month first; "
            "set Log.day_first to True or False"
        )
    return first


def _tidied(text: pl.Series) -> pl.Series:
    weekday, word = r"^(?:[A-Za-z]{3,9},? )??", "[A-Za-z]{3,9}"
    date = weekday + rf"(\d{{1,4}}|{word})[-/. ]+(\d{{1,2}}|{word})[-/., ]+(\d{{1,4}})"
    dashed = text.str.replace_all(r"\s+", " ").str.replace(
        date + r"(?:[T_, ]+|$)", "${1}-${2}-${3} "
    )
    zoned = dashed.str.replace(r" ?(Z|UTC|GMT)$", "+00:00").str.replace(
        r"(:\d+) ([-+]\d)", "${1}${2}"
    )
    fractions = zoned.str.replace(r"(:\d\d),(\d)", "${1}.${2}").str.replace(r"^(\d{8})T", "${1} ")
    return fractions.str.replace(r"(?i)(\d)([ap]m)$", "${1} ${2}").str.replace(
        r"^(\S+) ?$", "${1} 00:00"
    )


def _parsed(text: pl.Series, dates: list[str]) -> Seconds:
    """A column may mix spellings, as where a spreadsheet leaves out the seconds or midnight."""
    found = np.full(len(text), np.nan)
    spellings = [f"{date} {clock}" for date in dates for clock in CLOCKS]
    for _ in range(4):
        left = np.flatnonzero(np.isnan(found) & text.is_not_null().to_numpy())
        sample = text.gather(left[:: len(left) // SAMPLE + 1])
        counts = {x: np.isfinite(_as(sample, x)).sum() for x in spellings if len(sample)}
        if not any(counts.values()):
            break
        found[left] = _as(text.gather(left), max(counts, key=counts.__getitem__))
    return found


def _as(text: pl.Series, spelling: str) -> Seconds:
    # Or "%Y" would take the 26 of a short year, and even a day, for the year 26.
    year = r"^\d{4}" if spelling.startswith("%Y") else r"^\S+-\d{4} " if "%Y" in spelling else ""
    fitting = pl.when(pl.first().str.contains(year)).then(pl.first())
    parsed = fitting.str.to_datetime(spelling, time_unit="us", strict=False).dt.epoch("us")
    return np.asarray(text.to_frame().select(parsed).to_series().to_numpy() / 1e6)


def _of_day(clock: pl.Series) -> Seconds:
    hours, minutes, rest, half = (clock.struct[n] for n in range(4))
    hour = hours.cast(pl.Float64).to_numpy()
    afternoon = (half.str.to_lowercase() == "pm").fill_null(False).to_numpy()
    hour = np.where(half.is_null().to_numpy(), hour, hour % 12 + 12 * afternoon)
    second = rest.str.replace(",", ".").cast(pl.Float64).fill_null(0).to_numpy()
    found = 3600 * hour + 60 * minutes.cast(pl.Float64).to_numpy() + second
    known = np.isfinite(found)
    if found[known].max() < DAY:
        found[known] = np.unwrap(found[known], period=DAY)
    return np.asarray(found)
