"""Who gets the plant, step by step and epoch by epoch, and the test that ends it."""

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from simple_rl.analysis.comparison import Score
from simple_rl.analysis.paired import Pairs
from simple_rl.data.episodes import BASELINE, FREEDOM, TAKEOVER, TEST_SIGNAL
from simple_rl.envs.stepping import Feedback
from simple_rl.run.baseline import Baseline
from simple_rl.run.supervisor import Envelope, Excitation, Supervisor
from simple_rl.run.trials import Outcome, Standing
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.limits import Limits

KNOWN = Envelope(np.array([0.0]), np.array([10.0]), (-1.0, 0.0))


def layouts(actions=None, limits=None):
    codecs = Codecs.of(spaces.Box(-99, 99, (1,)), actions or spaces.Box(-1, 1, (1,)))
    Limits(observations=limits or {}).mark(codecs)
    return codecs.layouts


def driven(supervisor, readings, rewards=None, baseline=(0.2,)):
    act, rewards = supervisor(0), rewards or [0.0] * len(readings)
    feedback = [
        Feedback(reward, None, np.array([baseline[n % len(baseline)]]))
        for n, reward in enumerate(rewards)
    ]
    choices = [act(np.float32([x]), each) for x, each in zip(readings, feedback, strict=True)]
    return np.array([x.action[0] for x in choices]), [x.notes for x in choices]


def wanting(action, told=None):
    def act(observation, feedback):
        if told is not None:
            told.append(feedback.applied)
        return np.array([action])

    return lambda *_: act


def test_after_the_start_up_a_candidate_gets_its_share_and_is_told_what_was_applied():
    told = []
    actions, notes = driven(
        Supervisor(layouts(), Excitation(0), wanting(-1, told), KNOWN, 0.125), [5] * 13
    )
    assert actions == pytest.approx([0.2] * 10 + [0.2 - 0.25] * 3)
    assert notes == [{BASELINE: 1}] * 10 + [{FREEDOM: 0.125}] * 3
    assert np.ravel(told[1:]) == pytest.approx(actions[:-1])


def test_a_candidate_is_not_told_of_the_test_signal():
    told = []
    actions, _ = driven(
        Supervisor(layouts(), Excitation(0.05), wanting(0.5, told), KNOWN), [5] * 80
    )
    assert {*actions.round(6)} == {0.4, 0.5, 0.6}
    assert np.ravel(told[1:]) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("readings", "rewards", "limits", "first"),
    [
        ([5, 12, 12.6, *[5] * 30], None, None, 2),
        ([5, 5.1, 5.7, *[5.7] * 30], None, {0: (None, 8)}, 2),  # In five such steps, 8.7.
        ([5] * 60, [0.0] * 29 + [-24.0, -2, 24] + [0.0] * 28, None, 30),  # The floor is -1.25.
    ],
    ids=["the envelope", "a limit", "the reward"],
)
def test_the_baseline_takes_over_and_hands_back_later(readings, rewards, limits, first):
    supervisor = Supervisor(
        layouts(limits=limits), Excitation(0.03), wanting(-0.5), KNOWN.widened(0.25)
    )
    actions, notes = driven(supervisor, readings, rewards)
    taken = [n for n, each in enumerate(notes) if TAKEOVER in each]
    assert taken == list(range(first, first + 20))
    assert (actions[taken] == 0.2).all()
    assert np.delete(actions, taken) == pytest.approx(-0.5, abs=0.061)


def test_the_test_signal_is_small_held_and_off_half_the_time():
    actions, notes = driven(Supervisor(layouts(), Excitation(0.03)), [5] * 4000)
    on = np.array([TEST_SIGNAL in each for each in notes])
    assert all(BASELINE in each for each in notes)
    assert (on[80:].mean(), on[:10].any(), *np.unique(actions[~on])) == (0.5, False, 0.2)
    assert np.unique(actions[on]) == pytest.approx([0.14, 0.26])
    assert 0.03 < np.mean(np.diff(actions[on]) != 0) < 0.07  # Half of the draws change nothing.


