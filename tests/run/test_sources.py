"""A log and an env are two sources of steps for one run, and no step ever changes sides."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import simple_rl
from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.analysis.verdict import judge
from simple_rl.report.simulation import simulate
from simple_rl.storage.directory import RunDirectory
from tests.support import GENERAL, episodes, rows, train_tiny

COLUMNS = ["Log.actions={'valve': (0, 2)}", "Log.measured=['level']", "Log.given=['feed']"]
MODEL_ALONE = [
    *COLUMNS,
    *("SimPLe.model=@Ensemble()", "Ensemble.members=1", "Ensemble.width=2", "Ensemble.depth=1"),
    *("world_model/Trainer.first_steps=1", "world_model/Trainer.batch_size=2"),
]


class Basin(gymnasium.Env):
    """Flat, it lists the feed first."""

    def __init__(self, named=True):
        number, self.named = spaces.Box(-9, 9, ()), named
        both = spaces.Dict(level=number, feed=number)
        self.observation_space = both if named else spaces.Box(-9, 9, (2,))
        self.action_space = spaces.Box(0, 2, (1,))

    def reset(self, *, seed=None, options=None):
        self.level, self.steps = 0.0, 0
        return self.seen(), {}

    def step(self, action):
        self.level, self.steps = 0.5 * (self.level + float(action[0])), self.steps + 1
        return self.seen(), -abs(self.level - 1), False, self.steps == 10, {}

    def seen(self):
        return {"level": self.level, "feed": 7.0} if self.named else np.float32([7, self.level])


def write_log(path, count, seed=0, first=0):
    level, lines = 0.0, []
    for valve in np.random.default_rng(seed).uniform(0.9, 1.1, count):
        lines.append(f"{valve},{level},7")
        level = 0.5 * (level + valve)
    path.write_text("\n".join(["valve,level,feed", *lines[first:]]))
    return path


@pytest.mark.parametrize("named", [True, False])
def test_a_log_and_an_env_feed_one_run(tmp_path, named):
    log, run = write_log(tmp_path / "log.csv", 101), tmp_path / "run"
    bindings = *COLUMNS, "Log.track={'level': 1}", "Log.order=['feed', 'level']", "Eval.episodes=3"
    bindings += (f"Env.kwargs={ {'named': named} }", "SimPLe.n_epochs=2")
    status = train_tiny(run, *bindings, config=[GENERAL], env=Basin, log=log)
    assert [each.steps for each in episodes(run)] == [100, 10, 10, 10, 10]
    assert (status["real_steps"], len(rows(run, "policy"))) == (40, 2)
    buffer = TrainedModel(run).data.buffer
    steps = buffer.steps.all()
    feed, level = buffer.table.observations[steps + 1].T
    assert (feed == 7).all()
    np.testing.assert_allclose(buffer.table.rewards[steps], -abs(level - 1), atol=1e-6)
    # The logged controller holds the level, which an untrained policy does not begin at.
    assert status["verdict"] == "worse"
    assert "the logged episodes" in judge(RunDirectory(run), briefly=True)[0].text
    env = Basin(named)
    assert simple_rl.load_policy(run)(env.reset()[0]) in env.action_space
    assert simulate(run, [log], warm_up=2)["rows"] == {"level": 99}


@pytest.mark.parametrize(
    ("bindings", "expected"),
    [
        (["Log.track={'level': 1}"], "give Log.order"),
        (["Log.track={'level': 1}", "Log.order=['feed']"], "must name each"),
        (["Log.track={'level': 1}", "Log.given=[]"], "cannot fill"),
        ([], "need rewards"),
    ],
)
def test_a_log_that_cannot_be_set_beside_the_env(tmp_path, bindings, expected):
    log, run = write_log(tmp_path / "log.csv", 60), tmp_path / "run"
    with pytest.raises(simple_rl.UsageError, match=expected):
        simple_rl.train((), run, 0, [*COLUMNS, *bindings], lambda: Basin(False), log=log)
    assert not run.exists()


def sides(run):
    """The levels that its steps led to: those that it trained on, and those that it held out."""
    buffer = TrainedModel(run).data.buffer
    levels = np.asarray(buffer.table.observations)[:, 1]
    return ({*levels[each.all() + 1]} for each in (buffer.training, buffer.held_out))


def test_a_model_that_goes_on_is_never_validated_on_what_it_has_trained_on(tmp_path):
    first = write_log(tmp_path / "first.csv", 400)
    further, grown = (
        write_log(tmp_path / "b.csv", 700, 1),
        write_log(tmp_path / "c.csv", 900, first=50),
    )
    simple_rl.train((), tmp_path / "0", 0, MODEL_ALONE, log=first)
    for number, logs in enumerate([[further, first], [grown, further]], 1):
        trained, held_out = sides(tmp_path / str(number - 1))
        earlier = f"SimPLe.initial_model='{tmp_path}/{number - 1}'"
        simple_rl.train((), tmp_path / str(number), 0, [*MODEL_ALONE, earlier], log=logs)
        training, now = sides(tmp_path / str(number))
        assert not now & trained
        assert len(now & held_out) > 0.9 * len(held_out)
        assert 0.08 < len(now) / (len(now) + len(training)) < 0.14
