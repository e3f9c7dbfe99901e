"""A file as people save it gives the same rows as a clean one, or a message with the cause."""

import csv
import gzip
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from simple_rl import UsageError
from simple_rl.logs import reading, tables
from simple_rl.logs.settings import Log
from tests.support import command

TIMES = [datetime(2026, 3, 14, 23, 58) + timedelta(seconds=30 * n) for n in range(8)]
LEVELS = [1000.5 + 1.25 * n for n in range(8)]


def lines(time="%Y-%m-%d %H:%M:%S", separator=",", number=str, names=("Time", "valve", "level")):
    rows = [
        (f"{t:{time}}", str(n), number(x))
        for n, (t, x) in enumerate(zip(TIMES, LEVELS, strict=True))
    ]
    return [separator.join(row) for row in [names, *rows]]


def read(tmp_path, content, name="log.csv", **settings):
    if content is not None:
        (tmp_path / name).write_bytes(
            content if isinstance(content, bytes) else "\n".join(content).encode()
        )
    columns = {"time": "Time", "actions": ("valve",), "measured": ("level",)}
    return reading.read(Log(str(tmp_path / name), **columns | settings))


def levels(record, name="level"):
    return [record.values[name][rows].tolist() for rows in record.sequences()]


def beside(column, cells):
    return [f"{line},{cell}" for line, cell in zip(lines(), [column, *cells], strict=True)]


def long(header, form):
    rows = [
        (t, *pair) for n, t in enumerate(TIMES) for pair in [("valve", n), ("level", LEVELS[n])]
    ]
    return [header, *(form.format(*row) for row in [(TIMES[0], "spare", 1), *rows])]


def commas(value):
    return f"{value:,}".replace(",", " ").replace(".", ",").replace(" ", ".")


SAVED = {
    "clean": lines(),
    "German": lines("%d.%m.%Y %H:%M:%S", ";", commas),
    "American": lines("%m/%d/%Y %I:%M:%S %p", ",", lambda x: f'"{x:,}"'),
    "tabs and zones": lines("%Y-%m-%dT%H:%M:%SZ", "\t"),
    "named months": lines("%d-%b-%y %H:%M:%S"),
    "times of day across midnight": lines("%H:%M:%S"),
    "Windows": ("\ufeff" + "\r\n".join(lines()) + "\r\n\r\n").encode(),
    "a title and empty rows": ["Plant 7, export", "", *lines()[:4], "", ",,", *lines()[4:]],
    "units in the names": lines(names=(" time ", "Valve (%)", "level [mm]")),
    "a row of units": [lines()[0], ",%,mm", *lines()[1:]],
    "a spare column": [f'{line},"a note, with a comma"' for line in lines()],
    "newest first": [lines()[0], *lines()[:0:-1]],
    "repeated rows": [*lines()[:5], *lines()[3:]],
    "shuffled rows": [lines()[n] for n in (0, 3, 1, 8, 5, 2, 7, 4, 6)],
    "spaces": lines("%Y%m%d%H%M%S", "   "),
    "a zone's name": lines("%a %d %b %Y %I:%M:%S %p CET"),
    "an offset that changes": [
        *lines("%FT%T+01:00")[:5],
        *(
            f"{t + timedelta(hours=1):%FT%T}+02:00,{n},{LEVELS[n]}"
            for n, t in enumerate(TIMES)
            if n > 3
        ),
    ],
    "units in the cells": lines(number=lambda x: f"{x} m3/h"),
    "apostrophes": lines(number=lambda x: f"{x:,}".replace(",", "'")),
    "cp1252": "\n".join(lines(names=("Time", "valve", "level [°]"))).encode("cp1252"),
    "utf-16": "\r\n".join(lines(separator="\t")).encode("utf-16"),
    "stray quotes": beside("note", ['2" pipe', '"never closed', "", "", "", "", "", "x"]),
    "a note of two lines": [
        f"{x},{y}" for x, y in zip(["note", '"one\ntwo"', *" " * 7], lines(), strict=True)
    ],
    "times for each tag": [
        "Time,valve,Time,level",
        *(f"{t - timedelta(seconds=3)},{n},{t},{LEVELS[n]}" for n, t in enumerate(TIMES)),
    ],
    "a long table": long("Time,Tag,Value", "{0},{1},{2}"),
    "a long table with other headings": long("Wert;Time;Punkt", "{2};{0};{1}"),
}


