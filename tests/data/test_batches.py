import jax
import numpy as np
import pytest
from gymnasium import spaces

from simple_rl import UsageError
from simple_rl.data.replay import Replay
from simple_rl.data.split import HeldOut
from simple_rl.data.statistics import Statistics, Summary
from simple_rl.spaces.codec import Codecs
from tests.support import episode, replay_of

CODECS = Codecs.of(spaces.Box(-np.inf, np.inf, ()), spaces.Discrete(9))


def test_no_window_joins_two_episodes():
    first = episode([10, 11, 12], [1, 2], [0.1, 0.2], terminated=True)
    second = episode([20, 21, 22, 23], [3, 4, 5], [0.3, 0.4, 0.5])
    replay = replay_of(CODECS, [first, second])
    table = jax.device_put(replay.buffer().table)
    batch = jax.jit(lambda rows: table.batch(rows, frames=3, steps=2))(replay.buffer().steps.all())
    assert batch.history.observations[..., 0].tolist() == [
        [10, 10, 10], [10, 10, 11], [20, 20, 20], [20, 20, 21], [20, 21, 22],
    ]  # fmt: skip
    assert batch.history.actions[..., 0].tolist() == [[-1, -1], [-1, 1], [-1, -1], [-1, 3], [3, 4]]
    assert (batch.history_mask == (batch.history.actions[..., 0] >= 0)).all()
    following = np.where(batch.mask, batch.observations[..., 0], 0)
    assert following.tolist() == [[11, 12], [12, 0], [21, 22], [22, 23], [23, 0]]
    assert batch.terminated[:, 0].tolist() == [False, True, False, False, False]
    assert batch.rewards[:, 0].tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5])


def rows_of(pool):
    return set(pool.rows[: pool.size].tolist())


def test_an_eighth_is_held_out_in_blocks_that_never_change_sides():
    replay = Replay(CODECS, 640, HeldOut())
    replay.extend([episode(np.arange(129))])
    before = replay.buffer()
    assert rows_of(before.held_out) == {*range(56, 64), *range(120, 128)}
    replay.extend([episode(np.arange(33))] * 16)
    after = replay.buffer()
    assert (after.held_out.size, after.training.size) == (80, 560)
    assert rows_of(before.held_out) <= rows_of(after.held_out)
    assert not rows_of(after.held_out) & rows_of(after.training)


@pytest.mark.parametrize(("share", "expected"), [(None, 0.9), (0.25, 0.25), (0.0, 0.0)])
def test_initial_episodes_get_their_share_of_the_draws(share, expected):
    replay = Replay(CODECS, 100, HeldOut(0), share)
    replay.extend([episode(np.zeros(91))], initial=True)
    replay.extend([episode(np.ones(11))])
    buffer = jax.device_put(replay.buffer())
    rows = np.asarray(jax.jit(lambda pool: pool.draw(jax.random.key(0), 9000))(buffer.training))
    assert (rows < 91).mean() == pytest.approx(expected, abs=0.02)
    assert set(rows) >= set(range(91, 101))
    assert not {90, 101} & set(rows)  # An episode's last observation begins no step.


@pytest.mark.parametrize(
    ("rewards", "terminated", "expected"),
    [
        ([-1, -1], False, False),
        ([-1, -1], True, True),
        ([0, 0], True, False),
        ([0, 1], False, True),
    ],
)
def test_whether_the_data_shows_that_anything_matters(rewards, terminated, expected):
    recorded = episode([0, 1, 2], rewards=rewards, terminated=terminated)
    assert replay_of(CODECS, [recorded]).buffer().has_signal == expected


def test_a_buffer_that_cannot_fit_is_refused_with_the_figure():
    with pytest.raises(UsageError, match=r"1,000,000,000,000 steps need [\d,.]+ GB"):
        Replay(CODECS, 10**12, HeldOut())


