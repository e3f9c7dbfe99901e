"""Spatial attention on the object that the actions move, and an egocentric view from there.

The object is found with no reward, by an attentive inverse dynamics model (Choi et al., 2019): it
lies in the cell from which the last action is best predicted. Features can then be pooled in
bands around that cell, so that what is learned in one corner of the frame holds in the others.
"""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from simple_rl.nets import layers
from simple_rl.nets.convolutions import Grid
from simple_rl.nets.layers import MLP, Linear, parameter
from simple_rl.spaces.layouts import Layout

# The distances, in cells, at which the view's bands begin. Far things are seen coarsely.
BANDS = 1, 2, 3, 5
SIDE = 2 * len(BANDS) + 1
# Of each band. A wide one sums many cells, and would drown what is near.
WEIGHTS = np.array([0.3, 0.55, 1, 1, 1, 1, 1, 0.55, 0.3], np.float32)
DETECTOR_WIDTH = 8
MOTION_PRIOR = 0.01
LOGIT_SCALE = 4.0  # So that logits keep up with layers that have many more weights.

Cells = Float[Array, "batch rows columns"]


class Attention(eqx.Module):
    detector: MLP
    salience: Linear
    places: Float[Array, "rows columns"]
    inverse_model: Linear
    layout: Layout = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        generator: np.random.Generator,
        cells: tuple[int, int],
        pixels: int,
        channels: int,
        actions: Layout,
    ) -> Self:
        return cls(
            detector=MLP.create(generator, [pixels, DETECTOR_WIDTH], jax.nn.relu),
            salience=Linear.create(generator, DETECTOR_WIDTH, 1, gain=0.01),
            places=parameter(np.zeros(cells)),
            inverse_model=Linear.create(generator, channels, actions.features, gain=0.1),
            layout=actions,
        )

    def weights(self, latest: Grid) -> Cells:
        """That the object is in each cell. From one frame alone: shown the motion too, it would
        point at an empty cell to say that nothing moved.
        """
        logits = LOGIT_SCALE * (self.salience(self.detector(latest))[..., 0] + self.places)
        return jax.nn.softmax(logits, axis=(1, 2))

    def nll(
        self, grid: Grid, weights: Cells, change: Grid, action: Float[Array, "batch action"]
    ) -> Float[Array, " batch"]:
        """Of the last action, under a mixture over the cells.

        Half of the mixture's weight goes to whatever changed, and a prior keeps a little attention
        there too, or the first guess would be the only one ever tried.
        """
        # The cells come last: a softmax along a short last axis would cost more than all the rest.
        predicted = LOGIT_SCALE * jnp.moveaxis(self.inverse_model(grid), -1, 0)
        taken = layers.features(self.layout, action).T[..., None, None]
        cuts = np.cumsum([self.layout.reals, *self.layout.classes])[:-1]
        (guess, reals), *dimensions = zip(
            jnp.split(predicted, cuts), jnp.split(taken, cuts), strict=True
        )
        fits = -((guess - reals) ** 2).sum(0)
        for logits, chosen in dimensions:  # Before an episode's first action, none is chosen.
            fits += (chosen * logits).sum(0) - chosen.sum(0) * jax.nn.logsumexp(logits, 0)
        motion = jnp.abs(change).sum(-1) + 1e-3
        motion /= motion.sum((1, 2), keepdims=True)
        cross_entropy = -(motion * jnp.log(weights + 1e-30)).sum((1, 2))
        return MOTION_PRIOR * cross_entropy - jax.nn.logsumexp(
            jnp.log((weights + motion) / 2) + fits, (1, 2)
        )


def peak(weights: Cells, side: int) -> Float[Array, "batch 2"]:
    """The row and the column, in pixels, of the middle of the cell with the most weight."""
    best = jnp.divmod(jax.lax.collapse(weights, 1).argmax(1), weights.shape[2])
    return (jnp.stack(best, axis=-1) + 0.5) * side - 0.5


def marginals(weights: Cells) -> tuple[Float[Array, "batch rows"], Float[Array, "batch columns"]]:
    """Sharpened, or a view from there would blur."""
    sharp = weights**2 / (weights**2).sum((1, 2), keepdims=True)
    return sharp.sum(2), sharp.sum(1)


def pooled(
    grid: Grid, rows: Float[Array, "batch rows"], columns: Float[Array, "batch columns"]
) -> Float[Array, "batch across down channels"]:
    """The grid's features by their place beside the object, given its `marginals`."""
    down, across = (jnp.tensordot(x, _bands(x.shape[1]), 1) for x in (rows, columns))
    return jnp.einsum("bxc,bycf->bxyf", across, jnp.einsum("byr,brcf->bycf", down, grid))


def _bands(cells: int) -> NDArray[np.float32]:
    """[centre, band, cell]: the band's weight, where a cell lies in it around that centre."""
    offsets = np.arange(cells) - np.arange(cells)[:, None]
    band = np.sign(offsets) * np.searchsorted(BANDS, np.abs(offsets), "right") + len(BANDS)
    return np.asarray(WEIGHTS[:, None] * (band[:, None] == np.arange(SIDE)[:, None]), np.float32)