@pytest.mark.parametrize("way", SAVED)
def test_however_it_was_saved(tmp_path, way):
    record = read(tmp_path, SAVED[way])
    assert (levels(record), levels(record, "valve")) == ([LEVELS], [[*range(8)]])
    assert record.period == 30


@pytest.mark.parametrize("way", ["newest first", "German", "a long table"])
def test_dates_are_found_without_being_named(tmp_path, way):
    record = read(tmp_path, SAVED[way], time=None)
    assert (levels(record), record.times.tolist()) == ([LEVELS], TIMES)


def test_dates_that_lost_their_seconds_still_give_the_direction(tmp_path):
    rows = lines("%F %H:%M")
    assert levels(read(tmp_path, [rows[0], *rows[:0:-1]], time=None)) == [LEVELS]


def test_columns_by_position(tmp_path):
    for content in lines()[1:], lines(names=("", "2", "x")):
        record = read(tmp_path, content, time=0, actions=(1,), measured=(2,))
        assert levels(record, "2") == [LEVELS]


@pytest.mark.parametrize(
    ("name", "write"), [("log.xlsx", "write_excel"), ("log.parquet", "write_parquet")]
)
def test_workbooks_and_parquet_keep_their_numbers(tmp_path, name, write):
    tiny = np.float32(LEVELS) * np.float32(1e-14)
    table = {"Time": TIMES, "valve": [20.149] * 8, "level": tiny.astype(float)}
    getattr(pl.DataFrame(table), write)(tmp_path / name)
    record = read(tmp_path, None, name, decimal=",")
    assert (levels(record), record.period) == ([tiny.tolist()], 30)
    assert record.values["valve"] == pytest.approx(20.149)


def test_a_duration_is_a_time(tmp_path):
    since = [t - TIMES[0] for t in TIMES]
    pl.DataFrame({"Time": since, "valve": range(8), "level": LEVELS}).write_parquet(
        tmp_path / "x.pq"
    )
    assert read(tmp_path, None, "x.pq").period == 30


def test_files_with_the_same_columns_are_stacked_and_count_each_row_once(tmp_path):
    (tmp_path / "day 9.csv").write_text("\n".join(lines()[:6]))
    later = "\n".join([lines()[0], *lines()[4:]])
    (tmp_path / "day 10.csv.gz").write_bytes(gzip.compress(later.encode()))
    assert levels(read(tmp_path, None, "day *")) == [LEVELS]
    (tmp_path / "day 11.csv").write_text("\n".join(lines(names=("Time", "valve", "levle"))))
    with pytest.raises(UsageError, match=r"day 11\.csv has no column 'level'"):
        read(tmp_path, None, "day *")


@pytest.mark.parametrize("heading", ["valve", "Value"])
def test_files_with_different_columns_are_joined_and_an_action_holds(tmp_path, heading):
    moves = [f"{TIMES[n] + timedelta(seconds=late)},{x}" for n, late, x in [(0, -99, 3), (5, 2, 7)]]
    (tmp_path / "valve.csv").write_text("\n".join([f"Time,{heading}", *moves]))
    (tmp_path / "b.csv").write_text("\n".join(lines(names=("Time", "spare", "level"))))
    record = read(tmp_path, None, "*.csv")
    assert (levels(record), levels(record, "valve")) == ([LEVELS], [[3] * 5 + [7] * 3])


