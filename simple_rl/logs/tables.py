"""A file as rows of cells, a chunk at a time: delimited text, a workbook, or Parquet."""

import csv
import gzip
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import charset_normalizer
import fastexcel
import polars as pl

from simple_rl.core.errors import UsageError, suggestion
from simple_rl.logs import headers
from simple_rl.logs.settings import Log

MAX_BYTES = 2_000_000_000  # Of all files together, and of each once it is unzipped.
MAX_CELLS = 200_000_000  # Rows times the columns that are used.
HEAD_ROWS, HEAD_BYTES = 200, 1_000_000
CHUNK_ROWS, CHUNK_BYTES = 200_000, 16_000_000
SEPARATORS = "\t;|, "
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
WORKBOOKS, PARQUET = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), (".parquet", ".pq")
ROW, NUMBER = "row", " as a number"


class Table(NamedTuple):
    """A chunk has `ROW`, as the file's owner counts, and the cells as text, in columns "0", "1"...

    Where the file itself has numbers, they are also in "0" + `NUMBER`, and so on.
    """

    head: list[list[str]]
    chunks: Callable[[int], Iterator[pl.LazyFrame]]  # Of at least so many columns.
    count_rows: Callable[[int], int]  # It may stop once past so many.
    separator: str = ""


def read(path: Path, log: Log) -> Table:
    suffix = path.suffix.lower()
    if suffix in PARQUET:
        return _parquet(path)
    return _workbook(path, log) if suffix in WORKBOOKS else _text(path, log)


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"the log has over {size - 1:,} bytes; the limit is {MAX_BYTES:,}")


def _text(path: Path, log: Log) -> Table:
    opened: Callable[..., IO[Any]] = gzip.open if path.suffix.lower() == ".gz" else open
    with opened(path, "rb") as file:
        start = file.read(HEAD_BYTES)
    encoding = log.encoding or _encoding(start)
    text = start.decode(encoding, "replace").removeprefix("\ufeff")
    lines = re.split("\r\n?|\n", text, maxsplit=HEAD_ROWS)[:HEAD_ROWS]

    def head(separator: str) -> list[list[str]]:
        tidy = (" ".join(x.split()) if separator == " " else x for x in lines)
        return [next(csv.reader([x], delimiter=separator, skipinitialspace=True), []) for x in tidy]

    def fit(separator: str) -> tuple[int, bool]:
        rows = [row for row in head(separator) if row]
        return headers.best_row(rows, log).score, sum(len(x) > 1 for x in rows) > len(rows) / 2

    separator = max(SEPARATORS, key=fit)

    def chunks(width: int) -> Iterator[pl.LazyFrame]:
        row = 1
        with opened(path, "rt", encoding=encoding, errors="replace") as file:
            while chunk := file.read(CHUNK_BYTES) + file.readline():
                chunk = _well_formed(chunk.removeprefix("\ufeff"), separator)
                yield pl.scan_csv(
                    chunk.encode(),
                    has_header=False,
                    separator=separator,
                    schema={str(place): pl.String for place in range(width)},
                    truncate_ragged_lines=True,
                    missing_columns="insert",
                    extra_columns="ignore",
                ).with_row_index(ROW, row)
                row += chunk.count("\n")

    def count_rows(most: int) -> int:
        rows = 0
        with opened(path, "rb") as file:
            while rows <= most and (chunk := file.read(CHUNK_BYTES)):
                check_bytes(file.tell())
                rows += chunk.count(b"\n") or chunk.count(b"\r")
        return rows

    return Table(head(separator), chunks, count_rows, separator)


def _encoding(start: bytes) -> str:
    end = max(start.rfind(b"\n"), 0)
    lines = start[: end + end % 2]  # No character is cut in two.
    best = charset_normalizer.from_bytes(lines, threshold=1, cp_isolation=ENCODINGS).best()
    return best.encoding if best else "utf-8"


def _well_formed(chunk: str, separator: str) -> str:
    """A line for each row, whatever its quotes: a stray one spoils no other row."""
    if separator == " ":
        chunk = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]+", " ", chunk))
    if '"' not in chunk:
        return chunk
    edge = f"[{separator}]"
    cell = f'("([^"]|"")*"|[^"{separator}]*)'
    lines = pl.Series([chunk]).str.split("\n")[0]
    if lines.str.contains(f"^{cell}({edge}{cell})*$").all():
        return chunk
    note = rf'(?m)(?:^|(?<={edge}))"[^"\n]*(\n[^"\n]*){{1,9}}"(?={edge}|$)'
    chunk = re.sub(note, lambda x: x[0].replace("\n", " "), chunk)
    writer = csv.writer(tidy := io.StringIO(), delimiter=separator, lineterminator="\n")
    for line in chunk.splitlines():
        writer.writerows(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return tidy.getvalue()


def _workbook(path: Path, log: Log) -> Table:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_bytes(sum(entry.file_size for entry in archive.infolist()))
    book = fastexcel.read_excel(path)
    if log.sheet and log.sheet not in book.sheet_names:
        hint = suggestion(log.sheet, book.sheet_names)
        raise UsageError(f"it has no sheet {log.sheet!r}, but {book.sheet_names}{hint}")

    def load(name: str, kind: Any = "string", rows: int | None = None) -> pl.DataFrame:
        sheet = book.load_sheet(name, header_row=None, skip_rows=0, n_rows=rows, dtypes=kind)
        return sheet.to_polars()

    names = [log.sheet] if log.sheet else book.sheet_names
    heads = {name: _head(load(name, rows=HEAD_ROWS)) for name in names}
    fits = {name: (headers.best_row(x, log).score, bool(x)) for name, x in heads.items()}
    best, *others = [name for name in names if fits[name] == max(fits.values())]
    if others and heads[best]:
        raise UsageError(f"the sheets {[best, *others]} fit alike; choose with Log.sheet")
    return _in_memory(heads[best], load(best).lazy(), load(best, "float").lazy(), first_row=1)


def _parquet(path: Path) -> Table:
    durations = pl.selectors.duration().dt.total_microseconds() / 1e6
    frame = pl.scan_parquet(path, glob=False).select(~pl.selectors.nested())
    frame = frame.with_columns(durations)
    texts = frame.cast(pl.String)
    others = [x for x, kind in frame.collect_schema().items() if not kind.is_numeric()]
    numbers = frame.with_columns(**dict.fromkeys(others))
    head = [frame.collect_schema().names(), *_head(texts.head(HEAD_ROWS).collect())]
    return _in_memory(head, texts, numbers.cast(pl.Float64), first_row=2)


def _head(texts: pl.DataFrame) -> list[list[str]]:
    return [[cell or "" for cell in row] for row in texts.rows()]


def _in_memory(
    head: list[list[str]], texts: pl.LazyFrame, numbers: pl.LazyFrame, first_row: int
) -> Table:
    def chunks(width: int) -> Iterator[pl.LazyFrame]:
        names = texts.collect_schema().names()
        parts = [
            frame.rename({name: f"{place}{end}" for place, name in enumerate(names)})
            for frame, end in ((texts, ""), (numbers, NUMBER))
        ]
        empty = (pl.lit(None, pl.String).alias(str(x)) for x in range(len(names), width))
        both = pl.concat(parts, how="horizontal").with_columns(empty).with_row_index(ROW, first_row)
        return (both.slice(first, CHUNK_ROWS) for first in range(0, rows, CHUNK_ROWS))

    rows = texts.select(pl.len()).collect().item()
    return Table(head, chunks, lambda _: rows)
