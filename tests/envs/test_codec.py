import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

from simple_rl import UsageError
from simple_rl.spaces.codec import Codec
from simple_rl.spaces.structure import from_json, to_json

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
arrays = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)


@st.composite
def boxes(draw):
    shape, random = draw(shapes), np.random.default_rng(draw(st.integers(0, 99)))
    dtype = draw(st.sampled_from([np.float16, np.float32, np.float64, np.int32, np.uint8]))
    size = draw(st.sampled_from([1e-6, 1, 1e6])) if dtype in (np.float32, np.float64) else 100
    low = random.uniform(0 if dtype == np.uint8 else -size, size, shape)
    high = low + random.uniform(0, size, shape) * draw(st.booleans())
    return spaces.Box(np.array(low).astype(dtype), np.array(high).astype(dtype), shape, dtype)


@st.composite
def multi_discretes(draw):
    shape, random = draw(arrays), np.random.default_rng(draw(st.integers(0, 99)))
    return spaces.MultiDiscrete(random.integers(1, 5, shape), start=random.integers(-9, 9, shape))


any_space = st.recursive(
    boxes()
    | multi_discretes()
    | st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-9, 9))
    | st.builds(spaces.MultiBinary, arrays | st.integers(1, 3))
    | st.builds(lambda shape: spaces.Box(0, 1, shape, bool), arrays),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.text("ab é", max_size=2), inner, min_size=1, max_size=3).map(
            spaces.Dict
        )
    ),
    max_leaves=5,
)


@given(any_space, st.sampled_from(["observations", "actions"]), st.integers(0, 99))
def test_a_member_comes_back(space, role, seed):
    space.seed(seed)
    codec, member = Codec(space, role), space.sample()
    before = codec.split(member)
    back = codec.decode(codec.encode_one(before))
    assert back in space
    for name, value in codec.split(back).items():
        np.testing.assert_allclose(
            value, before[name], atol=1e-5 * np.abs(before[name]).max() + 1e-12, rtol=1e-3
        )


@given(any_space, st.integers(0, 99), st.sampled_from([1, 1e6]))
def test_whatever_a_policy_gives_is_a_member(space, seed, reach):
    codec = Codec(space, "actions")
    flat = codec.layout.uniform(np.random.default_rng(seed))
    flat[: codec.layout.reals] *= reach
    assert codec.decode(flat) in space


@given(any_space)
def test_a_space_survives_json(space):
    assert from_json(json.loads(json.dumps(to_json(space), allow_nan=False))) == space


def test_half_infinite_bounds_survive_json():
    space = spaces.Box(np.array([-np.inf, 0.1]), np.array([1, np.inf]), dtype=np.float64)
    assert from_json(json.loads(json.dumps(to_json(space), allow_nan=False))) == space


def test_lopsided_bounds_are_reached_exactly():
    space = spaces.Box(np.array([-1e3, 0.1]), np.array([10, 0.3]), dtype=np.float64)
    codec = Codec(space, "actions")
    np.testing.assert_allclose(codec.decode(np.float32([-1, 1])), [-1e3, 0.3], rtol=1e-15)
    np.testing.assert_allclose(codec.decode(np.float32([0, 0])), [-495, 0.2])


def test_reals_come_first_and_classes_count_from_zero():
    space = spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(-9, 9, (2,))])
    codec, member = Codec(space, "observations"), (7, np.float32([1.5, -2]))
    assert codec.encode_one(codec.split(member)).tolist() == [1.5, -2, 2]
    assert data_equivalence(codec.decode(np.float32([1.5, -2, 2])), member)
    assert codec.trace(np.float32([1.5, -2, 2]))[0] == 7


def nest(depth):
    return spaces.Tuple([nest(depth - 1)]) if depth else spaces.Discrete(2)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Text(5), "Text.*is not supported; wrap the env"),
        (spaces.Box(0, np.inf, (1,)), "is unbounded; declare the range"),
        (spaces.Discrete(10**12), "1,000,000,000,000 numbers and classes"),
        (spaces.Dict(), "have 0 numbers"),
        (nest(17), "limit of 16"),
    ],
)
def test_what_is_not_supported_is_refused(space, expected):
    with pytest.raises(UsageError, match=expected):
        Codec(space, "actions")
