import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from simple_rl import UsageError
from simple_rl.data.importing import read_episodes
from simple_rl.spaces.codec import Codecs

CODECS = Codecs.of(spaces.Dict(x=spaces.Box(-99, 99, (1,))), spaces.Discrete(2, start=1))
LOG = {
    "observations/x": [[0.0], [1], [5], [6], [20]],
    "next_observations/x": [[1.0], [2], [6], [7], [21]],
    "actions": [1, 2, 1, 1, 2],
    "rewards": [1, 2, 3, 4, 5],
    "terminations": [0, 1, 0, 0, 0],
    "truncations": [False] * 5,
}


def read(tmp_path, changes):
    arrays = {name: value for name, value in (LOG | changes).items() if value is not None}
    np.savez_compressed(tmp_path / "log.npz", **arrays)
    return episodes_of(str(tmp_path / "log.npz"))


def episodes_of(source, codecs=CODECS):
    return [each for bundle in read_episodes(source, codecs) for each in bundle.split()]


def test_a_log_is_split_at_ends_and_at_gaps(tmp_path):
    episodes = read(tmp_path, {"actions": np.array(LOG["actions"], float)})
    observations = [each.arrays["observations/x"].ravel().tolist() for each in episodes]
    assert observations == [[0, 1, 2], [5, 6, 7], [20, 21]]
    assert [each.terminated for each in episodes] == [True, False, False]
    assert [each.arrays["rewards"].tolist() for each in episodes] == [[1, 2], [3, 4], [5]]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"observations/x": np.zeros((5, 3))}, r"observations/x has shape \(5, 3\).*\(5, 1\)"),
        ({"next_observations/x": np.zeros((4, 1))}, r"next_observations/x has shape \(4, 1\)"),
        ({"actions": [0, 1, 1, 1, 1]}, "actions holds 0 in row 0, outside Discrete"),
        ({"actions": [1.5, 1, 1, 1, 1]}, "actions holds 1.5"),
        ({"rewards": [0, 0, 0, np.nan, 0]}, "rewards holds nan in row 3"),
        ({"rewards": [1, 2]}, r"rewards has shape \(2,\)"),
        ({"terminations": None}, "terminations is missing"),
        ({"rewards": np.array([{}] * 5)}, "allow_pickle=False"),
    ],
)
def test_data_that_does_not_fit_is_refused(tmp_path, changes, expected):
    with pytest.raises(UsageError, match=f"log.npz: .*{expected}"):
        read(tmp_path, changes)


def test_other_shapes_names_and_formats_read_alike(tmp_path):
    loose = {"rewards": np.c_[LOG["rewards"]], "actions": np.c_[LOG["actions"]]}
    loose |= {"terminals": LOG["terminations"], "timeouts": LOG["truncations"]}
    loose |= {"terminations": None, "truncations": None}
    expected = read(tmp_path, {})
    np.testing.assert_equal(read(tmp_path, loose | {"infos": np.array([{}] * 5)}), expected)
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update({name: x for name, x in (LOG | loose).items() if x is not None})
    np.testing.assert_equal(episodes_of(str(tmp_path / "log.hdf5")), expected)
    with pytest.raises(UsageError, match=r"it is a table\. Give it with --log"):
        episodes_of("log.csv")


@pytest.mark.parametrize(("shift", "cause"), [(0, "equals observations"), (1, "a rounded copy")])
def test_next_observations_that_would_cut_every_row_off(tmp_path, shift, cause):
    seen = np.random.default_rng(0).normal(size=(41, 1)).astype(np.float32)
    after = seen[1:].astype(np.float16) if shift else seen[:-1]
    columns = {name: np.zeros(40) for name in ("rewards", "terminations", "truncations")}
    columns |= {"observations/x": seen[:-1], "next_observations/x": after, "actions": [1] * 40}
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, columns)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    recorded = EpisodeBuffer(
        observations={"x": np.float32([[0], [1], [2]])},
        actions=np.array([1, 2]),
        rewards=[0.5, 1.5],
        terminations=[False, True],
        truncations=[False, False],
    )
    observations, actions = (codec.space for codec in CODECS)
    minari.create_dataset_from_buffers(
        "mine/log-v0", [recorded], observation_space=observations, action_space=actions
    )
    [episode] = episodes_of("mine/log-v0")
    assert episode.terminated
    np.testing.assert_equal(
        episode.arrays,
        {"observations/x": [[0], [1], [2]], "actions": [1, 2], "rewards": [0.5, 1.5]},
    )
    with pytest.raises(UsageError, match="no folder, file or local Minari data set"):
        read_episodes("mine/other-v0", CODECS)
    other = Codecs.of(CODECS.observation.space, spaces.Discrete(5, start=1))
    with pytest.raises(UsageError, match="recorded in the space Discrete"):
        read_episodes("mine/log-v0", other)


def test_rows_without_next_observations(tmp_path):
    ends = {"terminals": np.arange(7) == 1, "timeouts": np.isin(np.arange(7), (2, 4))}
    rows = {
        "observations/x": np.arange(7.0)[:, None],
        "rewards": np.arange(7.0),
        "actions": [1] * 7,
    }
    np.savez(tmp_path / "rows.npz", **rows, **ends)
    [batch] = read_episodes(str(tmp_path / "rows.npz"), CODECS)
    assert batch.arrays["observations/x"].ravel().tolist() == [0, 1, 1, 3, 4, 5, 6]
    assert (batch.arrays["rewards"].tolist(), batch.lengths.tolist()) == ([0, 1, 3, 5], [2, 1, 1])
    assert batch.terminated.tolist() == [True, False, False]
