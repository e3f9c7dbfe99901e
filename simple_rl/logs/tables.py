"""Finds the wanted columns in a file: text with any usual separator, a workbook, or Parquet."""

import csv
import difflib
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import fastexcel
import polars as pl

from simple_rl.core.errors import UsageError, suggestion
from simple_rl.logs.settings import Log

MAX_BYTES = 2_000_000_000  # Of all files together, and of a workbook once it is unzipped.
MAX_CELLS = 200_000_000  # Rows times the columns that are used.
HEADER_LINES, HEADER_BYTES = 200, 1_000_000  # The header lies within both.
SEPARATORS = ",;\t|"
WORKBOOKS, PARQUET = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), (".parquet", ".pq")
ROW, SPILLED = "row", "spilled"


class Cells(NamedTuple):
    """`ROW` is each row's number as its owner counts. `SPILLED` marks one with too many cells."""

    frame: pl.LazyFrame
    columns: dict[str, str]  # The frame's name for each wanted one.


def read(path: Path, log: Log) -> Cells:
    suffix = path.suffix.lower()
    try:
        if suffix in PARQUET:
            return _parquet(path, log)
        return _workbook(path, log) if suffix in WORKBOOKS else _text(path, log)
    except UnicodeError as error:
        raise UsageError(
            f"it is not {log.encoding} text. Save it as UTF-8, or set Log.encoding, such as to "
            "'cp1252' for Windows or to 'utf-16' for Excel's Unicode text"
        ) from error
    except LookupError as error:
        raise UsageError(f"Log.encoding is wrong: {error}") from error
    except (fastexcel.FastExcelError, zipfile.BadZipFile, csv.Error) as error:
        raise UsageError(f"it cannot be read: {error}".splitlines()[0]) from error


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"the log has {size:,} bytes; the limit is {MAX_BYTES:,}")


def _check_cells(rows: int, log: Log) -> None:
    if rows * len(log.columns) > MAX_CELLS:
        size = f"{rows:,} rows of {len(log.columns)} columns"
        raise UsageError(f"the log has {size}; the limit is {MAX_CELLS:,} cells")


def _text(path: Path, log: Log) -> Cells:
    text = path.read_text(encoding=log.encoding).removeprefix("\ufeff")
    lines = text[:HEADER_BYTES].split("\n")[:HEADER_LINES]
    _check_cells(text.count("\n"), log)
    choices = [(line, mark) for line in range(len(lines)) for mark in SEPARATORS]
    rows = [
        next(csv.reader([lines[n]], delimiter=x, skipinitialspace=True), []) for n, x in choices
    ]
    best, places = _header(rows, log.columns)
    (line, separator), width = choices[best], len(rows[best])
    body = io.BytesIO(text[sum(len(each) + 1 for each in lines[: line + 1]) :].encode() or b"\n")
    frame = pl.scan_csv(
        body,
        has_header=False,
        separator=separator,
        schema={str(place): pl.String for place in range(width + 1)},
        truncate_ragged_lines=True,
        missing_columns="insert",
        extra_columns="ignore",
    )
    spilled = pl.col(str(width)).str.strip_chars().fill_null("") != ""
    return _chosen(frame, places, line + 2, spilled)


def _workbook(path: Path, log: Log) -> Cells:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_bytes(sum(entry.file_size for entry in archive.infolist()))
    book = fastexcel.read_excel(path)
    if log.sheet and log.sheet not in book.sheet_names:
        hint = suggestion(log.sheet, book.sheet_names)
        raise UsageError(f"it has no sheet {log.sheet!r}, but {book.sheet_names}{hint}")
    found, refusals = {}, []
    for name in [log.sheet] if log.sheet else book.sheet_names:
        sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars()
        rows = [[cell or "" for cell in row] for row in sheet.head(HEADER_LINES).rows()]
        try:
            found[name] = sheet, *_header(rows, log.columns)
        except Missing as error:
            refusals.append(error)
    if len(found) > 1:
        raise UsageError(f"the sheets {list(found)} all have the columns; choose with Log.sheet")
    if not found:
        raise min(refusals, key=lambda each: each.count)
    [(sheet, line, places)] = found.values()
    _check_cells(len(sheet), log)
    return _chosen(sheet.lazy().slice(line + 1), places, line + 2, pl.lit(False))


