"""One gradient step. Every model and every learner is trained through `train_step`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from simple_rl.trainer import devices
from simple_rl.trainer.remat import rematerializing
from simple_rl.trainer.tasks import EvalTask, Scalars, Task, Terms, Weighted, batch_size

Sums = dict[str, tuple[Float[Array, ""], Float[Array, ""]]]  # Of weighted values, and of weights.


def train_step(
    task: Task,
    weights: Any,
    optimizer_state: optax.OptState,
    data: Any,
    key: PRNGKeyArray,
    step: Int[Array, ""],
    rate_factor: ArrayLike = 1.0,
) -> tuple[Any, optax.OptState, Scalars]:
    trained, rest = task.partition(weights)
    gradients, report = _gradients(task, trained, rest, _draw(task, data, key, step))
    weights, optimizer_state, norms = apply_gradients(
        task, weights, optimizer_state, gradients, step, rate_factor
    )
    return weights, optimizer_state, report | norms


def apply_gradients(
    task: Task,
    weights: Any,
    optimizer_state: optax.OptState,
    gradients: Any,
    step: Int[Array, ""],
    rate_factor: ArrayLike = 1.0,
) -> tuple[Any, optax.OptState, Scalars]:
    """The second half of a step, for a loss that has more to give than its terms."""
    trained, rest = task.partition(weights)
    report = {"gradient_norm": (norm := optax.tree.norm(gradients))}
    if task.summaries or task.optimizer.summaries:
        report |= _norms("gradients", gradients) | _norms("weights", trained)
    if limit := task.optimizer.max_gradient_norm:
        gradients = optax.tree.scale(limit / jnp.maximum(norm, limit), gradients)
    optimizer = task.optimizer.at(step, rate_factor)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, trained)
    weights = eqx.combine(optax.apply_updates(trained, updates), rest)
    return task.after(weights, step + 1) if task.after else weights, optimizer_state, report


def evaluate(task: EvalTask, weights: Any, data: Any) -> Scalars:
    def sums(index: Int[Array, ""]) -> Sums:
        return _sums(task.loss(weights, *_draw(task, data, devices.key_at(0, index), index)))

    return _means(jax.tree.map(jnp.sum, jax.lax.map(sums, jnp.arange(task.n_batches))))


def _draw(
    task: Task | EvalTask, data: Any, key: PRNGKeyArray, step: Int[Array, ""]
) -> tuple[Any, PRNGKeyArray]:
    """With a key for each example, the noise does not depend on how a batch is divided."""
    batch_key, loss_key = jax.random.split(key)
    batch = task.batches(data, batch_key, step)
    return devices.spread(batch), jax.random.split(loss_key, batch_size(batch))


def _gradients(task: Task, trained: Any, rest: Any, examples: Any) -> tuple[Any, Scalars]:
    def objective(trained: Any, examples: Any) -> tuple[Float[Array, ""], Sums]:
        with rematerializing(task.optimizer.rematerialize):
            sums = _sums(task.loss(eqx.combine(trained, rest), *examples))
        return sums[task.objective][0], sums

    def add(total: Any, examples: Any) -> tuple[Any, Sums]:
        gradients, sums = differentiate(trained, examples)
        return optax.tree.add(total, gradients), sums

    differentiate = jax.grad(objective, has_aux=True)
    size = batch_size(examples)
    parts = next((n for n in range(task.optimizer.micro_batches, size) if size % n == 0), size)
    if parts == 1:
        gradients, sums = differentiate(trained, examples)
    else:
        divided = jax.tree.map(lambda x: x.reshape(parts, len(x) // parts, *x.shape[1:]), examples)
        gradients, sums = jax.lax.scan(add, optax.tree.zeros_like(trained), divided)
        sums = jax.tree.map(jnp.sum, sums)
    return optax.tree.scale(_ratio(1.0, sums[task.objective][1]), gradients), _means(sums)


def _sums(terms: Terms) -> Sums:
    sums = {}
    for name, term in terms.items():
        if isinstance(term, Weighted):
            weights = jnp.broadcast_to(term.weights, term.values.shape).astype(jnp.float32)
            sums[name] = jnp.where(weights > 0, term.values * weights, 0).sum(), weights.sum()
        else:
            sums[name] = term.sum(dtype=jnp.float32), jnp.float32(term.size)
    return sums


def _means(sums: Sums) -> Scalars:
    return {name: _ratio(*pair) for name, pair in sums.items()}


def _ratio(total: ArrayLike, weight: Float[Array, ""]) -> Float[Array, ""]:
    return jnp.divide(total, jnp.where(weight > 0, weight, 1))


def _norms(prefix: str, tree: Any) -> Scalars:
    return {
        f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='.')}": optax.tree.norm(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
