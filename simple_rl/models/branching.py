"""A small convolutional model with several output heads, or branches, for the next frame.

It is multiple hypothesis prediction with a winner-takes-all loss (Rupprecht et al., 2017):
`min_k error(branch_k, frame)`, plus the cross-entropy of which `k` won. So the branches share out
the ways in which a step can go, and each stays sharp where their mean would be a blur.
"""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.config.types import Depth, Positive, Share, Width
from simple_rl.data.batches import Batch, History, Observations
from simple_rl.data.statistics import Statistics
from simple_rl.models.model import ModelSettings, Prediction, WorldModel
from simple_rl.models.multistep import Frames, Losses, RealStep, degraded, unrolled
from simple_rl.models.outcomes import TwoHotHead
from simple_rl.models.sensors import Sensors
from simple_rl.nets import frames, layers
from simple_rl.nets.convolutions import Convolution, Grid, from_patches, to_patches
from simple_rl.nets.frames import Background
from simple_rl.nets.layers import Linear, parameter
from simple_rl.spaces.images import FrameShape
from simple_rl.spaces.layouts import FRAME, VECTOR, Layout, Layouts, frame_of, vector_of
from simple_rl.trainer.remat import recomputed
from simple_rl.trainer.tasks import Terms

KEEPING = 4.0  # The logit with which an untrained model keeps a pixel on or off.

Branches = Int[Array, " batch"]


@dataclass(frozen=True)
class Branching(ModelSettings):
    reads_images = reads_mixed = True
    branches: Depth = 4  # With 1, it is deterministic.
    width: Width = 32
    depth: Depth = 2
    history: Depth = 4
    steps: Depth = 1  # After the first, it goes on from its own frames.
    patch: Depth | None = None
    # These two keep small moving things from fading out of dreams, where frames have shades.
    wear: Share = 0.8  # How far parts of its training inputs are blurred and faded, at most.
    omission: Positive = 4.0  # What leaving a thing out costs, beside making one up.

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "BranchingModel":
        shape, width, hidden = layouts.observation.frame, self.width, 2 * self.width
        assert shape is not None
        side = frames.patch_side(shape, self.patch)
        pixels = side * side * shape.channels
        return BranchingModel(
            embedding=Linear.create(generator, self.history * pixels, width, np.sqrt(self.history)),
            places=parameter(generator.normal(0, 0.1, (*frames.cells(shape, side), width))),
            actions=Linear.create(generator, self.history * layouts.action.features, width),
            blocks=tuple(ResidualBlock.create(generator, width) for _ in range(self.depth)),
            expansion=Linear.create(generator, width, hidden),
            branches=parameter(generator.normal(0, 0.1, (self.branches, hidden))),
            drawing=Linear.create(generator, hidden, pixels, 0.1),
            keeping=None if shape.levels == 2 else Linear.create(generator, hidden, pixels, 0.1),
            chances=Linear.create(generator, hidden, self.branches, 0.1),
            outcome=TwoHotHead.create(generator, hidden, hidden),
            background=Background.blank(shape),
            sensors=Sensors.create(generator, layouts.flat, self.history, hidden, width)
            if layouts.observation.mixed
            else None,
            shape=shape,
            side=side,
            action_layout=layouts.action,
            settings=self,
        )


class ResidualBlock(eqx.Module):
    """A residual convolution, FiLM-conditioned on the actions and on the max-pooled grid."""

    convolution: Convolution
    conditioning: Linear
    output: Linear

    @classmethod
    def create(cls, generator: np.random.Generator, width: int) -> Self:
        return cls(
            Convolution.create(generator, width, width, gain=1.4),
            Linear.create(generator, 2 * width, 2 * width, 0.3),
            Linear.create(generator, width, width),
        )

    def __call__(self, x: Grid, actions: Float[Array, "batch width"]) -> Grid:
        conditioning = self.conditioning(
            jnp.concatenate([actions, layers.rms_norm(_max_pooled(x))], axis=-1)
        )
        gain, shift = jnp.split(conditioning[:, None, None], 2, axis=-1)
        return x + self.output(jax.nn.relu(self.convolution(x) * (1 + gain) + shift))


class Encoding(NamedTuple):
    """What all the branches start from."""

    cells: Grid
    summary: Float[Array, "batch hidden"]
    last: Observations  # With its frame cut into patches.