@pytest.mark.parametrize("cell", ["Bad", "#N/A", "inf", "I/O Timeout", "-9999", "32767", "5 kW"])
def test_a_bad_reading_is_masked_and_a_bad_action_ends_a_sequence(tmp_path, cell):
    rows = [line.split(",") for line in lines()]
    rows[2][2] = rows[6][1] = cell
    del rows[4]
    record = read(tmp_path, [",".join(row) for row in rows])
    first = [LEVELS[0], np.nan, LEVELS[2], np.nan, *LEVELS[4:6]]
    np.testing.assert_equal(levels(record), [first, LEVELS[6:]])
    np.testing.assert_equal(levels(record, "valve")[0], [0, 1, 2, 2, 4, np.nan])
    assert [x.rpartition(": ")[2] for x in record.notes[1:3]] == [
        "row 3 of log.csv",
        "row 6 of log.csv",
    ]


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (beside("Level_Quality", ["Good", "Bad Input", *["Good"] * 6]), {}),
        (beside("Quality", [192, 0, *[192] * 6]), {}),
        (beside("Quality", [216, 24, *[216] * 6]), {}),
        (
            [x.replace("1001.25", "0").replace("1001.75", "0") for x in lines()],
            {"valid": {"level": (1, 2000)}},
        ),
    ],
)
def test_a_failed_sensor_is_masked(tmp_path, content, settings):
    found = levels(read(tmp_path, content, **settings))
    np.testing.assert_equal(found, [[LEVELS[0], np.nan, *LEVELS[2:]]])


def test_the_whole_file_tells_whether_a_quality_of_zero_is_bad(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_BYTES", 40)
    assert levels(read(tmp_path, beside("Quality", [0] * 8))) == [LEVELS]
    record = read(tmp_path, beside("Quality", [192, 0, 0, 0, 0, 192, 192, 192]))
    np.testing.assert_equal(levels(record), [[LEVELS[0], *[np.nan] * 4, *LEVELS[5:]]])


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (";", ["21,501", "21,502", "21.5", "21,504"], [21.501, 21.502, 21.5, 21.504]),
        (";", ["970", "980", "1.010", "1.020,5"], [970, 980, 1010, 1020.5]),
        (",", ["Open", "closed", "ON", "0"], [1, 0, 1, 0]),
        (",", ["998", "999", "1000", "1001"], [998, 999, 1000, 1001]),
    ],
)
def test_one_odd_cell_changes_no_other(tmp_path, separator, cells, expected):
    mark = "," if separator == ";" else "."
    rows = [("valve", "level"), *((f"0{mark}5", cell) for cell in cells)]
    record = read(tmp_path, [separator.join(row) for row in rows], time=None)
    assert record.values["level"] == pytest.approx(expected)


def timed(tmp_path, times, more=lambda n: "", **settings):
    rows = (f"{time},{n},{n},{more(n)}" for n, time in enumerate(times))
    return read(tmp_path, ["Time,valve,level,mode", *rows], **settings)


def test_jitter_and_drift_leave_each_row_a_step(tmp_path):
    times = np.cumsum(np.random.default_rng(0).uniform(0.8, 1.2, 500))
    assert levels(timed(tmp_path, times)) == [[*range(500)]]


def test_uneven_rows_come_onto_one_grid(tmp_path):
    times = np.cumsum(np.random.default_rng(0).exponential(1, 2000))
    record = timed(tmp_path, times)
    assert record.begins.sum() < 5
    assert np.median(np.diff(record.times)) == pytest.approx(record.period, rel=1e-4)
    expected = np.interp(record.times, times, range(2000))
    assert np.nanmean(abs(record.values["level"] - expected)) < 0.7


def test_a_longer_period_averages_readings_and_holds_actions(tmp_path):
    record = timed(tmp_path, range(8), period=3)
    assert (levels(record), levels(record, "valve")) == ([[0.5, 3, 6]], [[1, 4, 7]])


