"""Cells as numbers, however they are spelled. What is no number becomes NaN."""

import polars as pl

from simple_rl.core.errors import UsageError
from simple_rl.logs.tables import ROW
from simple_rl.spaces.fields import LARGEST

EXPONENT = r"([eE][-+]?\d+)?$"
GROUPING = "['\u2019 \u00a0\u202f]"  # Between thousands, and never a decimal mark.
BOOLEANS = {"true": "1", "false": "0", "on": "1", "off": "0"}


def spelled(frame: pl.LazyFrame, columns: list[str], decimal: str | None) -> list[pl.Expr]:
    """An expression for each column. Most hold plain numbers, and are spared the slow way."""
    schema = frame.collect_schema()
    texts = [
        name for name in columns if not (schema[name].is_numeric() or schema[name] == pl.Boolean)
    ]
    unusual = texts
    if texts and decimal != ",":
        odd = frame.select(_is_unusual(pl.col(name).cast(pl.String)).any() for name in texts)
        unusual = [
            x for x, found in odd.collect(engine="streaming").row(0, named=True).items() if found
        ]
    marks = _marks(frame, texts, unusual, decimal) if unusual else {}

    def number(name: str) -> pl.Expr:
        cell = _rewritten(_tidied(name), marks[name]) if name in marks else pl.col(name)
        value = (cell.cast(pl.String) if name in texts else cell).cast(pl.Float64, strict=False)
        return pl.when(value.abs() < LARGEST).then(value).otherwise(float("nan")).alias(name)

    return [number(name) for name in columns]


def _is_unusual(cell: pl.Expr) -> pl.Expr:
    failed = cell.filter(cell.cast(pl.Float64, strict=False).is_null())
    failed = failed.filter(~failed.str.contains(r":|\d[-/]\d"))  # A time is no number at all.
    return failed.str.contains(rf"(?i)^[^a-df-z#]*\d[^a-df-z]*$|^\s*({'|'.join(BOOLEANS)})\s*$")


def _tidied(name: str) -> pl.Expr:
    cell = (
        pl.col(name).cast(pl.String).str.strip_chars(' \t\u00a0\u202f"%').str.replace("\u2212", "-")
    )
    return (
        cell.str.to_lowercase()
        .replace(BOOLEANS)
        .str.replace_all(rf"(\d){GROUPING}(\d\d\d)", "${1}${2}")
        .str.replace_all(rf"(\d){GROUPING}(\d\d\d)", "${1}${2}")
    )


def _fits(cell: pl.Expr, mark: str) -> pl.Expr:
    other = "." if mark == "," else ","
    whole = rf"([1-9]\d{{0,2}}([{other}]\d{{3}})+|\d*)"
    return cell.str.contains(rf"^[-+]?{whole}([{mark}]\d*)?{EXPONENT}")


def _rewritten(cell: pl.Expr, mark: str) -> pl.Expr:
    plain = cell.str.replace_all("." if mark == "," else ",", "", literal=True).str.replace(
        ",", "."
    )
    return pl.when(_fits(cell, mark)).then(plain)


def _marks(
    frame: pl.LazyFrame, texts: list[str], unusual: list[str], decimal: str | None
) -> dict[str, str]:
    """Each unusual column's decimal mark: by its own cells, or else by those of the others."""
    if decimal:
        return dict.fromkeys(unusual, decimal)

    def counts(name: str) -> list[pl.Expr]:
        cell = pl.col(name) if name not in unusual else _tidied(name)
        point, comma = _fits(cell.cast(pl.String), "."), _fits(cell.cast(pl.String), ",")
        either = point & comma & cell.cast(pl.String).str.contains("[.,]")
        return [
            (point & ~comma).sum().alias(f"{name}."),
            (comma & ~point).sum().alias(f"{name},"),
            pl.when(either).then(pl.col(ROW)).min().alias(f"{name}?"),
        ]

    found = (
        frame.select(x for name in texts for x in counts(name))
        .collect(engine="streaming")
        .row(0, named=True)
    )
    used = [mark for mark in ".," if any(found[name + mark] for name in texts)]
    marks = {}
    for name in texts:
        own = [mark for mark in ".," if found[name + mark]]
        choices = own or used
        if name not in unusual and (own or found[f"{name}?"] is None or "," not in used):
            continue
        if len(own) == 2:  # Files were joined, or a few cells were typed in.
            marks[name] = max(own, key=lambda mark: found[name + mark])
        elif len(choices) == 1 or found[f"{name}?"] is None:
            marks[name] = [*choices, "."][0]
        else:
            row = found[f"{name}?"]
            cell = frame.filter(pl.col(ROW) == row).select(name).collect().item()
            raise UsageError(
                f"in row {row}, {cell!r} may have a decimal mark or one between thousands; "
                "set Log.decimal to ',' or '.'"
            )
    return marks