class BranchingModel(WorldModel):
    embedding: Linear
    places: Float[Array, "rows columns width"]
    actions: Linear
    blocks: tuple[ResidualBlock, ...]
    expansion: Linear
    branches: Float[Array, "branches hidden"]
    drawing: Linear
    keeping: Linear | None  # None where pixels are only on or off.
    chances: Linear
    outcome: TwoHotHead
    background: Background
    sensors: Sensors | None  # None where there are only images.
    shape: FrameShape = eqx.field(static=True)
    side: int = eqx.field(static=True)
    action_layout: Layout = eqx.field(static=True)
    settings: Branching = eqx.field(static=True)

    def loss(self, batch: Batch, keys: PRNGKeyArray) -> Terms:
        return unrolled(self._learn, batch, keys)

    def step(
        self, state: History, action: Float[Array, "batch action"], key: PRNGKeyArray
    ) -> tuple[History, Prediction]:
        branch_key, ending_key = jax.random.split(key)
        encoding = self._encode(state, action)
        branch = jax.random.categorical(branch_key, self.chances(encoding.summary))
        seen = self._observation(encoding, branch)
        outcome = self.outcome.sample(encoding.summary + self.branches[branch], ending_key)
        return state.then(action, seen), Prediction(seen, *outcome, info={})

    def adapted(self, statistics: Statistics) -> Self:
        return dataclasses.replace(
            self,
            background=Background.of(statistics.frames),
            outcome=self.outcome.adapted(statistics.rewards),
            sensors=self.sensors and self.sensors.adapted(statistics),
        )

    def _learn(
        self, history: History, real: RealStep, keys: PRNGKeyArray
    ) -> tuple[Losses, Observations]:
        encoding = self._encode(history, real.action, keys)
        target = self._patches(real.frame)

        def error(model: Self, encoding: Encoding, branch: Branches) -> Float[Array, " batch"]:
            total = model._error(model._decode(encoding, branch), target)
            if sensors := model.sensors:
                guess = sensors.guess(encoding.summary + model.branches[branch])
                total += sensors.error(guess, *map(vector_of, (encoding.last, real.observation)))
            return total

        still = jax.lax.stop_gradient((self, encoding))
        numbers = jnp.arange(len(self.branches))
        nearest = jax.lax.map(lambda branch: error(*still, branch[None]), numbers).argmin(0)
        losses = {
            "observation_loss": error(self, encoding, nearest),
            "branch_loss": -layers.log_likelihood(self.chances(encoding.summary), nearest),
            **self.outcome.losses(encoding.summary + self.branches[nearest], *real[2:]),
        }
        total = sum(losses.values(), jnp.zeros(()))
        return {"loss": total, **losses}, self._observation(encoding, nearest)

    def _encode(
        self,
        history: History,
        action: Float[Array, "batch action"],
        augmenting: PRNGKeyArray | None = None,
    ) -> Encoding:
        past = frame_of(history.observations)
        if augmenting is not None and self.shape.levels > 2 and self.settings.wear:
            past = degraded(past, self.background, self.settings.wear, augmenting)
        taken = jnp.concatenate([history.actions, action[:, None]], axis=1)
        conditioning = self.actions(jax.lax.collapse(layers.features(self.action_layout, taken), 1))
        if self.sensors:
            sensed = self.sensors.read(history.part(vector_of), action)
            conditioning += self.sensors.conditioning(sensed)
        x = self.embedding(self.background.stacked(past, self.side)) + self.places
        for block in self.blocks:
            x = recomputed(ResidualBlock.__call__, block, x, conditioning)
        cells, patches = self.expansion(x), self._patches(past[:, -1])
        if not self.sensors:
            return Encoding(cells, _max_pooled(cells), patches)
        last = {FRAME: patches, VECTOR: vector_of(history.observation)}
        return Encoding(cells, _max_pooled(cells) + sensed, last)

    def _observation(self, encoding: Encoding, branch: Branches) -> Observations:
        frame = self._frame(self._decode(encoding, branch))
        if not self.sensors:
            return frame
        guess = self.sensors.guess(encoding.summary + self.branches[branch])
        return {FRAME: frame, VECTOR: self.sensors.following(guess, vector_of(encoding.last))}

    def _patches(self, frame: Frames) -> Grid:
        binary = self.shape.levels == 2
        return to_patches(
            frame.astype(jnp.float32) if binary else self.background(frame), self.side
        )

    def _decode(self, encoding: Encoding, branch: Branches) -> Grid:
        """Logits where pixels are on or off. Shades are what is kept of the last, and a change."""
        last: Grid = frame_of(encoding.last)
        x = jax.nn.relu(encoding.cells + self.branches[branch][:, None, None])
        if self.keeping is None:
            return self.drawing(x) + KEEPING * (2 * last - 1)
        return self.drawing(x) + jax.nn.sigmoid(self.keeping(x) + 1) * last

    def _error(self, decoded: Grid, target: Grid) -> Float[Array, " batch"]:
        if self.shape.levels == 2:
            errors = optax.sigmoid_binary_cross_entropy(decoded, target)
        else:
            shown = jnp.minimum(4 * jnp.abs(target), 1)
            errors = (decoded - target) ** 2 * (1 + (self.settings.omission - 1) * shown)
        return jax.lax.collapse(errors, 1).sum(-1)

    def _frame(self, decoded: Grid) -> Frames:
        pixels = from_patches(decoded, self.side, self.shape.height, self.shape.width)
        binary = self.shape.levels == 2
        return (pixels > 0).astype(jnp.uint8) if binary else self.background.restore(pixels)


def _max_pooled(x: Grid) -> Float[Array, "batch channels"]:
    """A mean would drown what is true of one cell alone."""
    return jax.lax.collapse(x, 1, 3).max(1)
