"""No input, state or standing position gets an action past its bounds or its rate."""

import re
import subprocess

import numpy as np
import onnx
import pytest

import simple_rl
from simple_rl.api import export
from simple_rl.policies.range_check import DataRange
from simple_rl.policies.saved import with_verdict
from tests.export.test_export import CASES, NASTY, in_c, in_onnx, saved

ODD = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, -9999, 0, 1, 2, 1.3, 50, 100.0001, 1e6]
# A case's actions as the forms list them: the least, the greatest, and the rate.
LIMITS = {
    "controller": [(0, 100, 3)],
    "squashed, with a rate and a mask": [
        *((5, 6, np.inf), (0, 2, np.inf)),
        *((-100, 10, 0.2), (2, 2.5, 0.2), (0, 40, 2)),
    ],
}


def spoiled(generator, values, odds):
    odd = generator.choice(ODD, len(values))
    return np.where(generator.random(len(values)) < odds, odd, values).astype(np.float32)


def in_python(path, _):
    policy = simple_rl.load_policy(path)

    def step(state, observation):
        if state[0] == 2:
            policy.reset(action={"valve": state[1]})
        state[0] = 1
        try:
            action, refused = policy(dict(zip((NASTY, "flow", "aim"), observation, strict=True))), 0
        except ValueError as error:
            action, refused = error.action, 1
        return np.array([action["valve"]]), bool(refused)

    return step, 2


@pytest.mark.parametrize(
    ("case", "form"),
    [*((x, f) for x in LIMITS for f in (in_c, in_onnx)), ("controller", in_python)],
)
def test_bounds_and_rates_hold_whatever_comes_in(tmp_path, case, form):
    settings, codecs = CASES[case]()
    step, size = form(saved(tmp_path / "policy.safetensors", settings, codecs), tmp_path)
    (low, high, rate), generator = np.transpose(LIMITS[case]), np.random.default_rng(0)
    refusals, moves, width = [], [], 3 if case == "controller" else 10
    for _ in range(150):
        state = spoiled(generator, generator.normal(0, 30, size), 0.3)
        state[0] = generator.choice([0, 1, 2, 2, 7, np.nan])
        if form is in_python:
            state[:] = 2, generator.choice([-5, 1.3, 50, 1e6])
        standing = np.clip(state[1 : len(low) + 1].astype(float), low, high)
        before = np.where((state[0] == 0) | (standing % 1 > 0) & (rate == 2), np.nan, standing)
        for _ in range(8):
            seen = generator.integers(2, size=width) * (20 if case == "controller" else 1)
            action, refused = step(state, spoiled(generator, seen, 0.5 / width))
            assert ((low <= action) & (action <= high)).all()
            assert not (abs(action - before) > rate).any()
            refusals.append(refused), moves.append((abs(action - before) > 0.1 * rate).any())
            before = action.astype(float)
            if form is not in_python:
                state[len(low) + 1 :] = spoiled(generator, state[len(low) + 1 :], 0.01)
    assert 0.1 < np.mean(refusals) < 0.9
    assert np.mean(moves) > 0.1


@pytest.mark.parametrize("form", [in_c, in_onnx, in_python])
def test_a_failed_sensor_is_refused_and_an_upset_is_acted_on(tmp_path, form):
    logged = DataRange(np.array([20.0, 1, 25]), np.array([60.0, 3, 55]))
    facts = {"period": None, "with_env": False, "valid": [], "ahead": {}}
    path = saved(tmp_path / "policy.safetensors", *CASES["controller"](), logged, facts)
    step, size = form(path, tmp_path)
    for reading, fails in [(-9999, 1), (np.nan, 1), (32767, 1), (150, 0), (-40, 0), (0, 0)]:
        state = np.zeros(size, np.float32)
        state[:2] = 2, 37
        for _ in range(2):  # The first action is the standing one in any case.
            action, refused = step(state, np.float32([reading, 2, 40]))
        assert refused == fails
        assert (action == 37) == fails


@pytest.mark.parametrize("case", ["controller", "images", "cameras and sensors, with a mask"])
def test_the_stated_stack_is_enough(tmp_path, case):
    export(saved(tmp_path / "p.safetensors", *CASES[case]()), tmp_path / "vent.c", name="vent")
    stated = int(re.search(r"VENT_STACK_BYTES (\d+)", (tmp_path / "vent.h").read_text())[1])
    for level in ("-O0", "-O2", "-O3", "-Os"):
        subprocess.run(["cc", level, "-fstack-usage", "-c", "vent.c"], cwd=tmp_path, check=True)
        function, used, _ = (tmp_path / "vent.su").read_text().split()
        assert function.endswith("vent_act")
        assert int(used) <= stated < 10_000


@pytest.mark.parametrize("verdict", ["worse", "unsupported"])
def test_a_rejected_policy_is_exported_only_by_force(tmp_path, verdict):
    path = saved(tmp_path / "policy.safetensors", *CASES["controller"]())
    path.write_bytes(with_verdict(path, verdict))
    with pytest.raises(simple_rl.UsageError, match=f"{verdict}.*--force"):
        export(path, tmp_path / "policy.c")
    assert list(tmp_path.iterdir()) == [path]
    export(path, tmp_path / "policy.c", force=True)
    assert f'POLICY_VERDICT "{verdict}"' in (tmp_path / "policy.h").read_text()


def test_both_forms_give_the_period(tmp_path):
    path = tmp_path / "policy.safetensors"
    saved(
        path,
        *CASES["controller"](),
        log={"period": 0.25, "dated": True, "with_env": True, "valid": [], "ahead": {}},
    )
    _, header = export(path, tmp_path / "policy.c")
    assert "#define POLICY_PERIOD 0.25f" in header.read_text()
    [model] = export(path, tmp_path / "policy.onnx")
    metadata = {each.key: each.value for each in onnx.load(model).metadata_props}
    assert (metadata["period"], metadata["period_unit"]) == ("0.25", '"seconds"')


def test_a_controller_on_its_setpoint_leaves_the_valve_where_it_stands(tmp_path):
    policy = simple_rl.load_policy(saved(tmp_path / "policy.safetensors", *CASES["controller"]()))
    policy.reset(action={"valve": 37})
    steady = {NASTY: -0.2, "flow": 0.0, "aim": -0.2}
    valves = [policy(steady)["valve"] for _ in range(4)]
    assert valves[0] == pytest.approx(37, abs=0.01)
    assert valves == pytest.approx([37] * 4, abs=1)


def test_a_reading_outside_its_valid_range_is_refused(tmp_path):
    settings, codecs = CASES["controller"]()
    flow = [field.path for field in codecs.observation.fields].index(("flow",))
    log = {"valid": [(flow, 0, 5)], "with_env": False, "period": None, "ahead": {}}
    policy = simple_rl.load_policy(saved(tmp_path / "p.safetensors", settings, codecs, log=log))
    assert 0 <= policy({NASTY: -7, "flow": 5, "aim": 0})["valve"] <= 100
    with pytest.raises(ValueError, match="flow"):
        policy({NASTY: 0, "flow": 5.1, "aim": 0})
