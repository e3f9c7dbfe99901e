"""Each form is really run, beside `load_policy`, over whole episodes."""

import ctypes
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from PIL import Image

import simple_rl
from simple_rl.api import export
from simple_rl.envs.making import Env
from simple_rl.logs.columns import Columns
from simple_rl.logs.settings import Log
from simple_rl.nets.transformer import Transformer
from simple_rl.policies.architectures import MLPPolicy, TransformerPolicy
from simple_rl.policies.controller import Controller
from simple_rl.policies.convolutional import ConvolutionalPolicy
from simple_rl.policies.incremental import IncrementalPolicy
from simple_rl.policies.range_check import DataRange
from simple_rl.policies.saved import policy_bytes
from simple_rl.policies.squashed import SquashedPolicy
from simple_rl.policies.video import VideoPolicy
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.images import Framing, Images
from simple_rl.spaces.limits import Limits
from simple_rl.spaces.structure import leaves
from simple_rl.storage import trees
from tests.support import ROOT, cli

STRICT = [
    "-std=c99",
    "-pedantic",
    "-Wall",
    "-Wextra",
    "-Wconversion",
    "-Wdouble-promotion",
    "-Werror",
]
NASTY = 'T "1" */ ??/\n°C\\'
NUMBER = spaces.Box(-np.inf, np.inf, ())
NESTED = spaces.Dict([("z", spaces.Discrete(3, start=-1)), ("a", spaces.Box(-2, 2, (2, 2)))])
MIXED = spaces.Dict(
    [
        ("gear", spaces.MultiDiscrete([2, 3], start=[5, 0])),
        ("push", spaces.Box(np.float32([-100, 2]), np.float32([10, 2.5]))),
        ("count", spaces.Box(0, 40, (1,), int)),
    ]
)
ROBOT = spaces.Dict(
    [
        ("wrist", spaces.Box(0, 1, (8, 9), np.uint8)),
        ("angles", spaces.Box(-2, 2, (2,))),
        ("head", spaces.Box(0, 255, (12, 8, 3), np.uint8)),
    ]
)


def plant():
    seen = spaces.Dict([(name, NUMBER) for name in (NASTY, "flow", "aim")])
    codecs = Codecs.of(seen, spaces.Dict(valve=spaces.Box(0, 100, ())), given=["flow", "aim"])
    log = Log(actions=("valve",), measured=(NASTY,), given=("flow",), track={NASTY: "aim"})
    Columns.of(log, codecs).mark(log, codecs.observation, ())
    return limited(codecs, {"valve": 3}, {NASTY: (None, 0.5)})


def limited(codecs, rate, observations=None):
    Limits(rate, observations or {}).mark(codecs)
    return codecs


CASES = {
    "mlp": lambda: (MLPPolicy(width=8, frames=3), Codecs.of(NESTED, MIXED)),
    "squashed, with a rate and a mask": lambda: (
        SquashedPolicy(width=8, frames=3),
        limited(Codecs.of(NESTED, MIXED, mask_beside=True), {"push": 0.2, "count": 2}),
    ),
    "transformer": lambda: (
        TransformerPolicy(Transformer(8, history=2, width=8, depth=1)),
        Codecs.of(NESTED, spaces.Box(-1, 1, (2,))),
    ),
    "controller": lambda: (Controller(4, 8), plant()),
    "incremental": lambda: (IncrementalPolicy(8), plant()),
    "cameras and sensors, with a mask": lambda: (
        ConvolutionalPolicy(convolutions=((4, 3, 2),), width=8),
        Codecs.of(ROBOT, MIXED, Images(9), mask_beside=True),
    ),
    "squashed, with cameras and sensors": lambda: (
        SquashedPolicy(width=8, frames=2, convolutions=((4, 3, 2),)),
        Codecs.of(ROBOT, spaces.Box(-1, 1, (2,)), Images(9)),
    ),
    "glimpse": lambda: (
        SquashedPolicy(width=8, frames=2, convolutions=((4, 3, 1),), patch=3, glimpse=(1, 3)),
        Codecs.of(spaces.Box(0, 255, (12, 10, 3), np.uint8), spaces.Box(0, 1, (2,)), Images()),
    ),
    "video": lambda: (
        VideoPolicy(frames=2, channels=3, levels=2, width=8),
        Codecs.of(spaces.Box(0, 255, (12, 10), np.uint8), spaces.Box(0, 1, (2,)), Images()),
    ),
    "images": lambda: (
        ConvolutionalPolicy(convolutions=((4, 3, 2), (4, 3, 1)), width=8),
        Codecs.of(
            spaces.Box(0, 255, (3, 24, 16), np.uint8), spaces.Box(0, 1, (2,)), Images(12, True)
        ),
    ),
}


