"""The manual's own commands and examples run as they stand, on shrunken settings."""

import json
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from simple_rl_cli.commands import program

import simple_rl
from scripts import simulated
from simple_rl.config import parsing
from simple_rl.run import request
from simple_rl.run.settings import resolve
from tests.docs.pages import PAGES, blocks
from tests.support import ROOT, command, slow

MOST = {
    "Cloning.steps": 2,
    "SimPLe.steps": 40,
    "SimPLe.real_steps_per_epoch": 40,
    "SimPLe.n_epochs": 1,
}
SMALL = """
Ensemble.members = 2
Ensemble.width = 8
Ensemble.depth = 1
NARX.members = 2
NARX.steps = 4
NARX.history = 3
NARX.held_out_members = 1
world_model/Trainer.batch_size = 8
world_model/Trainer.first_steps = 2
world_model/Trainer.check_every = None
Dreams.iterations = 1
Dreams.count = 8
Dreams.horizon = 4
SAC.iterations = 0.01
Backprop.iterations = 2
Eval.max_steps = 20
"""
# What the examples leave to the reader.
NAMES = {"simple_rl": simple_rl, "plans": np.zeros((3, 5)), "weights": np.ones(2)}
NEED_MORE = "cluster", "baseline"  # Other tests give them a cluster, a PLC and an FMU.
SLOW = {"README", "images", "own-env", "own-data", "logs", "controller"}


def commands(text):
    lines = text.replace("\\\n", "").replace(" RUN ", " runs/cartpole-0 ").splitlines()
    return [shlex.split(x, comments=True)[1:] for x in lines if x.startswith("simple-rl ")]


def shrunken(config, folders):
    for key in ["Cloning.steps", "SimPLe.steps"] if config.value("SimPLe.steps") else MOST:
        if binding := config.bindings.get(key):
            config.bindings[key] = binding._replace(
                value=binding.value and min(binding.value, MOST[key])
            )
    for key, binding in parsing.read([], [SMALL]).bindings.items():
        config.bindings[key] = binding._replace(ours=True)  # So it may go unused.
    return resolve(config, folders)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """With the run of `make run`, and that of the example log, to which several pages refer."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "docs", folder / "docs")
    plant = simulated.Pressure
    simulated.write(folder / "later.csv", list(simulated.run(plant, simulated.pi(plant), 200, 5)))
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(request, "resolve", shrunken)
        patch.setattr("simple_rl.api.REJECTED", {})  # So brief a run earns no good verdict.
        command("train", "--config=cartpole")
        command("train", "--config=docs/examples/vessel.gin")
        yield


@pytest.mark.parametrize(
    "page",
    [
        slow(page) if page in SLOW else page
        for page in PAGES
        if page not in NEED_MORE and {"sh", "python"} & dict(blocks(page)).keys()
    ],
)
def test_a_page_can_be_followed(checkout, page):
    for language, text in blocks(page):
        if language == "python":
            exec(text, dict(NAMES))
        for words in commands(text) if language == "sh" else ():
            try:
                printed = command(*words)
            except simple_rl.UsageError as error:
                if "pip install" in str(error):
                    pytest.skip(str(error))
                raise
            assert words[0] != "train" or ": finished" in printed
            assert "--json" not in words or json.loads(printed)
            assert (
                "--output" not in words or Path(words[words.index("--output") + 1]).stat().st_size
            )


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_configs_are_understood(page, monkeypatch):
    monkeypatch.chdir(ROOT / "docs" / "examples")
    for language, text in blocks(page):
        if language == "gin":
            bound = parsing.read([], [text]).bindings
            assert {x for x in bound if not bound[x].ours} <= {
                *resolve(parsing.read([], [text])).values
            }
        for name, *words in (
            commands(re.sub(r' (\.\.\.|"\$@")', "", text)) if language == "sh" else ()
        ):
            assert program.commands[name].make_context(name, words).params


def test_the_trainer_and_the_restarter_do_as_their_examples_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer, restarter = (text for language, text in blocks("extending") if language == "python")
    exec(trainer, names := dict(NAMES))
    assert names["weights"]["slope"] == pytest.approx(3, abs=0.01)
    for skips in (False, True):
        exec(restarter, names := dict(NAMES))
        assert names["restarter"].should_skip == skips
