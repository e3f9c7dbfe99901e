"""Cells as numbers. An empty one becomes NaN, and one that is no number `BAD`."""

import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.spaces.fields import LARGEST

BAD = np.inf
STATES = {
    **dict.fromkeys(("true", "on", "open", "opened", "yes", "running"), "1"),
    **dict.fromkeys(("false", "off", "closed", "no", "stopped"), "0"),
}
WITH_UNIT = r"^([-+]?[.,]?\d[\d.,]*(?:e[-+]?\d+)?)\s*([%°\p{L}].*)?$"
# What loggers write for a failed sensor, with either sign.
SENTINELS = np.array(
    [*(10**n - 1 for n in range(3, 8)), 999.9, 999.99, 9999.9, 32767, 32768, 65535, 2**31, 2**32],
    "f",
)


def decimal_mark(head: list[list[str]], separator: str) -> str:
    """That of a file. Only beside semicolons does 1,250 speak for the comma."""
    cells = [cell for row in head for cell in row]

    def count(mark: str, other: str) -> int:
        sure = [x for x in cells if re.match(rf"\s*[-+]?[\d{other}]+[{mark}]\d+(?![\d.,])", x)]
        return sum(mark + separator == ",;" or not re.match(_either(mark), x) for x in sure)

    return "," if count(",", ".") > count(".", ",") + 2 else "."


def parse(cells: pl.Series, mark: str, is_stated: bool) -> NDArray[np.float64]:
    """`mark` is the file's decimal mark, which the user may have stated."""
    pointed = (
        cells.str.replace(".", "?", literal=True).str.replace(",", ".") if mark == "," else cells
    )
    values = pointed.cast(pl.Float64, strict=False)
    odd = cells.filter(values.is_null()).str.contains(rf"(?i)\d|^({'|'.join(STATES)})$")
    if odd.any() or _has_hundreds(cells, values):
        values = _spelled_out(cells, mark, is_stated)
    found = values.to_numpy()
    return np.where(np.abs(found) < LARGEST, found, np.where(cells.is_null(), np.nan, BAD))


def sentinels(values: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Those that lie further from the column's other values than these are spread."""
    suspect = np.isin(np.abs(values), SENTINELS) | (np.abs(values) > 1e29)
    rest = values[~suspect & np.isfinite(values)]
    low, high = (rest.min(), rest.max()) if len(rest) else (-np.inf, np.inf)
    return suspect & np.isfinite(values) & ((values < 2 * low - high) | (values > 2 * high - low))


def _either(mark: str) -> str:
    """Such as 1.250, whose mark may be a decimal one or lie between thousands."""
    return rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$"


def _has_hundreds(cells: pl.Series, values: pl.Series) -> bool:
    """Such as 970, beside which 1.010 looks like a thousand and ten."""
    whole = values.abs().is_between(100, 999) & (values == values.floor())
    return cells.filter(whole).unique().str.contains(r"^-?\d+$").sum() > 1


def _spelled_out(cells: pl.Series, usual: str, is_stated: bool) -> pl.Series:
    text = cells.str.to_lowercase().replace(STATES).str.replace("\u2212", "-")
    text = text.str.replace_all("['\u2019 \u00a0\u202f](\\d{3})", "${1}")
    text, unit = text.str.extract_groups(WITH_UNIT).struct.unnest()
    # A cell with another unit than its column's is no reading, or would be one on another scale.
    unit = unit.fill_null("")
    text = text.set(unit != (unit.filter(text.is_not_null()).mode().min() or ""), None)
    hundreds = _has_hundreds(text, text.cast(pl.Float64, strict=False))
    for mark, other in ".,", ",.":
        either = text.str.contains(_either(mark)).fill_null(False)
        grouped = text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{other}]\d*)?$")
        decimal = text.str.contains(mark, literal=True) & ~grouped
        thousands = (hundreds or (grouped & ~either).any()) and not decimal.any()
        if is_stated:
            thousands = mark != usual
        elif either.any() and thousands == (mark == usual):
            if either.sum() > len(text) / 100:
                raise UsageError(
                    f"{cells.filter(either)[0]!r} may have a decimal mark or one between "
                    "thousands; set Log.decimal to ',' or '.'"
                )
            text = text.set(either, None)
        plain = text.str.replace_all(mark, "", literal=True)
        text = plain.zip_with((grouped & (~either | thousands)).fill_null(False), text)
    return text.str.replace(",", ".").cast(pl.Float64, strict=False)