def saved(path, settings, codecs, seen=None, log=None):
    """With weights large enough that the actions vary."""
    generator = np.random.default_rng(0)
    weights = jax.tree.map(
        lambda x: x + generator.normal(0, 0.1, np.shape(x)).astype("f"),
        settings.create(codecs.layouts, generator),
    )
    seen = seen or DataRange(*np.full((2, codecs.layouts.observation.reals), [[-1e9], [1e9]]))
    arrays = trees.to_arrays(weights)
    path.write_bytes(policy_bytes(arrays, settings, codecs, 0.0, Env(), seen, log))
    return path


def flat(space, value):
    parts = [(value[path[0]] if path else value) for path, _ in leaves(space, listed=True)]
    return np.concatenate([np.ravel(part) for part in parts]).astype(np.float32)


def in_onnx(policy, folder):
    [path] = export(policy, folder / "policy.onnx")
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)

    def step(state, observation):
        """The middle row of a batch, between rows that must not disturb it."""
        rows = {"observation": observation, "state": state}
        batch = {name: np.stack([x * np.nan, x, np.zeros_like(x)]) for name, x in rows.items()}
        action, following, refused = session.run(None, batch)
        assert np.isfinite(action).all()
        state[:] = following[1]
        return action[1], bool(refused[1, 0])

    return step, session.get_inputs()[1].shape[1]


def in_c(policy, folder):
    source, header = export(policy, folder / "policy.c")
    library = folder / "policy.so"
    subprocess.run(
        ["cc", *STRICT, "-O1", "-shared", "-fPIC", source, "-lm", "-o", library], check=True
    )
    sizes = dict(
        x.split()[1:3]
        for x in header.read_text().splitlines()
        if x.startswith("#define POLICY_") and len(x.split()) > 2
    )
    act = ctypes.CDLL(library).policy_act

    def step(state, observation):
        action = np.zeros(int(sizes["POLICY_ACTIONS"]), np.float32)
        return action, bool(act(state.ctypes, observation.ctypes, action.ctypes))

    return step, int(sizes["POLICY_STATE"])


@pytest.mark.parametrize("form", [in_onnx, in_c])
@pytest.mark.parametrize("case", CASES)
def test_a_form_agrees_over_whole_episodes_and_shrugs_off_bad_input(tmp_path, case, form):
    path = saved(tmp_path / "policy.safetensors", *CASES[case]())
    policy, (step, size) = simple_rl.load_policy(path), form(path, tmp_path)
    seeing, acting, generator = (
        policy.observation_space,
        policy.action_space,
        np.random.default_rng(0),
    )
    seeing.seed(0), acting.seed(0)
    span = np.ptp([flat(acting, acting.sample()) for _ in range(200)], axis=0)
    taken = []
    for standing in (None, acting.sample()):
        policy.reset(action=standing)
        state = np.zeros(size, np.float32)
        if standing is not None:
            state[: len(span) + 1] = [2, *flat(acting, standing)]
        for number in range(40):
            observation = seeing.sample()
            mask = generator.integers(2, size=5) if "mask" in case else None
            entries = np.float32([*flat(seeing, observation), *([] if mask is None else mask)])
            if number % 9 == 1:
                bad, before = entries.copy(), state.copy()
                bad[number % len(bad)] = [np.nan, np.inf, -np.inf][number % 4 % 3]
                held, refused = step(state, bad)
                assert refused
                assert (held == taken[-1]).all()
                assert (state == before).all()
            applied = acting.sample() if number % 7 == 4 else None
            if applied is not None:
                state[1 : len(span) + 1] = flat(acting, applied)
            action, refused = step(state, entries)
            assert not refused
            taken.append(action)
            expected = flat(acting, policy(observation, mask, applied))
            assert (abs(action - expected) <= 1e-4 * span).all()
    assert (np.ptp(taken, axis=0) > 0.01 * span).all()


