import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from simple_rl import UsageError
from simple_rl.data.batches import History
from simple_rl.nets.serializers import Serializer, Serializers
from simple_rl.spaces.codec import Codec
from simple_rl.spaces.layouts import Layout


def test_digits_on_paper():
    serializer = Serializer(Layout((0, -np.inf, 3), (1, np.inf, 3), (4,)), 4, 2, (-8, 8))
    symbols = serializer.encode(np.float32([[0.7, 100, 3, 2], [1, -8, 3, 0]]))
    assert symbols.tolist() == [[2, 3, 3, 3, 0, 0, 2], [3, 3, 0, 0, 0, 0, 0]]
    assert serializer.decode(symbols)[0].tolist() == [11.5 / 16, 7.5, 3, 2]
    assert serializer.significance.tolist() == [0, 1, 0, 1, 0, 1, 0]


@settings(max_examples=8)
@given(st.sampled_from([(5, 1), (5, 3), (64, 2)]), st.integers(0, 99))
def test_a_member_comes_back_within_half_a_bin(sizes, seed):
    grid = spaces.MultiDiscrete([[2, 5]], start=[[-3, 4]])
    space = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-2, 6, (2,)), grid], seed=seed)
    codec, member = Codec(space, "observations"), space.sample()
    serializer = Serializer(codec.layout, *sizes)
    symbols = serializer.encode(codec.encode_one(codec.split(member)))
    back = codec.decode(np.asarray(serializer.decode(symbols)))
    assert (symbols < serializer.choices).all()
    assert (back[0], back[2].tolist()) == (member[0], member[2].tolist())
    np.testing.assert_allclose(back[1], member[1], atol=4 / sizes[0] ** sizes[1] + 1e-6)


def test_observations_and_actions_interleave():
    serializers = Serializers(
        Serializer(Layout(classes=(9, 9)), 9), Serializer(Layout(classes=(9,)), 9)
    )
    history = History(np.float32([[[1, 2], [4, 5], [7, 8]]]), np.float32([[[3], [6]]]))
    assert serializers.encode(history).tolist() == [[1, 2, 3, 4, 5, 6, 7, 8]]


def test_too_many_classes_are_refused():
    with pytest.raises(UsageError, match="4 symbols cannot hold a discrete dimension of 5"):
        Serializer(Layout(classes=(5,)), 4)
