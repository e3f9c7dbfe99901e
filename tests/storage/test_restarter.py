from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from simple_rl import Checkpoints, Error, Restarter, UsageError
from simple_rl.storage import archive


def live(directory, history):
    """An event is (mode, local target), or (mode, local target, the step saved before dying)."""
    for event in history:
        if event == "tear":
            newest = max(directory.glob("*.safetensors"))
            newest.write_bytes(newest.read_bytes()[:-3])
            continue
        mode, target, *dies_at = event
        restarter = Restarter(mode, directory, target_local_step=target)
        with suppress(ZeroDivisionError), restarter.training_loop():
            step = dies_at[0] if dies_at else restarter.target_global_step
            Checkpoints(directory).save(step, {"w": np.full(2, step)})
            if dies_at:
                raise ZeroDivisionError


@pytest.mark.parametrize(
    ("history", "asked", "steps_to_go", "target_global_step", "restarting", "should_skip"),
    [
        ([], ("a", 3), 3, 3, False, False),
        ([("a", 3)], ("a", 3), 0, 3, False, True),
        ([("a", 3)], ("b", 3), 3, 6, False, False),
        ([("a", 3), ("b", 3)], ("a", 6), 3, 9, False, False),
        ([("a", 3), ("b", 2, 4)], ("b", 2), 1, 5, True, False),
        ([("a", 3), ("b", 2, 4), ("a", 4)], ("b", 2), 1, 6, True, False),
        ([("a", 3), ("b", 2, 4), ("b", 2)], ("b", 3), 1, 6, False, False),
        ([("a", 3, 3)], ("a", 3), 0, 3, None, True),
        ([("a", 3, 3)], ("b", 2), 2, 5, False, False),
        ([("a", 3, 3), ("b", 2)], ("a", 4), 1, 6, None, False),
        ([("a", 3), ("b", 3), "tear"], ("b", 3), 3, 6, None, False),
        ([("a", 3), ("b", 3), "tear", ("a", 5)], ("b", 3), 3, 8, None, False),
    ],
)
def test_table(tmp_path, history, asked, steps_to_go, target_global_step, restarting, should_skip):
    live(tmp_path / "new", history)
    restarter = Restarter(asked[0], tmp_path / "new", asked[1])
    assert restarter.steps_to_go == steps_to_go
    assert restarter.target_global_step == target_global_step
    assert restarting in (None, restarter.restarting)
    assert restarter.should_skip == should_skip


def test_a_loop_that_is_left_early_on_purpose_is_not_restarting(tmp_path):
    with Restarter("a", tmp_path, 3).training_loop():
        Checkpoints(tmp_path).save(1, {})
    restarter = Restarter("a", tmp_path, 3)
    assert (restarter.steps_to_go, restarter.restarting) == (2, False)


def test_a_long_history_keeps_its_counts_in_a_small_record_and_two_checkpoints(tmp_path):
    live(tmp_path, [event for n in range(1, 30) for event in [("a", 2 * n), ("b", 3 * n)]])
    assert Restarter("a", tmp_path, 60).steps_to_go == 2
    assert Restarter("b", tmp_path, 90).target_global_step == 148
    assert (tmp_path / "restarter.json").stat().st_size < 200
    assert Checkpoints(tmp_path).steps() == [145, 142]


def test_no_flipped_bit_goes_unnoticed(tmp_path, caplog):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(1, {"w": np.ones(3)})
    checkpoints.save(2, {"w": np.full(3, 2.0)}, {"note": 5})
    whole = checkpoints.path(2).read_bytes()
    for place in range(len(whole)):
        checkpoints.path(2).write_bytes(
            whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        )
        assert checkpoints.restore({"w": np.zeros(3)})["w"].tolist() == [1, 1, 1]
    assert "falling back to step-000000000001" in caplog.text


def test_it_never_starts_over_in_silence(tmp_path):
    live(tmp_path, [("a", 3), "tear"])
    with pytest.raises(Error, match="step-000000000003"):
        Restarter("a", tmp_path, 3)


def test_a_strided_array_and_a_scalar_come_back(tmp_path):
    state = {"strided": np.arange(12.0).reshape(3, 4).T, "count": np.int32(4)}
    Checkpoints(tmp_path).save(1, state)
    np.testing.assert_equal(Checkpoints(tmp_path).restore(state), state)
    with pytest.raises(UsageError, match=r"strided is stored as \(4, 3\) and would be \(2,\)"):
        Checkpoints(tmp_path).restore(state | {"strided": np.zeros(2)})


def test_a_non_finite_weight_replaces_nothing(tmp_path):
    Checkpoints(tmp_path).save(1, {"w": np.ones(1)})
    with pytest.raises(FloatingPointError, match="w is not finite"):
        Checkpoints(tmp_path).save(2, {"w": np.array([np.inf])})
    assert Checkpoints(tmp_path).steps() == [1]


def test_a_later_format_is_refused_and_not_taken_for_damage(tmp_path, monkeypatch):
    Checkpoints(tmp_path).save(1, {})
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 99)
        Checkpoints(tmp_path).save(2, {})
    with pytest.raises(Error, match="format version 99"):
        Checkpoints(tmp_path).newest()


@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "bool", "int8", "uint32", "complex64"],
)
def test_every_type_and_a_key_come_back_from_a_checkpoint(tmp_path, dtype):
    values, key = np.arange(6).reshape(2, 3).astype(jnp.dtype(dtype)), jax.random.key(3, impl="rbg")
    Checkpoints(tmp_path).save(1, (values, key))
    restored = Checkpoints(tmp_path).restore((np.zeros_like(values), jax.random.key(0, impl="rbg")))
    assert (restored[0].dtype, restored[0].tobytes()) == (values.dtype, values.tobytes())
    assert restored[1] == key


@pytest.mark.parametrize("content", [None, b"{"])
def test_the_counts_outlive_the_restarters_own_file(tmp_path, content):
    live(tmp_path, [("a", 3), ("b", 2, 4)])
    file = tmp_path / "restarter.json"
    file.write_bytes(content) if content else file.unlink()
    live(tmp_path, [("b", 2), ("a", 4)])
    assert Checkpoints(tmp_path).newest().local_steps == {"a": 4, "b": 2}
