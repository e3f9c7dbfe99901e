import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from simple_rl.nets.layers import Linear
from simple_rl.trainer.shampoo import _inverse_root, shampoo


def first_step(gradient):
    optimizer = shampoo(1.0)
    return np.asarray(optimizer.update(gradient, optimizer.init(gradient), gradient)[0])


def test_each_members_first_step_is_its_orthogonalised_gradient():
    gradient = np.random.default_rng(0).normal(size=(2, 6, 32)) * [[[1]], [[1e-4]]]
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    expected = -0.25 * np.sqrt(32) * left @ right
    np.testing.assert_allclose(first_step(jnp.float32(gradient)), expected, atol=2e-3)


@pytest.mark.parametrize("shape", [(32,), (32, 2), (3, 3, 16, 16)])
def test_biases_heads_and_kernels_get_adam(shape):
    gradient = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_allclose(first_step(gradient), -np.sign(gradient), atol=1e-3)


def test_no_member_of_an_ensemble_moves_by_the_gradient_of_another():
    generator = np.random.default_rng(0)
    ours, theirs = (Linear.create(generator, 8, 32, members=(2,)) for _ in range(2))
    ours = Linear(ours.weight, generator.normal(size=(2, 32)))
    mixed = jax.tree.map(lambda x, y: np.stack([x[0], y[1] + 1]), ours, theirs)
    optimizer = shampoo(1.0)
    one, other = (optimizer.update(x, optimizer.init(x), x)[0] for x in (ours, mixed))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x[0], y[0], atol=1e-5), one, other)


def test_a_gradient_of_zero_moves_nothing():
    assert not first_step(jnp.zeros((4, 16))).any()


def test_on_correlated_inputs_it_fits_far_sooner_than_adam():
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(300, 64, 1)) + 0.05 * generator.normal(size=(300, 64, 16))
    wanted = generator.normal(0, 0.25, size=(16, 16))

    def miss(optimizer):
        def step(carry, x):
            gradient = jax.grad(lambda w: ((x @ (w - wanted)) ** 2).mean())(carry[0])
            updates, state = optimizer.update(gradient, carry[1], carry[0])
            return (carry[0] + updates, state), None

        weight = jnp.zeros((16, 16))
        weight = jax.lax.scan(step, (weight, optimizer.init(weight)), jnp.float32(inputs))[0][0]
        return np.abs(weight - wanted).mean()

    assert miss(shampoo(0.01)) < 0.3 * miss(optax.adam(0.01))


@pytest.mark.parametrize(("size", "rank"), [(512, 1), (128, 40), (3, 9)])
def test_the_inverse_root_is_that_of_the_eigenvalues(size, rank):
    factors = np.random.default_rng(0).normal(size=(size, rank)) * 0.5 ** np.arange(rank)
    values, vectors = np.linalg.eigh(factors @ factors.T)
    expected = vectors / np.sqrt(values / values.sum() + 1e-3 / size) @ vectors.T
    found = _inverse_root(jnp.float32(factors @ factors.T))
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)
