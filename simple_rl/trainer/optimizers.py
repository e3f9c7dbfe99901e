"""Optimisers that need to know something of the weights."""

from typing import Any

import jax
import optax
from jaxtyping import ArrayLike

NARROWEST = 16  # Thinner matrices, such as those of heads, are better left to Adam.


def muon(learning_rate: ArrayLike, weight_decay: float = 0.05) -> optax.GradientTransformation:
    """Orthogonalised steps for dense layers and convolutions, at Adam's scale, and Adam's for the
    rest. Each costs a few matrix products, which pays where small layers see many examples.
    """

    def axes(path: Any, leaf: Any) -> Any:
        if not jax.tree_util.keystr(path).endswith(".weight") or not hasattr(leaf, "shape"):
            return None
        if leaf.ndim < 2 or min(leaf.shape[-2:]) < NARROWEST:
            return None
        inputs = (0, 1, 2) if leaf.ndim == 4 else leaf.ndim - 2
        return optax.contrib.MuonDimensionNumbers(inputs, leaf.ndim - 1)

    return optax.contrib.muon(
        learning_rate,
        weight_decay=weight_decay,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda weights: jax.tree.map_with_path(axes, weights),
    )


def mlp_weights(weights: Any) -> Any:
    """A mask for weight decay, which spares the linear maps beside an MLP's `body` and `head`."""
    return jax.tree.map_with_path(
        lambda path, _: bool({"body", "head"} & {getattr(x, "name", "") for x in path}), weights
    )
