import jax
import numpy as np
import pytest

from simple_rl.nets.convolutions import Convolution
from simple_rl.nets.layers import Linear
from simple_rl.trainer.optimizers import muon


def test_muon_evens_out_the_directions_of_wide_layers_and_leaves_the_rest_to_adam():
    generator = np.random.default_rng(0)
    weights = Convolution.create(generator, 16, 16), Linear.create(generator, 32, 2)
    slopes = jax.tree.map(lambda x: x * np.geomspace(1, 30, x.shape[-1], dtype="f"), weights)
    optimizer = muon(1.0)
    wide, thin = optimizer.update(slopes, optimizer.init(weights), weights)[0]
    assert np.linalg.cond(slopes[0].weight.reshape(-1, 16)) > 20
    assert np.linalg.cond(wide.weight.reshape(-1, 16)) < 2
    sizes = np.asarray(thin.weight) / -np.sign(slopes[1].weight)
    assert sizes.min() == pytest.approx(sizes.max(), rel=1e-3)
    assert sizes.min() > 0
