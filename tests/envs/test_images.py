import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from simple_rl import UsageError
from simple_rl.envs import making
from simple_rl.spaces import images
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.images import Images, looks_like_image


def codec_of(space, **settings):
    return Codecs.of(space, spaces.Discrete(2), Images(**settings)).observation


def frame_of(codec, image):
    return codec.encode_one(codec.split(image))


@pytest.mark.parametrize(
    ("shape", "dtype", "high", "expected"),
    [
        ((210, 160, 3), np.uint8, 255, (48, 37, 3, 256)),
        ((3, 60, 120), np.float32, 1, (24, 48, 3, 256)),
        ((30, 20), np.uint8, 255, (30, 20, 1, 256)),
        ((10, 10, 10), bool, 1, (10, 10, 10, 2)),
        ((8, 8, 12), np.int64, 1, (8, 8, 12, 2)),
        ((96, 96), bool, 1, (48, 48, 1, 256)),
    ],
)
def test_the_frames_of_each_kind_of_image(shape, dtype, high, expected):
    space = spaces.Box(0, high, shape, dtype, seed=0)
    codec = codec_of(space)
    assert looks_like_image(space)
    assert codec.layout.frame == expected
    brightest = frame_of(codec, np.full(shape, high, dtype))
    assert brightest.dtype == np.uint8
    assert (brightest == expected[-1] - 1).all()
    assert codec.decode(frame_of(codec, space.sample())) in space


@pytest.mark.parametrize(
    "space",
    [spaces.Box(0, 255, (4, 4), np.uint8), spaces.Box(-1, 1, (64, 64)), spaces.Box(0, 1, (10, 10))],
)
def test_small_grids_and_signed_numbers_count_as_vectors(space):
    assert not looks_like_image(space)


@given(st.integers(4, 30), st.integers(4, 30), st.integers(0, 99))
def test_the_order_of_the_axes_and_the_type_change_no_frame(height, width, seed):
    image = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    last = codec_of(spaces.Box(0, 255, image.shape, np.uint8), size=9)
    first = codec_of(spaces.Box(0, 1, (3, height, width)), size=9)
    frame = frame_of(last, image)
    assert (frame_of(first, np.moveaxis(image, -1, 0) / 255) == frame).all()
    assert (frame_of(first, frame) == frame).all()  # As when stored episodes are read again.


@pytest.mark.parametrize(
    ("height", "width", "size", "grey"), [(200, 90, 48, True), (8, 8, 4, False), (7, 64, 9, False)]
)
def test_the_arithmetic_that_is_exported_makes_the_same_frame(height, width, size, grey):
    space = spaces.Box(0, 255, (height, width, 3), np.uint8, seed=size)
    framing, image = (
        codec_of(space, size=(size, size), grey=grey).cameras[0].framing,
        space.sample(),
    )
    apart = np.int16(jax.jit(framing.frame)(np.float32(image))) - framing.frame(image)
    assert abs(apart).max() <= 1
    assert np.count_nonzero(apart) <= 1  # A sum's order may still decide a rare one.


def test_shrinking_keeps_a_dots_light_and_its_place():
    codec = codec_of(spaces.Box(0, 255, (40, 40, 3), np.uint8), size=10, grey=True)
    for column in range(16, 21):
        image = np.zeros((40, 40, 3), np.uint8)
        image[16:20, column : column + 2] = 255
        light = frame_of(codec, image).sum((0, 2))
        assert light.sum() == pytest.approx(255 * 8 / 16, abs=3)
        assert light @ (np.arange(10) + 0.5) / light.sum() == pytest.approx(
            (column + 1) / 4, abs=0.03
        )


def test_cameras_of_any_size_share_a_frame_and_come_back_whole():
    space = spaces.Tuple(
        [
            spaces.Box(0, 1, (8, 12), np.uint8),
            spaces.Dict(gear=spaces.Discrete(3, start=1), grid=spaces.Box(-1, 1, (2, 2))),
            spaces.Box(0, 255, (10, 9, 3), np.uint8),
        ],
        seed=0,
    )
    codec, value = codec_of(space), space.sample()
    seen = codec.encode_one(codec.split(value))
    assert seen["vector"].tolist() == [*value[1]["grid"].ravel(), value[1]["gear"] - 1]
    assert seen["frame"].shape == (10, 12, 4)
    assert (seen["frame"][:8, :, 0] == 255 * value[0]).all()
    assert (seen["frame"][:, :9, 1:] == value[2]).all()
    np.testing.assert_equal(codec.decode(seen), value)


def test_beside_a_camera_a_bounded_depth_map_is_one_too():
    eye, depth = spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Box(0.1, 9, (16, 16))
    layout = codec_of(spaces.Dict(eye=eye, depth=depth)).layout
    assert (layout.shape, layout.mixed) == ((16, 16, 4), False)
    with pytest.raises(UsageError, match="need images"):
        codec_of(spaces.Dict(a=spaces.Box(0, 1, (3, 3)), b=spaces.Discrete(2)))


def test_the_atari_protocol_against_the_bare_emulator():
    env = making.maker(making.Env("ALE/Boxing-v5", atari_100k=True))()
    bare = gymnasium.make("ALE/Boxing-v5", frameskip=1, repeat_action_probability=0.0)
    no_ops = [env.reset(seed=seed)[1]["episode_frame_number"] for seed in range(4)]
    assert len(set(no_ops)) > 1
    assert all(1 <= count <= 30 for count in no_ops)
    bare.reset(seed=3)
    for _ in range(no_ops[-1]):
        bare.step(0)
    for action in np.random.default_rng(0).integers(18, size=150):
        screens, rewards, *_ = zip(*(bare.step(action) for _ in range(4)), strict=True)
        screen, reward, *_ = env.step(action)
        assert (screen == np.maximum(screens[2], screens[3])).all()
        assert reward == sum(rewards)
    with pytest.raises(UsageError, match="ALE/Pong-v5"):
        making.maker(making.Env("CartPole-v1", atari_100k=True))()


def test_a_sticky_action_does_not_outlive_a_minatar_episode():
    env = making.maker(making.Env("MinAtar/Breakout-v1", {"sticky_action_prob": 0.5}))()
    for seed in range(10):
        frames = []
        for before in (1, 2):
            env.reset(seed=0)
            for _ in range(4):
                env.step(before)
            env.reset(seed=seed)
            frames.append(env.step(0)[0])
        assert (frames[0] == frames[1]).all()


@pytest.mark.parametrize("shape", [(4, 16, 16, 3), (4, 3, 16, 16)])
def test_images_that_the_user_stacked_become_channels(shape):
    space = gymnasium.spaces.Box(0, 255, shape, np.uint8, seed=0)
    framing, stack = images.Framing(space, images.Images()), space.sample()
    assert images.looks_like_image(space)
    newest = stack[-1] if shape[-1] == 3 else stack[-1].transpose(1, 2, 0)
    np.testing.assert_array_equal(framing.frame(stack)[..., -3:], newest)
    np.testing.assert_array_equal(framing.image(framing.frame(stack)), stack)
