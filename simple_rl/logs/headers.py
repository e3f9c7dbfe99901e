"""Finds a table's header, and which of its columns is what."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from simple_rl.core.errors import UsageError
from simple_rl.logs.settings import Log, Position

DATE = r"\d{1,4}[-/. ](\d{1,2}|[A-Za-z]{3,9})[-/. ]\d{2,4}|[A-Za-z]{3,9} \d{1,2},? \d{4}"
CLOCK, NUMBER = r"\d:\d\d", r"^[-+.,\s]*\d[-+\d.,eE\s]*$"
STAMP = f"({DATE}).*{CLOCK}"
# Headings, as `_spellings` makes them loose.
TAG, VALUE = r"(tag|point|item|signal|variable|channel|sensor)?(name|id)?", r"(tag)?val(ue)?"
QUALITY = r"[-.:/]?(quality|qual|status|flag|q)"

Head = Sequence[Sequence[str]]


class Header(NamedTuple):
    score: int  # The wanted names in it, less one if it looks like data.
    row: int  # From 1, and 0 where there is none.
    names: list[str]


class Places(NamedTuple):
    """Columns, by their position from 0. In a long table, all names have the place of the value."""

    header: Header
    values: dict[str, int]
    times: dict[str, tuple[int, ...]]  # For each name: none, one, or a date and a time of day.
    episode: int | None
    tag: int | None
    flags: dict[int, int]  # The column that gives another's quality.


def best_row(head: Head, log: Log) -> Header:
    wanted = [x for x in log.columns if not isinstance(x, Position)]

    def worth(row: Sequence[str]) -> tuple[int, bool, int]:
        spelled = [*map(_spellings, row)]
        is_data = any(re.search(f"{NUMBER}|{CLOCK}", cell) for cell in row)
        found = sum(bool(_matches(spelled, name)) for name in wanted)
        return found - is_data, not is_data, sum(bool(re.search(r"[^\W\deE]", x)) for x in row)

    worths = [*map(worth, head)]
    score, is_text, words = best = max(worths, default=(0, False, 0))
    if score <= 0 and not (is_text and words > 1):
        return Header(0, 0, [""] * max(map(len, head), default=0))
    row = worths.index(best)
    return Header(score, row + 1, [cell.strip() for cell in head[row]])


def locate(head: Head, stem: str, log: Log) -> Places:
    """Of a wide table, a long one, or a file that is named for its one tag."""
    if not any(any(row) for row in head):
        raise UsageError("it is empty")
    header = best_row(head, log)
    names, body = header.names, [row for row in head[header.row :] if any(row)]
    if not body:
        raise UsageError("it has no rows below its header")
    columns = [[row[n] for row in body if row[n:] and row[n]] for n in range(len(names))]

    def needed(name: str) -> int:
        if (place := find(names, name)) is None:
            raise missing(name, names)
        return place

    episode = None if log.episode is None else needed(log.episode)
    values = {x: at for x in log.channels if (at := find(names, x)) is not None}
    if len({*values.values()}) < len(values):
        twice = [x for x in values if [*values.values()].count(values[x]) > 1]
        raise UsageError(f"{twice[0]!r} and {twice[1]!r} both match {names[values[twice[0]]]!r}")
    # Some historians give each tag a column of times of its own, just before it.
    pairs = {x: (at - 1,) for x, at in values.items() if at and _mostly(columns[at - 1], STAMP)}
    is_paired = 1 < len(pairs) == len(values)
    times = () if is_paired else (*map(needed, log.times),) or _dates(columns)
    tag = None
    if log.tag is not None or not values:
        tags = [n for n, x in enumerate(columns) if _has_tags(x, log)]
        tags = [needed(log.tag)] if log.tag is not None else tags or _named(names, TAG)
        numeric = [n for n, x in enumerate(columns) if _mostly(x, NUMBER) and n not in times]
        value = [needed(log.value)] if log.value is not None else _named(names, VALUE) or numeric
        own = [x for x in log.channels if not isinstance(x, Position) and find([stem], x) == 0]
        if not (tags or own):
            raise missing(log.channels[0], names)
        if len(value) != 1 or not times:
            raise UsageError("it seems a long table: set Log.tag, Log.value and Log.time")
        tag = tags[0] if tags else None
        values = dict.fromkeys(log.channels if tags else own, value[0])
    flags = {at: x for at in values.values() for x in _flags(names, at, tag is not None)}
    return Places(
        header, values, {x: pairs[x] if is_paired else times for x in values}, episode, tag, flags
    )


def find(names: Sequence[str], name: str) -> int | None:
    if isinstance(name, Position):
        return int(name) if int(name) < len(names) else None
    found = _matches([*map(_spellings, names)], name)
    if len(found) > 1:
        both = " and ".join(repr(names[n]) for n in found[:2])
        raise UsageError(f"{name!r} could be {both}; name one in full or by position")
    return found[0] if found else None


def missing(name: str, names: Iterable[str]) -> UsageError:
    nearest = difflib.get_close_matches(name, [*filter(None, names)][:10_000], n=3, cutoff=0)
    hint = f"the nearest are {repr(nearest)[1:-1]:.300}" if nearest else "name each by its position"
    return UsageError(f"it has no column {name!r}; {hint}")


def _matches(spelled: list[tuple[str, str, str]], name: str) -> list[int]:
    """By the strictest spelling that finds any. A unit may be absent, but never differ."""
    exact, loose, bare = _spellings(name)
    for way, wanted in (0, exact), (1, loose), (2, loose), (1, bare):
        if found := [place for place, each in enumerate(spelled) if each[way] == wanted]:
            return found
    return []


def _spellings(name: str) -> tuple[str, str, str]:
    """As it stands; whatever its case and spacing; and without a unit in brackets too."""
    plain = unicodedata.normalize("NFKC", name[:500]).casefold().strip().lstrip("#")
    loose = "".join(re.split(r"[\s_]+", plain))
    return name.strip(), loose, re.sub(r"(\([^()]*\)|\[[^][]*\])$", "", loose)


def _named(names: list[str], pattern: str) -> list[int]:
    return [n for n, x in enumerate(names) if x and re.fullmatch(pattern, _spellings(x)[2])]


def _mostly(cells: list[str], pattern: str) -> bool:
    return sum(bool(re.search(pattern, cell)) for cell in cells) > len(cells) / 2


def _dates(columns: list[list[str]]) -> tuple[int, ...]:
    """The first column of dates and the first of times of day, which may be the same."""
    clocks = [[cell.removesuffix("00:00:00") for cell in each] for each in columns]
    dates, times = (
        [place for place, each in enumerate(cells) if _mostly(each, pattern)][:1]
        for cells, pattern in ((columns, DATE), (clocks, CLOCK))
    )
    return tuple(dict.fromkeys(dates + times))


def _flags(names: list[str], place: int, is_long: bool) -> list[int]:
    """`PV_Quality` belongs to `PV`, and a bare `Quality` to the column before it."""
    own = _named(names, re.escape(_spellings(names[place])[2]) + QUALITY)
    bare = [x for x in _named(names, QUALITY) if is_long or x == place + 1]
    return [x for x in own or bare if x != place][:1]


def _has_tags(cells: list[str], log: Log) -> bool:
    spelled = [*map(_spellings, {*cells})]
    return any(_matches(spelled, x) for x in log.channels if not isinstance(x, Position))
