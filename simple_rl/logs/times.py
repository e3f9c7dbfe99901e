"""Cells as times. What is no time becomes NaN."""

import re
from datetime import datetime
from typing import Literal

import numpy as np
import polars as pl
from dateutil import parser
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.logs import headers, numbers

DAY, EPOCH = 86_400, datetime(1970, 1, 1)
COMPACT = r"^((?:19|20)\d\d)([01]\d)([0-3]\d)(?:[T_ ]?(\d\d)(\d\d)(\d\d)?Z?)?$"
# A zone's name is ignored, so summer time shows as a gap or as a clock put back.
CLOCK = (
    r"(?i)^(?<date>.*?)[T_,\s]*(?<hour>\d+):(?<minute>\d\d)(?::(?<second>\d\d(?:[.,]\d+)?))?\s*"
    r"(?<half>[ap]m)?\s*[a-z]{0,5}(?:(?<ahead>[-+]\d\d):?(?<more>\d\d)?)?$"
)
DAY_AND_MONTH = r"(?<![\d/.-])(\d\d?)([-/. ])(\d\d?)[-/. ]\d\d"

# Seconds since 1970, seconds since midnight, or numbers in a unit of their own.
Kind = Literal["date", "clock", "number"]


def parse(cells: pl.Series, day_first: bool | None) -> tuple[NDArray[np.float64], Kind]:
    """Each date is parsed once, by dateutil, and the times of day all together."""
    if cells.str.contains(COMPACT).sum() > 0.9 * len(cells):
        cells = cells.str.replace(COMPACT, "${1}-${2}-${3} ${4}:${5}:${6}").str.strip_chars(" :")
    if cells.str.contains(rf"{headers.CLOCK}|{headers.DATE}").sum() <= len(cells) / 2:
        values = numbers.parse(cells.str.replace(r"^(\d+),(\d+)$", "${1}.${2}"), ".", True)
        return np.where(values == numbers.BAD, np.nan, values), "number"
    parts = cells.str.extract_groups(CLOCK).struct.unnest()
    hour, minute, second, ahead, more = (
        pl.col(name).str.replace(",", ".").cast(pl.Float64)
        for name in ("hour", "minute", "second", "ahead", "more")
    )
    half = pl.col("half").str.to_lowercase()
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm"))
    zone = (60 * ahead + ahead.sign() * more.fill_null(0)).fill_null(0)
    clock = parts.select(60 * (60 * hour + minute - zone) + second.fill_null(0)).to_series()
    dates = parts["date"].fill_null(cells)
    if (dates == "").sum() > len(cells) / 2:
        return clock.to_numpy(), "clock"
    distinct = [x for x in dates.unique().drop_nulls().sort() if re.search(headers.DATE, x)]
    day_first = _day_is_first(distinct) if day_first is None else day_first
    midnights = {date: _midnight(date, day_first) for date in distinct}
    days = dates.replace_strict(midnights, default=None, return_dtype=pl.Float64)
    return (days + clock.fill_null(0)).to_numpy(), "date"


def _midnight(date: str, day_first: bool) -> float | None:
    try:
        found: datetime = parser.parse(date, dayfirst=day_first and not re.match(r"\D*\d{4}", date))
    except (ValueError, OverflowError):
        return None
    return (found.replace(tzinfo=None) - EPOCH).total_seconds()


def _day_is_first(dates: list[str]) -> bool:
    """No one who writes dots puts the month first. Within one day the order changes nothing."""
    found = [match for date in dates if (match := re.search(DAY_AND_MONTH, date))]
    days = sum((int(x[1]) > 12 or x[2] == ".") - (int(x[3]) > 12) for x in found)
    if not days and len({x[0] for x in found}) > 1:
        raise UsageError(
            f"{found[0].string!r} may have the day or the month first; "
            "set Log.day_first to True or False"
        )
    return days > 0