def _parquet(path: Path, log: Log) -> Cells:
    frame = pl.scan_parquet(path, glob=False)
    _check_cells(frame.select(pl.len()).collect().item(), log)
    _, places = _header([frame.collect_schema().names()], log.columns)
    return _chosen(frame, places, 1, pl.lit(False))


def _chosen(frame: pl.LazyFrame, places: dict[str, int], first: int, spilled: pl.Expr) -> Cells:
    """Our own names for the columns, since Polars would read some of the user's as patterns."""
    columns = {name: f"column {number}" for number, name in enumerate(places)}
    wanted = [pl.nth(place).alias(columns[name]) for name, place in places.items()]
    return Cells(frame.select(*wanted, spilled.alias(SPILLED)).with_row_index(ROW, first), columns)


class Missing(UsageError):
    count = 0  # Of the columns that were not found.


def _header(rows: Sequence[Sequence[str]], wanted: list[str]) -> tuple[int, dict[str, int]]:
    """The first of the rows that has the most wanted names, and the place of each in it."""
    indexes = [_index(row) for row in rows]

    def worth(number: int) -> tuple[int, int]:
        found = sum(any(key in indexes[number] for key in _keys(name)) for name in wanted)
        return found, sum(bool(re.search(r"[^\W\deE]", cell)) for cell in rows[number])

    if not any(any(row) for row in rows):
        raise Missing("it is empty")
    best = max(range(len(rows)), key=worth)
    places: dict[str, int] = {}
    for name in wanted:
        found = next((indexes[best][key] for key in _keys(name) if key in indexes[best]), [])
        if len(found) > 1:
            both = " and ".join(f"{rows[best][n]!r} (column {n + 1})" for n in found[:2])
            raise UsageError(f"{name!r} could be {both}; name one in full, or rename one")
        places |= {name: found[0]} if found else {}
    if absent := [name for name in wanted if name not in places]:
        names = [cell.strip() for cell in rows[best] if cell.strip()]
        nearest = difflib.get_close_matches(absent[0], names[:10_000], n=3, cutoff=0)
        error = Missing(
            f"it has no column {absent[0]!r}; the nearest are {repr(nearest)[1:-1]:.300}"
        )
        error.count = len(absent)
        raise error
    if len({*places.values()}) < len(places):
        twice = [x for x in places if [*places.values()].count(places[x]) > 1]
        raise UsageError(
            f"{twice[0]!r} and {twice[1]!r} both match the column {rows[best][places[twice[0]]]!r}"
        )
    return best, places


def _index(row: Sequence[str]) -> dict[tuple[int, str], list[int]]:
    index: dict[tuple[int, str], list[int]] = {}
    for place, cell in enumerate(row):
        exact, loose, bare = _spellings(cell)
        for key in [(0, exact), (1, loose), (2, bare), *[(3, loose)] * (loose == bare)]:
            index.setdefault(key, []).append(place)
    return index


def _keys(name: str) -> Iterator[tuple[int, str]]:
    """From the strictest match down. A unit may be absent on either side, but never differ."""
    exact, loose, bare = _spellings(name)
    yield from [(0, exact), (1, loose), (2, loose), (3, bare)]


def _spellings(name: str) -> tuple[str, str, str]:
    """As it stands; whatever its case and spacing; and without a unit in brackets too."""
    plain = unicodedata.normalize("NFKC", name[:500]).casefold().strip().lstrip("#")
    loose = "".join(re.split(r"[\s_]+", plain))
    return name.strip(), loose, re.sub(r"(\([^()]*\)|\[[^][]*\])$", "", loose)
