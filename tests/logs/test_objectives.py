"""What a log's rows mean: whose an action is, what it earns, and what the policy is told."""

import numpy as np
import polars as pl
import pytest

import simple_rl
from scripts import simulated
from simple_rl.analysis.evidence import ModelChecks
from simple_rl.logs import excitation, reading, sequences
from simple_rl.logs.columns import Columns
from simple_rl.logs.settings import Log
from simple_rl.models.rules import Rules
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.limits import Limits
from simple_rl.storage.directory import RunDirectory
from tests.support import ROOT, replay_of, train_at_full_speed

RESERVOIR = ROOT / "docs" / "examples" / "reservoir.gin"
PAID = {"reward": "cost", "context": ("price",)}


def read(tmp_path, columns, **settings):
    pl.DataFrame(columns).write_csv(path := tmp_path / "log.csv")
    log = Log(str(path), **{"actions": ("valve",), "measured": ("level",)} | settings)
    return reading.read(log), log


def imported(tmp_path, columns, **settings):
    record, log = read(tmp_path, columns, **settings)
    table = sequences.LogTable.of(record, log)
    codecs = Codecs.of(*table.spaces[:2])
    Columns.of(log, codecs).mark(log, codecs.observation, table.weights)
    return table.batch, codecs


def lagging(valve, rows=600):
    """`level' = 0.9 level + 0.2 valve + upset`, under `valve(level, chance)`."""
    levels, valves = [0.0], []
    for chance, upset in np.random.default_rng(0).normal(size=(rows, 2)):
        valves.append(valve(levels[-1], chance))
        levels.append(0.9 * levels[-1] + 0.2 * valves[-1] + 0.1 * upset)
    return {"valve": np.array(valves), "level": np.array(levels[:-1])}


@pytest.mark.parametrize(
    ("valve", "warning"),
    [
        (lambda level, chance: 5.0, "'valve' never moves"),
        (lambda level, chance: -0.5 * level, "'valve' follows from 'level' by a fixed rule"),
        (lambda level, chance: -0.5 * level + chance, None),
    ],
)
def test_an_action_whose_effect_cannot_be_told(tmp_path, valve, warning):
    problems = excitation.problems(*read(tmp_path, lagging(valve)))
    assert [warning in each for each in problems] == [True] * bool(warning)


def test_an_action_that_its_own_row_answers_is_moved_and_feedback_is_not(tmp_path):
    columns = lagging(lambda level, chance: chance)
    early = {"valve": columns["valve"][:-1], "level": columns["level"][1:]}
    record, _ = read(tmp_path, early | {"cost": early["valve"], "price": early["valve"]}, **PAID)
    for name in ("cost", "price"):
        np.testing.assert_array_equal(record.values[name][:-1], record.values["valve"][:-1])
    np.testing.assert_allclose(record.values["valve"][:9], columns["valve"][1:10], rtol=1e-6)
    np.testing.assert_allclose(record.values["level"][:9], columns["level"][1:10], rtol=1e-6)
    assert not excitation.problems(*read(tmp_path, early))
    assert not read(tmp_path, early, feedthrough=False)[0].feedthrough
    for valve in (lambda level, chance: chance, lambda level, chance: -4 * level + 0.1 * chance):
        assert not read(tmp_path, lagging(valve))[0].feedthrough


def test_a_row_holds_its_readings_and_the_action_until_the_next(tmp_path):
    rows = np.arange(60)
    columns = {"valve": rows, "level": 10 * rows, "aim": rows}
    batch, codecs = imported(tmp_path, columns, track={"level": "aim"})
    assert batch.arrays["actions/valve"].tolist() == list(range(59))
    assert Rules(codecs).rewarded(batch).arrays["rewards"][:3].tolist() == [-10, -19, -28]


@pytest.mark.parametrize(("weights", "reward"), [({}, -1), ({"level": 3, "heat": 0.5}, -56)])
def test_tracked_errors_are_weighted(tmp_path, weights, reward):
    columns = {"valve": np.arange(60), "level": [2.0] * 60, "heat": [400.0] * 60}
    tracked = {"measured": ("level", "heat"), "track": {"level": 0.0, "heat": 300.0}}
    batch, codecs = imported(tmp_path, columns, **tracked, weights=weights)
    np.testing.assert_allclose(Rules(codecs).rewarded(batch).arrays["rewards"], reward)


