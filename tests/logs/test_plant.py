"""From a log to a model and a controller, as the docs walk through it."""

import csv
import json
import runpy
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simple_rl
from scripts import simulated
from scripts.sameness import differences
from simple_rl.analysis.evidence import Evidence, ModelChecks
from simple_rl.analysis.step_response import FOPDT
from simple_rl.analysis.verdict import verdict
from simple_rl.report.page import write_report
from simple_rl.report.simulation import simulate
from simple_rl.storage.directory import RunDirectory
from tests.support import ROOT, cli, crash_sites, train_at_full_speed

PLANT = simulated.Pressure
EXAMPLE = ROOT / "docs" / "examples" / "vessel.gin"
ODD = "=p <b>$x$"
SMALL = [
    *("NARX.members=2", "NARX.held_out_members=0", "NARX.state=2", "NARX.width=2"),
    *("NARX.steps=4", "NARX.history=3", "world_model/Trainer.batch_size=4"),
    *("world_model/Trainer.first_steps=4", "world_model/Trainer.check_every=2"),
    *("Log.actions=['vent']", f"Log.measured=[{ODD!r}]"),
]


def rows(count, seed):
    return list(simulated.run(PLANT, simulated.pi(PLANT), count, seed))


@pytest.fixture(scope="module")
def vessel(tmp_path_factory):
    """The docs' example, trained for half as long, from a copy that is then removed."""
    folder = tmp_path_factory.mktemp("vessel")
    copy = shutil.copy(EXAMPLE.with_suffix(".csv"), folder)
    brief = "--set=world_model/Trainer.first_steps=900", "--set=Backprop.iterations=400"
    train_at_full_speed(folder / "run", f"--config={EXAMPLE}", f"--log={copy}", *brief)
    (folder / "vessel.csv").unlink()
    simulated.write(folder / "later.csv", rows(600, 5))
    return folder / "run"


@pytest.fixture(scope="module")
def case(vessel):
    return ModelChecks.read(RunDirectory(vessel))


@pytest.mark.slow
def test_it_foresees_a_later_log_within_an_honest_band(vessel, tmp_path):
    arguments = "--log", vessel.parent / "later.csv", "--output", tmp_path / "out.csv", "--json"
    scores = json.loads(cli("simulate", vessel, *arguments).stdout)
    assert scores["rmse"]["pressure"] < 0.002  # The sensor's noise is 0.0003, and its range 0.04.
    assert 0.75 < scores["coverage"]["pressure"] < 0.995
    header, *cells = csv.reader((tmp_path / "out.csv").open())
    assert (header, len(cells)) == (["pressure", "pressure low", "pressure high"], 600)

    asking = [row | {"pressure": np.nan} if n >= 20 else row for n, row in enumerate(rows(600, 5))]
    simulated.write(tmp_path / "what if.csv", asking)
    scores = simulate(vessel, [tmp_path / "what if.csv"], output=tmp_path / "asked.csv")
    assert scores["rmse"] == {"pressure": None}
    assert (tmp_path / "asked.csv").read_text() == (tmp_path / "out.csv").read_text()


@pytest.mark.slow
def test_predict_is_bounded_and_differentiable(vessel):
    model = simple_rl.load_model(vessel)
    past = {"pressure": np.full(2, 0.065), "pressure setpoint": np.full(2, 0.065)}

    def last(vent, steps=60):
        return model.predict(past, {"vent": [0.5]}, {"vent": jnp.full((1, steps), vent)}).mean[
            "pressure"
        ][0, -1]

    assert last(0.45) == pytest.approx(
        0.076, abs=0.003
    )  # At rest, 0.065 (0.65 / 0.6) ** 2 or a little less.
    assert jax.jit(jax.grad(last))(0.5) == pytest.approx(
        float(last(0.51) - last(0.49)) / 0.02, rel=0.05
    )
    assert 0 < last(0.0, 5000) < 0.3
    with pytest.raises(simple_rl.UsageError, match=r"needs \[candidates, steps\]"):
        model.predict(past, {"vent": [0.5]}, {"vent": np.zeros(3)})


