"""A small convolutional model that draws several possible next frames, and gives each a chance.

Only the branch nearest to the real frame learns from it. So the branches share out the ways in
which a step can go, and each stays sharp where their mean would be a blur.
"""

import dataclasses
from dataclasses import dataclass
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.config.kinds import Depth, Width
from simple_rl.data.batches import Batch, History
from simple_rl.data.replay import Statistics
from simple_rl.envs.images import FrameShape
from simple_rl.envs.layouts import Layout, Layouts
from simple_rl.networks import frames, layers
from simple_rl.networks.convolutions import Convolution, Grid, from_patches, to_patches
from simple_rl.networks.frames import Backdrop
from simple_rl.networks.layers import Linear, parameter
from simple_rl.training.memory import recomputed
from simple_rl.training.tasks import Terms
from simple_rl.world.model import ModelSettings, Prediction, WorldModel
from simple_rl.world.pixels import Frames, Losses, OutcomeHead, Truth, unrolled, worn

KEEPING = 4.0  # The logit with which an untrained model keeps a pixel on or off.


@dataclass(frozen=True)
class Branching(ModelSettings):
    reads_images = True
    branches: Depth = 4  # With 1, it is deterministic.
    width: Width = 32
    depth: Depth = 2
    history: Depth = 4
    steps: Depth = 1  # After the first, it goes on from its own frames.
    patch: Depth | None = None

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "BranchingModel":
        shape, width, hidden = layouts.observation.frame, self.width, 2 * self.width
        assert shape is not None
        side = frames.patch_side(shape, self.patch)
        pixels = side * side * shape.channels
        return BranchingModel(
            embedding=Linear.create(generator, self.history * pixels, width, np.sqrt(self.history)),
            places=parameter(generator.normal(0, 0.1, (*frames.cells(shape, side), width))),
            actions=Linear.create(generator, self.history * layouts.action.features, width),
            blocks=tuple(Block.create(generator, width) for _ in range(self.depth)),
            widening=Linear.create(generator, width, hidden),
            branches=parameter(generator.normal(0, 0.1, (self.branches, hidden))),
            drawing=Linear.create(generator, hidden, pixels, 0.1),
            keeping=None if shape.levels == 2 else Linear.create(generator, hidden, pixels, 0.1),
            chances=Linear.create(generator, hidden, self.branches, 0.1),
            outcome=OutcomeHead.create(generator, hidden, hidden),
            backdrop=Backdrop.blank(shape),
            shape=shape,
            side=side,
            action_layout=layouts.action,
        )


class Block(eqx.Module):
    """Each cell hears from its neighbours, of the actions, and of what stands out anywhere."""

    convolution: Convolution
    news: Linear
    output: Linear

    @classmethod
    def create(cls, generator: np.random.Generator, width: int) -> Self:
        return cls(
            Convolution.create(generator, width, width, gain=1.4),
            Linear.create(generator, 2 * width, 2 * width, 0.3),
            Linear.create(generator, width, width),
        )

    def __call__(self, x: Grid, actions: Float[Array, "batch width"]) -> Grid:
        news = self.news(jnp.concatenate([actions, layers.rms_norm(_strongest(x))], axis=-1))
        gain, shift = jnp.split(news[:, None, None], 2, axis=-1)
        return x + self.output(jax.nn.relu(self.convolution(x) * (1 + gain) + shift))