def test_names_stay_text_and_keep_their_order(tmp_path):
    path = saved(tmp_path / "policy.safetensors", *CASES["controller"]())
    result = cli("export", path, "--output", tmp_path / "policy.c")
    assert result.stdout.split() == [str(tmp_path / name) for name in ("policy.c", "policy.h")]
    (tmp_path / "names.c").write_text(
        '#include <stdio.h>\n#include "policy.h"\nint main(void) {\n'
        "const char *names[] = POLICY_OBSERVATION_NAMES;\n"
        'return printf("%s|%s|%s", names[0], names[1], names[2]) < 0; }\n'
    )
    subprocess.run(["cc", *STRICT, "names.c"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out", encoding="utf-8") == f"{NASTY}|flow|aim"
    [model] = export(path, tmp_path / "policy.onnx")
    names = {each.key: json.loads(each.value) for each in onnx.load(model).metadata_props}
    assert (names["observation"], names["action"]) == ([NASTY, "flow", "aim"], ["valve"])
    assert (names["bounds"], names["rates"]) == ([[0, 100]], [3])


def test_a_fixed_batch_leaves_no_shape_to_be_computed(tmp_path):
    path = saved(tmp_path / "policy.safetensors", *CASES["controller"]())
    free, fixed = tmp_path / "free.onnx", tmp_path / "fixed.onnx"
    export(path, free), cli("export", path, "--output", fixed, "--batch", "2")
    graph = onnx.shape_inference.infer_shapes(onnx.load(fixed), strict_mode=True).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    assert all(side.dim_value for x in values for side in x.type.tensor_type.shape.dim)
    inputs = {
        "observation": np.float32([[0.1, 1, 0.3], [np.nan, 1, 0.3]]),
        "state": np.zeros((2, graph.input[1].type.tensor_type.shape.dim[1].dim_value), "f"),
    }
    results = [onnxruntime.InferenceSession(x).run(None, inputs) for x in (free, fixed)]
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), *results)
    with pytest.raises(simple_rl.UsageError, match=r"only an \.onnx file has a batch"):
        export(path, tmp_path / "policy.c", batch=1)


def test_the_examples_run(tmp_path):
    path = saved(tmp_path / "policy.safetensors", *CASES["controller"]())
    export(path, tmp_path / "policy.c"), export(path, tmp_path / "policy.onnx")
    shutil.copy(ROOT / "docs/examples/control.c", tmp_path)
    subprocess.run(["cc", *STRICT, "control.c", "policy.c", "-lm"], cwd=tmp_path, check=True)
    policy, rows = simple_rl.load_policy(path), [(0.1, 1, 0.3), (0.2, 1, 0.3)]
    expected = [policy({NASTY: x, "flow": y, "aim": z})["valve"].item() for x, y, z in rows]
    lines = "".join(" ".join(map(str, row)) + "\n" for row in rows)
    for command in (["./a.out"], [sys.executable, ROOT / "docs/examples/control.py"]):
        printed = subprocess.check_output(command, cwd=tmp_path, input=lines, text=True)
        assert list(map(float, printed.split())) == pytest.approx(expected, abs=1e-2)


def test_what_cannot_be_exported_is_refused_by_name(tmp_path):
    settings, codecs = CASES["mlp"]()
    own = saved(tmp_path / "own.safetensors", type("Mine", (MLPPolicy,), {})(), codecs)
    with pytest.raises(simple_rl.UsageError, match="'Mine', which is not built in"):
        export(own, tmp_path / "policy.c")
    (tmp_path / "main.h").write_text("the user's own")
    with pytest.raises(simple_rl.UsageError, match=r"main\.h is no header of ours"):
        export(saved(own, settings, codecs), tmp_path / "main.c")
    with pytest.raises(simple_rl.UsageError, match=r"ends in \.onnx or \.c"):
        export(own, tmp_path / "policy.txt")


@pytest.mark.parametrize(
    ("shape", "images"),
    [((21, 16, 3), Images((5, 7), grey=True)), ((2, 3, 20, 20), Images(9)), ((10, 10), Images())],
)
def test_frames_in_arithmetic_are_pillows(shape, images):
    framing = Framing(space := spaces.Box(0, 255, shape, np.uint8, seed=0), images)
    image = space.sample()
    planes = np.moveaxis(image, -1, 0) if shape[-1] == 3 else image.reshape(-1, *shape[-2:])
    size = framing.shape.width, framing.shape.height
    resized = [Image.fromarray(np.float32(x)).resize(size, Image.BILINEAR) for x in planes]
    expected = np.stack(resized, axis=-1)
    expected = expected @ [[0.299], [0.587], [0.114]] if images.grey else expected
    assert abs(framing.frame(image) - expected).max() < 0.51