@pytest.mark.parametrize(
    ("times", "settings"),
    [
        ([*range(20), *range(200, 220)], {}),
        ([*range(20), *range(10, 30)], {}),
        (range(40), {"episode": "mode"}),
    ],
    ids=["a gap", "a clock put back", "batches"],
)
def test_what_begins_a_new_sequence(tmp_path, times, settings):
    record = timed(tmp_path, times, lambda n: "AB"[n // 20], **settings)
    assert levels(record) == [[*range(20)], [*range(20, 40)]]


def test_only_the_rows_that_are_asked_for(tmp_path):
    modes = {0: "auto", 5: "MANUAL", 30: "AUTO"}  # Written on change.
    record = timed(tmp_path, range(40), lambda n: modes.get(n, ""), where={"mode": "AUTO"})
    assert levels(record) == [[*range(5)], [*range(30, 40)]]


def test_an_action_that_falls_silent_is_not_held_for_ever(tmp_path):
    rows = [f"{n},{n if n < 40 else ''},{n}" for n in range(60)]
    assert 41 <= len(*levels(read(tmp_path, ["Time,valve,level", *rows]))) < 50


def test_the_command_writes_what_training_would_see(tmp_path):
    rows = [f"{n + 99 * (n > 29)},{n % 7},{'Bad' if n == 3 else n}" for n in range(60)]
    (log := tmp_path / "log.csv").write_text("\n".join(["Time,valve,=level", *rows]))
    named = "--set=Log.time='Time'", "--set=Log.actions=[1]", "--set=Log.measured=['=level']"
    printed = command("read", f"--log={log}", *named, f"--output={tmp_path}/read.csv")
    assert "read 60 rows, and used 60 steps in 2 sequences" in printed
    table = list(csv.reader((tmp_path / "read.csv").read_text().splitlines()))
    assert table[0] == ["sequence", "time", "'=level", "1"]
    assert (table[4], table[-1]) == (["0", "3.0", "", "3.0"], ["1", "158.0", "59.0", "3.0"])
    command("read", f"--log={log}", *named, f"--output={tmp_path}/read.png")
    assert (tmp_path / "read.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(UsageError, match="would overwrite"):
        command("read", f"--log={log}", *named, f"--output={log}")


AMBIGUOUS = [x.replace("14/", "04/").replace("15/", "05/") for x in lines("%d/%m/%Y %H:%M:%S")]


@pytest.mark.parametrize(
    ("content", "expected", "setting"),
    [
        (
            AMBIGUOUS,
            "'04/03/2026' may have the day or the month first; set Log.day_first",
            {"day_first": True},
        ),
        (lines(separator="\t", number=lambda _: "1,250"), "set Log.decimal", {"decimal": ","}),
        (
            lines(number=lambda x: "1.010" if x > 1005 else f"{x - 50:.0f}"),
            "set Log.decimal",
            {"decimal": ","},
        ),
        (lines("%F %H:%M"), "share a time", {"time": None}),
        (
            [
                x if n in (0, 1, 2) else x.replace(f",{n - 1},", ",Bad,")
                for n, x in enumerate(lines())
            ],
            "only 3 of its 8 steps",
            {},
        ),
        (lines(names=("Time", "valve", "levle")), "no column 'level'; the nearest are 'levle'", {}),
        (lines(number=lambda _: "Bad"), "'level' holds no numbers", {}),
        (lines()[:1], "no rows below its header", {}),
        (b"", "it is empty", {}),
    ],
)
def test_what_cannot_be_told_names_the_setting_that_settles_it(
    tmp_path, content, expected, setting
):
    with pytest.raises(UsageError, match=expected):
        read(tmp_path, content)
    assert not setting or len(*levels(read(tmp_path, content, **setting))) == 8


def test_the_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_CELLS", 20)
    with pytest.raises(UsageError, match="over 6 rows of 3 columns"):
        read(tmp_path, lines())
    with (tmp_path / "log.csv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="the limit is 2,000,000,000"):
        read(tmp_path, None)