def test_coming_values_stay_within_their_sequence(tmp_path):
    rows = np.arange(80)
    columns = {"valve": rows, "level": rows % 7, "price": rows, "day": rows // 40}
    batch, _ = imported(tmp_path, columns, context=("price",), ahead={"price": 2}, episode="day")
    assert batch.arrays["observations/price[+2]"][36:42].tolist() == [38, 39, 39, 39, 42, 43]


def test_a_limit_follows_its_column(tmp_path):
    rows = np.arange(60)
    columns = {"valve": rows, "level": rows % 2, "floor": np.where(rows < 30, -1, 2)}
    batch, codecs = imported(tmp_path, columns, context=("floor",))
    Limits(observations={"level": ("floor", None)}).mark(codecs)
    batch.arrays["rewards"][:] = 1
    rewards = replay_of(codecs, [batch]).buffer().penalized().table.rewards[:59]
    assert np.flatnonzero(rewards < 1).tolist() == list(range(29, 59))


def test_the_context_reaches_the_policy_and_never_the_model(tmp_path):
    brief = [
        *("NARX.members=2", "NARX.held_out_members=1", "NARX.width=2", "NARX.steps=4"),
        *("NARX.history=64", "world_model/Trainer.first_steps=20", "Cloning.steps=20"),
        *("world_model/Trainer.check_every=None", "Backprop.iterations=2", "Backprop.horizon=4"),
    ]
    simple_rl.train(RESERVOIR, tmp_path, bindings=brief)
    policy, seen = simple_rl.load_policy(tmp_path), {"level": 3.0, "demand": 30.0}

    def pump(price, coming):
        policy.reset(action={"pump": 30})
        return policy(seen | {"price": price, "reserve": 2}, ahead={"price": coming})["pump"]

    assert len({pump(0.2, [0.2] * 16), pump(0.4, [0.2] * 16), pump(0.2, [0.2] * 15 + [0.4])}) == 3
    with pytest.raises(ValueError, match="next 16 values of 'price'"):
        pump(0.2, [0.2] * 15)
    for ahead in (None, [0.2] * 16, {"price": 0.2}, {"prise": [0.2] * 16}):
        with pytest.raises(ValueError, match="ahead") as raised:
            policy(seen | {"price": 0.2, "reserve": 2}, ahead=ahead)
        assert not hasattr(raised.value, "action")  # No loop may take it for a failed sensor.

    model, plans = simple_rl.load_model(tmp_path), {"pump": np.array([[30.0] * 5, [50.0] * 5])}
    pasts = ({name: [x] for name, x in (seen | more).items()} for more in ({}, {"price": 9.0}))
    unknown, dear = (model.predict(past, None, plans) for past in pasts)
    np.testing.assert_array_equal(unknown.mean["level"], dear.mean["level"])
    assert np.isnan(unknown.reward).all()
    np.testing.assert_allclose(dear.reward, -4.5 * plans["pump"], rtol=1e-5)
    assert np.diff(dear.mean["level"][:, -1]) == pytest.approx(5 * 20 * 0.006, rel=0.3)


@pytest.mark.parametrize(
    ("binding", "expected"),
    [
        ("SimPLe.model=@Ensemble()", "would take Log.context"),
        ("Limits.observations={'level': ('level', 4)}", "its own limit"),
        ("Limits.observations={'level': ('resreve', 4)}", "resreve"),
        ("Log.ahead={'level': 3}", "not in Log.context or given"),
    ],
)
def test_an_objective_that_makes_no_sense(tmp_path, binding, expected):
    with pytest.raises(simple_rl.UsageError, match=expected):
        simple_rl.train(RESERVOIR, tmp_path, bindings=[binding])


def test_a_limit_may_name_a_column_by_its_position(tmp_path):
    rows = np.arange(60)
    log = read(tmp_path, {"a": rows, "b": rows % 2, "c": -rows}, actions=(0,), measured=(1,))[1]
    assert reading.read(log.with_context(["2"])).values["2"][:3].tolist() == [0, -1, -2]


@pytest.mark.slow
def test_a_bill_is_cut_as_promised_and_the_reserve_is_kept(tmp_path):
    train_at_full_speed(tmp_path, f"--config={RESERVOIR}")
    controls = simple_rl.load_policy(tmp_path), None
    ours, theirs = (pl.DataFrame(simulated.reservoir(x, 1500, 7)) for x in controls)
    bill, theirs = (0.5 * (x["price"] * x["pump"]).mean() for x in (ours, theirs))
    estimate = ModelChecks.read(RunDirectory(tmp_path)).estimate
    assert bill < 0.75 * theirs
    assert estimate.low < -bill < estimate.high
    assert (ours["level"] < ours["reserve"]).mean() < 0.01
