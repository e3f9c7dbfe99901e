import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from scripts.sameness import board_points
from simple_rl import Checkpoints
from simple_rl.extend import (
    EvalTask,
    Frozen,
    Loop,
    Optimizer,
    Task,
    Weighted,
    mask_id,
    recomputed,
    warm_start,
)
from simple_rl.trainer.optimizers import muon
from simple_rl.trainer.slices import NotFinite, Ramp
from tests.support import rows, trained

SGD = Optimizer(0.1, optax.sgd, max_gradient_norm=None)
START = {"a": np.float32(0), "b": np.float32(0)}


def everything(data, key, step):
    return data


def some(data, key, step):
    return jax.random.choice(key, data, (8,))


def distance(weights, batch, keys):
    a, b = (0.5 * (weights[name] - batch) ** 2 for name in "ab")
    return {"loss": a + b, "a_only": a}


def after(steps, *tasks, data=(1.0, 3.0), weights=START, ramp=None, **options):
    result = trained(Loop(tasks, **options), weights, np.float32(data), steps, ramp)
    return [float(leaf) for leaf in jax.tree.leaves(result)]


def test_plain_steps():
    assert after(2, Task(distance, everything, SGD)) == pytest.approx([0.38, 0.38])


def test_only_the_objective_is_optimised():
    assert after(1, Task(distance, everything, SGD, objective="a_only")) == pytest.approx([0.2, 0])


def test_weights_and_masks():
    def loss(weights, batch, keys):
        return {"loss": Weighted(distance(weights, batch, keys)["loss"], jnp.array([3, 1, 0]))}

    assert after(1, Task(loss, everything, SGD), data=[1, 5, 99]) == pytest.approx([0.2, 0.2])


def test_targets_are_masked_by_id():
    def loss(weights, batch, keys):
        return {"loss": mask_id(distance(weights, batch, keys)["loss"], batch.astype(int), 7)}

    assert after(1, Task(loss, everything, SGD), data=[7, 4, 7]) == pytest.approx([0.4, 0.4])


def test_clipping():
    task = Task(distance, everything, Optimizer(1.0, optax.sgd, max_gradient_norm=0.5))
    assert after(1, task) == pytest.approx([0.5 / 2**0.5] * 2)


def test_a_schedule_times_a_ramp():
    def slope(weights, batch, keys):
        return {"loss": -weights["a"] * jnp.ones(1)}

    task = Task(slope, everything, Optimizer(optax.linear_schedule(0, 2, 2), optax.sgd))
    assert after(4, task, ramp=Ramp(0, 4, 1, 0))[0] == pytest.approx(0.75 + 2 * 0.5 + 2 * 0.25)


class Constant(Frozen):
    value: jax.Array


def test_weight_decay_spares_what_is_frozen_or_not_chosen():
    weights = {"a": np.float32(1), "b": np.float32(1), "c": Constant(np.float32(1))}
    decay = Optimizer(0.1, lambda rate: optax.adamw(rate, weight_decay=1))
    chosen = Task(
        distance, everything, decay, trainable=lambda _: {"a": True, "b": False, "c": True}
    )
    assert after(1, chosen, weights=weights, data=[1]) == pytest.approx([0.9, 1, 1])
    assert after(1, Task(distance, everything, decay), weights=weights, data=[1]) == pytest.approx(
        [0.9, 0.9, 1]
    )


def test_tasks_take_turns_each_with_its_own_optimiser():
    first = Task(distance, everything, SGD, objective="a_only")
    second = Task(distance, everything, Optimizer(0.5), trainable=lambda _: {"a": False, "b": True})
    result = after(3, first, second, which_task=lambda step: step % 2)
    assert result == pytest.approx([0.38, 0.5], rel=1e-4)  # Adam's first step is its rate.


def noisy_network(weights, batch, keys):
    hidden = recomputed(
        jnp.tanh, batch[:, None] * weights["in"] + jax.vmap(jax.random.normal)(keys)[:, None]
    )
    return {"loss": Weighted((hidden @ weights["out"] - batch) ** 2, batch > 2)}