@pytest.mark.parametrize(("recency", "expected"), [(0, 0.5), (1, 0.75), (2, 0.875)])
def test_the_share_of_draws_from_the_newer_half(recency, expected):
    replay = Replay(CODECS, 100, HeldOut(0), recency=recency)
    replay.extend([episode(np.arange(101))])
    rows = jax.device_put(replay.buffer().training).draw(jax.random.key(0), 20_000)
    assert (rows >= 50).mean() == pytest.approx(expected, abs=0.01)


def test_rewards_are_clipped_for_learning_and_a_full_buffer_grows():
    replay, recorded = (
        Replay(CODECS, 1, HeldOut(), reward_clip=1),
        episode(range(4), None, [5, 0.5, -2]),
    )
    replay.extend([recorded] * 3)
    table, rows = replay.buffer().table, replay.buffer().steps.all()
    assert table.rewards[rows].tolist() == [1, 0.5, -1] * 3
    assert table.observations[rows, 0].tolist() == [0, 1, 2] * 3
    assert recorded.arrays["rewards"].tolist() == [5, 0.5, -2]


def test_nothing_that_is_measured_sees_a_held_out_step():
    def measured(shock):
        seen, rewards = np.arange(65.0), np.ones(64)
        seen[57:] += shock  # Steps 56 to 63 are held out.
        rewards[56:] += shock
        replay = replay_of(CODECS, [episode(seen, rewards=rewards)], held_out=0.125)
        return replay.statistics(), replay.buffer().reward_scale

    np.testing.assert_equal(measured(0), measured(1000))
    assert measured(1000)[0].observations.high == 56


def test_pieces_of_interleaved_streams_join_into_their_episodes():
    def piece(stream, first, last, continues):
        seen = 100 * stream + np.arange(first, last + 1)
        return episode(seen, rewards=seen[1:])._replace(stream=stream, continues=continues)

    replay = Replay(CODECS, 20, HeldOut(0))
    replay.extend([piece(1, 0, 2, False), piece(2, 0, 3, False), piece(3, 0, 1, False)])
    before = replay.buffer()
    kept, used = jax.tree.map(np.copy, before.table), replay.rows
    replay.extend([piece(1, 2, 4, True), piece(2, 3, 4, True), piece(1, 4, 5, True)])
    table, rows = jax.device_put(replay.buffer().table), replay.buffer().steps.all()
    seen = np.array(table.observations[rows, 0], int)
    assert seen.tolist() == [100, 101, 200, 201, 202, 300, 102, 103, 203, 104]  # As they came.
    assert (table.rewards[rows] == seen + 1).all()
    batch = table.batch(rows, frames=3, steps=3)
    first, last = seen // 100 * 100, np.array([0, 105, 204, 301])[seen // 100]
    path = np.clip(seen[:, None] + np.arange(-2, 4), first[:, None], last[:, None])
    assert (np.hstack([batch.history.observations, batch.observations])[..., 0] == path).all()
    assert (batch.mask == (seen[:, None] + np.arange(3) < last[:, None])).all()
    assert (batch.history_mask == (batch.history.actions[..., 0] == 0)).all()
    # The earlier buffer is as it was.
    np.testing.assert_equal(*(jax.tree.map(lambda x: x[:used], x) for x in (before.table, kept)))


def test_a_crowd_of_spikes_is_calmed_but_not_flags_or_slow_readings():
    generator, steps = np.random.default_rng(0), np.arange(800)[:, None]
    rare = generator.random((800, 60)) < 0.1
    spikes, flags = rare[:, :30] * generator.random((800, 30)), rare[:, 30:]
    slow = np.maximum(np.sin(steps / 50) - 0.8, 0) / 0.2
    values = np.hstack([generator.normal(size=(800, 1)), slow, flags, spikes])
    seen, changes = Summary.of(values), Summary.of(np.diff(values, axis=0))
    scales = Statistics(seen, changes, seen, seen).spike_scaled().observations.deviation
    assert scales[0] == pytest.approx(1, abs=0.1)
    assert ((scales[1:32] > 1) & (scales[1:32] < 2.5)).all()
    assert (scales[32:] > 10).all()