@pytest.mark.slow
def test_the_controller_beats_the_logged_one_keeps_its_limits_and_is_called_better(vessel, case):
    policy = simple_rl.load_policy(vessel)
    ours, theirs = (list(simulated.run(PLANT, x, 1200, 7)) for x in (policy, simulated.pi(PLANT)))
    assert simulated.mean_error(PLANT, ours) < 0.6 * simulated.mean_error(PLANT, theirs)
    assert abs(np.diff([row["vent"] for row in ours])).max() <= 0.15
    assert type(ours[0]["vent"]) is float
    assert verdict(Evidence.read(case.directory), case)[0].kind == "better"

    plant = PLANT(0)
    for setpoint in (0.06, 0.2):  # On a plant whose vent is weaker than in the log.
        for _ in range(200):
            plant.step(
                {"vent": 0.85 * policy(plant.read() | {"pressure setpoint": setpoint})["vent"]}
            )
        assert (
            plant.state == pytest.approx(0.06, abs=0.0008)
            if setpoint < 0.1
            else 0.08 < plant.state < 0.0885
        )


@pytest.mark.slow
def test_the_step_response_is_the_plants(case):
    lag = FOPDT.fitted(case.responses[0, :, :, 0].mean(0))
    assert (lag.gain, lag.time_constant) == pytest.approx((-0.2, 32), rel=0.3)
    assert lag.dead_time <= 3
    exact = 2 * (1 - np.exp(-np.maximum(np.arange(1, 201) - 4, 0) / 15))
    assert FOPDT.fitted(exact) == pytest.approx((2, 4, 15), rel=0.03)


@pytest.mark.slow
def test_the_report(vessel, tmp_path):
    write_report([vessel], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert (
        page.index("expected to be better")
        < page.index("read 2,000 rows")
        < page.index("dead time")
    )
    assert page.count("<img") == 2


@pytest.mark.slow
def test_the_example_of_predictive_control(vessel):
    planner = runpy.run_path(str(EXAMPLE.with_name("mpc.py")))["Planner"](vessel)
    ours, theirs = (list(simulated.run(PLANT, x, 60, 1)) for x in (planner, simulated.pi(PLANT)))
    assert simulated.mean_error(PLANT, ours) < 0.8 * simulated.mean_error(PLANT, theirs)


@pytest.mark.slow
def test_a_model_alone_resumes_without_its_file_and_starts_another_run(tmp_path, monkeypatch):
    log = tmp_path / "log.csv"
    simulated.write(log, [{"vent": x["vent"], ODD: x["pressure"]} for x in rows(200, 0)])
    sites = crash_sites(monkeypatch, tmp_path / "run", *SMALL, config=(), log=log)
    further = shutil.move(log, tmp_path / "further.csv")
    sites = [site for site in sites if (site / "episodes" / "initial.shard").exists()]
    assert len(sites) > 8
    for site in sites:
        simple_rl.train(output_dir=site)
        assert not differences(site, tmp_path / "run"), site
    assert not (tmp_path / "run" / "policy.safetensors").exists()

    earlier = f"SimPLe.initial_model='{tmp_path / 'run'}'"
    simple_rl.train((), tmp_path / "next", bindings=[*SMALL, earlier], log=further)
    simulate(tmp_path / "next", [further], output=tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith(f"'{ODD},")
    simulate(tmp_path / "next", [further], output=tmp_path / "out.png")
    write_report([tmp_path / "next"], tmp_path / "report.html")
    assert "=p &lt;b&gt;$x$" in (tmp_path / "report.html").read_text()


def test_a_log_that_changed_is_not_called_finished(tmp_path):
    def write(name, count=60, first=0.0):
        levels = [first, *np.arange(1, count) % 7]
        simulated.write(tmp_path / name, [{"vent": x % 3, ODD: x} for x in levels])

    def train():
        return simple_rl.train((), tmp_path / "run", bindings=SMALL, log=tmp_path / "*.csv")

    write("a.csv")
    finished = train()
    for edit in ({"count": 61}, {"first": 1.0}):  # It grows, or keeps its size.
        write("a.csv", **edit)
        with pytest.raises(simple_rl.UsageError, match=r"a\.csv: new or changed"):
            train()
    write("a.csv")
    assert train() == finished
    write("b.csv")
    with pytest.raises(simple_rl.UsageError, match=r"b\.csv: new or changed"):
        train()