def test_a_discrete_test_signal_only_delays_the_baselines_own_actions():
    plan = [0, 0, 0, 0, 2, 2, 2, 2]
    actions, _ = driven(
        Supervisor(layouts(spaces.Discrete(3)), Excitation(0.03)), [5] * 800, baseline=plan
    )
    differs = np.flatnonzero(actions != np.tile(plan, 100))
    assert 15 < len(differs) < 70
    assert (actions[differs] == actions[differs - 1]).all()


def after(*trials, ends=0, episodes=1, cost=0.0):
    alone = [Outcome(100, reward, 0, 0, ends, ends, episodes, cost) for reward in (0.9, 1.0, 1.1)]
    return Standing.after([*alone, *(Outcome(100, *x, x[-1], 1, 0.0) for x in trials)], Baseline())


def test_freedom_follows_the_evidence():
    good, poor = 0.81, 0.79  # The baseline's epochs have a mean of 1, and a deviation of 0.1.
    assert after().freedom == 1 / 8
    assert after((good, 1 / 8, 0, 0)).freedom == 1 / 4
    assert after((poor, 1 / 2, 0, 0)).freedom == 1 / 4
    assert after((good, 1 / 8, 50, 0)).freedom == 1 / 8
    assert not after((good, 1 / 2, 0, 0), (poor, 1, 0, 0)).proven
    assert after((good, 1 / 2, 0, 0), (good, 1, 0, 0)).proven


def test_a_trip_ends_all_trials_unless_the_baseline_has_them_as_often():
    tripped = after((1.0, 1, 0, 0), (1.0, 1, 0, 1))
    assert (tripped.freedom, tripped.trips, tripped.proven) == (0, 1, False)
    assert after((1.0, 1 / 2, 0, 2), ends=1).freedom == 1
    assert after((1.0, 1 / 2, 0, 4), ends=1).freedom == 1 / 4
    assert after((1.0, 1 / 2, 0, 1), ends=1, episodes=3).freedom == 0


def test_a_dear_test_signal_gets_rare_and_a_dangerous_one_faint():
    signals = [after(cost=cost).signal for cost in (-0.1, 0.05, 0.2, 5)]
    assert np.array(signals) == pytest.approx(np.array([[0.03, 1 / x] for x in (2, 2, 5, 12)]))
    assert after(ends=1).signal.amplitude == 0.03 / 4  # The third termination is routine.
    assert after((1.0, 1, 0, 1)).signal.amplitude == 0
    notes = driven(Supervisor(layouts(), signals[2]), [5] * 600)[1][200:]
    assert sum(TEST_SIGNAL in each for each in notes) == 80


def paired(ours, theirs):
    return Pairs(*([Score(x.sum(), len(x), False, False, x) for x in y] for y in (ours, theirs)))


def test_with_many_pairs_it_is_the_paired_t_test():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 9, 100))
    expected = stats.ttest_rel(ours.sum(1), theirs.sum(1)).confidence_interval(0.9)
    assert paired(ours, theirs).interval == pytest.approx(expected)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_an_equal_policy_is_seldom_called_better(count):
    noise = np.random.default_rng(count).normal(size=(400, 2, count, 200))
    assert np.mean([paired(*each).sign > 0 for each in noise]) < 0.075
    assert paired(noise[0, 0] + 0.5, noise[0, 1]).sign == (count > 1)


def test_an_early_end_forfeits_the_rest_and_a_cut_does_not():
    whole, short = np.ones(10), np.full(4, 2.0)
    theirs = [Score(10, 10, False, False, whole)]
    assert Pairs([Score(8, 4, False, True, short)], theirs).gains == [-2]
    assert Pairs([Score(8, 4, True, False, short)], theirs).gains == [4]
