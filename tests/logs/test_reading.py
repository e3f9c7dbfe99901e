"""A file as people save it gives the same rows as a clean one, or a message with the cause."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from simple_rl import UsageError
from simple_rl.logs import excitation, reading, sequences, tables
from simple_rl.logs.columns import Columns
from simple_rl.logs.settings import Log
from simple_rl.models.rules import Rules
from simple_rl.spaces.codec import Codecs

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


def levels(records):
    return [each.values["level"][rows].tolist() for each in records for rows in each.sequences()]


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
}


@pytest.mark.parametrize("way", SAVED)
def test_however_it_was_saved(tmp_path, way):
    [record] = read(tmp_path, SAVED[way])
    assert (levels([record]), record.period) == ([LEVELS], 30)


@pytest.mark.parametrize(
    ("name", "write"), [("log.xlsx", "write_excel"), ("log.parquet", "write_parquet")]
)
def test_workbooks_and_parquet(tmp_path, name, write):
    getattr(pl.DataFrame({"Time": TIMES, "valve": range(8), "level": LEVELS}), write)(
        tmp_path / name
    )
    [record] = read(tmp_path, None, name)
    assert (levels([record]), record.period) == ([LEVELS], 30)


def test_files_that_overlap_count_each_row_once(tmp_path):
    (tmp_path / "day 1.csv").write_text("\n".join(lines()[:6]))
    (tmp_path / "day 2.csv").write_text("\n".join([lines()[0], *lines()[4:]]))
    assert levels(read(tmp_path, None, "day *.csv")) == [LEVELS[:5], LEVELS[5:]]


@pytest.mark.parametrize("cell", ["Bad", "#N/A", "", "inf", "I/O Timeout"])
def test_a_bad_reading_is_masked_and_a_gap_or_a_bad_action_ends_a_sequence(tmp_path, cell):
    rows = [line.split(",") for line in lines()]
    rows[2][2] = rows[6][1] = cell
    del rows[4]
    [record] = read(tmp_path, [",".join(row) for row in rows])
    np.testing.assert_equal(
        levels([record]), [[LEVELS[0], np.nan, LEVELS[2]], LEVELS[4:6], LEVELS[6:]]
    )
    assert record.notes == [
        "a gap or a jump in time comes before: row 5",
        "masked, as 'level' is no number: row 3",
        "a sequence ends, as 'valve' is no number: row 6",
    ]


def test_jitter_is_no_gap_and_batches_are_episodes(tmp_path):
    rows = [f"{n % 4 + 0.1 * (n % 3)},{n},{x},{'AB'[n // 4]}" for n, x in enumerate(LEVELS)]
    records = read(tmp_path, ["Time,valve,level,batch", *rows], episode="batch")
    assert levels(records) == [LEVELS[:4], LEVELS[4:]]


AMBIGUOUS = [x.replace("14/", "04/").replace("15/", "05/") for x in lines("%d/%m/%Y %H:%M:%S")]


@pytest.mark.parametrize(
    ("content", "expected", "setting"),
    [
        (
            AMBIGUOUS,
            "in row 2, .* the day or the month first; set Log.day_first",
            {"day_first": True},
        ),
        (lines(separator=";", number=lambda _: "1,250"), "set Log.decimal", {"decimal": ","}),
        ("\n".join(lines()).encode("utf-16"), "set Log.encoding", {"encoding": "utf-16"}),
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


def test_the_size_limit(tmp_path):
    with (tmp_path / "log.csv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="the limit is 2,000,000,000"):
        read(tmp_path, None)


@pytest.mark.parametrize(
    ("valve", "warning"),
    [
        (lambda level, chance: 5.0, "'valve' never moves"),
        (lambda level, chance: -0.5 * level, "'valve' follows from 'level' by a fixed rule"),
        (lambda level, chance: -0.5 * level + chance, None),
    ],
)
def test_an_action_whose_effect_cannot_be_told(tmp_path, valve, warning):
    level, rows = 0.0, ["valve,level"]
    for chance, upset in np.random.default_rng(0).normal(size=(300, 2)):
        rows.append(f"{valve(level, chance)},{level}")
        level = 0.9 * level + 0.2 * valve(level, chance) + upset
    settings = Log(actions=("valve",), measured=("level",))
    problems = excitation.problems(
        sequences.LogTable.of(read(tmp_path, rows, time=None), settings).batches, settings
    )
    assert [warning in each for each in problems] == [True] * bool(warning)


def test_a_row_holds_its_readings_and_the_action_until_the_next(tmp_path):
    settings = Log(actions=("valve",), measured=("level",), track={"level": "aim"})
    rows = ["valve,level,aim", *(f"{n},{10 * n},{n}" for n in range(60))]
    table = sequences.LogTable.of(read(tmp_path, rows, time=None, track=settings.track), settings)
    [batch], codecs = table.batches, Codecs.of(*table.spaces[:2])
    Columns.of(settings, codecs).mark(settings, codecs.observation)
    assert batch.arrays["actions/valve"].tolist() == list(range(59))
    assert Rules(codecs).rewarded(batch).arrays["rewards"][:3].tolist() == [-10, -19, -28]