def test_saving_memory_gives_the_same_updates_and_resumes_an_ordinary_checkpoint(tmp_path):
    weights, data = {"in": np.float32([0.1, -0.2]), "out": np.float32([1, 2])}, np.arange(6.0)
    plain = Loop([Task(noisy_network, some, Optimizer(0.1, optax.sgd))])
    thrifty = Loop(
        [Task(noisy_network, some, Optimizer(0.1, optax.sgd, micro_batches=4, rematerialize=True))]
    )
    plain.run(weights, data, 3, tmp_path / "mixed")
    mixed = thrifty.run(weights, data, 9, tmp_path / "mixed")
    for name, value in plain.run(weights, data, 9, tmp_path / "plain").items():
        np.testing.assert_allclose(mixed[name], value, rtol=1e-5)
        assert not np.allclose(value, weights[name])


def test_it_resumes_exactly_and_evaluates_and_saves_where_told(tmp_path):
    task = Task(distance, some, summaries=True)
    loop, data = Loop([task], [EvalTask(distance, everything)]), np.arange(50.0)
    whole = loop.run(START, data, 9, tmp_path / "whole")
    for steps in (4, 9):
        cut = loop.run(START, data, steps, tmp_path, evaluate_at=[2, 9], checkpoint_at=[7])
    assert cut == whole
    assert Checkpoints(tmp_path).steps() == [9, 7]
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [2, 9]
    assert rows[1]["held_out_a_only"] == pytest.approx(np.mean(0.5 * (float(cut["a"]) - data) ** 2))
    points = [(tag, step) for tag, step, _ in board_points(tmp_path)]
    assert points.count(("gradients/a", 2)) == points.count(("weights/b", 9)) == 1


def test_a_non_finite_loss_names_its_step():
    def batches(data, key, step):
        return data / (5 - step)

    with pytest.raises(NotFinite, match="loss is not finite") as raised:
        after(20, Task(distance, batches, SGD))
    assert raised.value.step == 5


def test_a_larger_model_starts_from_a_smaller_one(tmp_path):
    small = {"a": np.float32(1), "b": np.float32(2), "wide": np.ones((1, 2)), "old": np.ones(1)}
    Loop([Task(distance, everything, Optimizer(0.0))]).run(small, np.ones(1), 1, tmp_path)
    large, taken = warm_start(START | {"wide": np.zeros((2, 3)), "new": np.zeros(1)}, tmp_path)
    assert taken == (["a", "b"], ["wide"], ["new"], ["old"])
    np.testing.assert_equal(large, {"a": 1, "b": 2, "wide": [[1, 1, 0], [0, 0, 0]], "new": [0]})


def test_ordinary_equinox_layers_train_resume_and_come_back_as_they_were(tmp_path):
    def fresh():
        layers = eqx.nn.MLP(1, 1, 16, 2, key=jax.random.key(0)), eqx.nn.LayerNorm(1)
        return (*layers, eqx.nn.Dropout(0.01))

    def loss(model, batch, keys):
        guess = jax.vmap(lambda x, key: model[2](model[0](x), key=key))(batch, keys)
        return {"loss": (guess - 3 * batch)[:, 0] ** 2}

    data, optimizer = np.linspace(0, 1, 32, dtype=np.float32)[:, None], Optimizer(0.02, muon)
    loop = Loop([Task(loss, lambda data, *_: data, optimizer)], [EvalTask(loss, lambda x, *_: x)])
    loop.run(fresh(), data, 100, tmp_path)
    model = loop.run(fresh(), data, 300, tmp_path, evaluate_at=[300], histograms=True)
    assert model[0](np.float32([0.5])) == pytest.approx(1.5, abs=0.2)
    assert jax.tree.structure(model) == jax.tree.structure(fresh())
    assert (model[0].activation, model[2].p, model[2].inference) == (
        fresh()[0].activation,
        0.01,
        False,
    )
    assert eqx.tree_equal(
        *jax.device_get(eqx.filter((warm_start(fresh(), tmp_path)[0], model), eqx.is_array))
    )
    [row] = rows(tmp_path)
    assert sum(row["histograms"]["weights/0/layers/1/weight"]["bucket"]) == 16 * 16