class BranchingModel(WorldModel):
    embedding: Linear
    places: Float[Array, "rows columns width"]
    actions: Linear
    blocks: tuple[Block, ...]
    widening: Linear
    branches: Float[Array, "branches hidden"]
    drawing: Linear
    keeping: Linear | None  # None where pixels are only on or off.
    chances: Linear
    outcome: OutcomeHead
    backdrop: Backdrop
    shape: FrameShape = eqx.field(static=True)
    side: int = eqx.field(static=True)
    action_layout: Layout = eqx.field(static=True)

    def loss(self, batch: Batch, keys: PRNGKeyArray) -> Terms:
        return unrolled(self._learn, batch, keys)

    def step(
        self, state: History, action: Float[Array, "batch action"], key: PRNGKeyArray
    ) -> tuple[History, Prediction]:
        branch_key, ending_key = jax.random.split(key)
        features, last = self._read(state, action)
        summary = _strongest(features)
        branch = jax.random.categorical(branch_key, self.chances(summary))
        frame = self._frame(self._draw(features, last, branch))
        outcome = self.outcome.sample(summary + self.branches[branch], ending_key)
        return state.then(action, frame), Prediction(frame, *outcome, info={})

    def adapted(self, statistics: Statistics) -> Self:
        outcome = self.outcome.adapted(statistics.rewards)
        return dataclasses.replace(self, backdrop=Backdrop.of(statistics.frames), outcome=outcome)

    def _learn(self, history: History, truth: Truth, keys: PRNGKeyArray) -> tuple[Losses, Frames]:
        if self.shape.levels > 2:
            history = worn(history, self.backdrop, keys)
        features, last = self._read(history, truth.action)
        target, summary = self._patches(truth.frame), _strongest(features)

        def error(branch: Int[Array, ""]) -> Float[Array, " batch"]:
            model, still = jax.lax.stop_gradient((self, features))
            return self._error(model._draw(still, last, branch[None]), target)

        nearest = jax.lax.map(error, jnp.arange(len(self.branches))).argmin(0)
        drawn = self._draw(features, last, nearest)
        losses = {
            "observation_loss": self._error(drawn, target),
            "branch_loss": -layers.log_likelihood(self.chances(summary), nearest),
            **self.outcome.losses(summary + self.branches[nearest], truth),
        }
        return {"loss": sum(losses.values(), jnp.zeros(())), **losses}, self._frame(drawn)

    def _read(self, history: History, action: Float[Array, "batch action"]) -> tuple[Grid, Grid]:
        """Each cell's features, and its patch of the last frame."""
        taken = jnp.concatenate([history.actions, action[:, None]], axis=1)
        actions = self.actions(jax.lax.collapse(layers.features(self.action_layout, taken), 1))
        x = self.embedding(self.backdrop.stacked(history.observations, self.side)) + self.places
        for block in self.blocks:
            x = recomputed(Block.__call__, block, x, actions)
        return self.widening(x), self._patches(history.observations[:, -1])

    def _patches(self, frame: Frames) -> Grid:
        binary = self.shape.levels == 2
        return to_patches(frame.astype(jnp.float32) if binary else self.backdrop(frame), self.side)

    def _draw(self, features: Grid, last: Grid, branch: Int[Array, " batch"]) -> Grid:
        """Logits where pixels are on or off. Shades are what is kept of the last, and a change."""
        x = jax.nn.relu(features + self.branches[branch][:, None, None])
        if self.keeping is None:
            return self.drawing(x) + KEEPING * (2 * last - 1)
        return self.drawing(x) + jax.nn.sigmoid(self.keeping(x) + 1) * last

    def _error(self, drawn: Grid, target: Grid) -> Float[Array, " batch"]:
        if self.shape.levels == 2:
            errors = optax.sigmoid_binary_cross_entropy(drawn, target)
        else:  # To leave a thing out costs four times as much as to make one up, or it fades.
            errors = (drawn - target) ** 2 * (1 + 3 * jnp.minimum(4 * jnp.abs(target), 1))
        return jax.lax.collapse(errors, 1).sum(-1)

    def _frame(self, drawn: Grid) -> Frames:
        pixels = from_patches(drawn, self.side, self.shape.height, self.shape.width)
        binary = self.shape.levels == 2
        return (pixels > 0).astype(jnp.uint8) if binary else self.backdrop.restore(pixels)


def _strongest(x: Grid) -> Float[Array, "batch channels"]:
    """A mean would drown what is true of one cell alone."""
    return jax.lax.collapse(x, 1, 3).max(1)
