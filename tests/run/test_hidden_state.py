"""Whether the policy gets a memory is measured on the first steps."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import simple_rl
from scripts.sameness import differences
from simple_rl.run.hidden_state import needs_history
from simple_rl.spaces.codec import Codecs
from tests import probes
from tests.support import GENERAL, crash_sites, episode, episodes, settings_of, slow, train_tiny

QUICK = "SimPLe.real_steps_per_epoch=140", "SimPLe.n_epochs=2", "SimPLe.model=None"
QUICK += "Eval.episodes=0", "Env.kwargs={}"


def cart(delay, measured, noise, seed):
    """A damped mass, under random forces that act `delay` steps late."""
    generator = np.random.default_rng(seed)
    for _ in range(5):
        forces, states = generator.uniform(-1, 1, (50, 1)), [generator.normal(size=2)]
        for force in np.r_[np.zeros(delay), forces[:, 0]][:50]:
            position, speed = states[-1]
            states.append(
                [position + speed / 5, 0.9 * speed + force / 2 + noise * generator.normal()]
            )
        yield episode(np.array(states)[:, :measured], forces)


@pytest.mark.parametrize(
    ("delay", "measured", "noise", "expected"),
    [(0, 2, 0, False), (0, 2, 0.3, False), (4, 2, 0, True), (1, 2, 0.02, True), (0, 1, 0, True)],
    ids=["all is seen", "chance", "a dead time", "a short one", "no speed"],
)
def test_a_history_is_needed_only_where_it_predicts(delay, measured, noise, expected):
    codecs = Codecs.of(spaces.Box(-99, 99, (measured,)), spaces.Box(-1, 1, (1,)))
    found = [needs_history(cart(delay, measured, noise, seed), codecs) for seed in range(3)]
    assert found == [expected] * 3


@pytest.mark.parametrize(
    ("env", "more", "frames"),
    [
        (probes.Puck, [], 8),
        slow(probes.Puck, ["Env.repeatable=False"], 2),
        slow(probes.Puck, ["SimPLe.hidden_state=False"], 2),
        slow(lambda: gymnasium.make("Pendulum-v1"), [], 2),
    ],
)
def test_a_run_finds_out_by_itself_and_keeps_its_steps(tmp_path, env, more, frames):
    for _ in range(2):
        status = train_tiny(tmp_path, *QUICK, *more, config=[GENERAL], env=env)
        assert (status["state"], status["real_steps"]) == ("finished", 280)
    assert simple_rl.load_policy(tmp_path).network.frames == frames
    assert (sum(x.steps for x in episodes(tmp_path)), status["repeated_steps"]) == (280, 0)


@pytest.mark.slow
def test_a_crash_around_the_finding_changes_nothing(tmp_path, monkeypatch):
    run, options = tmp_path / "run", {"config": [GENERAL], "env": probes.Puck}
    for site in crash_sites(monkeypatch, run, *QUICK, **options)[:40:2]:
        train_tiny(site, *QUICK, "Saving.seconds=0", **options)
        assert not differences(site, run), site


@pytest.mark.slow
def test_a_run_that_starts_from_its_model_has_a_memory_too(tmp_path):
    bindings = [x for x in QUICK if "model" not in x]
    train_tiny(tmp_path / "first", *bindings, config=[GENERAL], env=probes.Puck)
    heir = settings_of(f"SimPLe.initial_model='{tmp_path / 'first'}'", config=[GENERAL])
    assert (heir.model.history, heir.policy.frames) == (8, 8)
