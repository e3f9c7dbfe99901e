"""A small convolutional model that draws several possible next frames, and gives each a chance.

Only the branch nearest to the real frame learns from it. So the branches share out the ways in
which a step can go, and each stays sharp where their mean would be a blur.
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

from simple_rl.config.ranges import Depth, Positive, Share, Width
from simple_rl.data.batches import Batch, History, Observations
from simple_rl.data.replay import Statistics
from simple_rl.models.model import ModelSettings, Prediction, WorldModel
from simple_rl.models.multistep import Frames, Losses, OutcomeHead, Truth, unrolled, worn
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
            blocks=tuple(Block.create(generator, width) for _ in range(self.depth)),
            widening=Linear.create(generator, width, hidden),
            branches=parameter(generator.normal(0, 0.1, (self.branches, hidden))),
            drawing=Linear.create(generator, hidden, pixels, 0.1),
            keeping=None if shape.levels == 2 else Linear.create(generator, hidden, pixels, 0.1),
            chances=Linear.create(generator, hidden, self.branches, 0.1),
            outcome=OutcomeHead.create(generator, hidden, hidden),
            background=Background.blank(shape),
            sensors=Sensors.create(generator, layouts.flat, self.history, hidden, width)
            if layouts.observation.mixed
            else None,
            shape=shape,
            side=side,
            action_layout=layouts.action,
            settings=self,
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


class Reading(NamedTuple):
    """What all the branches start from."""

    cells: Grid
    summary: Float[Array, "batch hidden"]
    last: Observations  # With its frame cut into patches.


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
        reading = self._read(state, action)
        branch = jax.random.categorical(branch_key, self.chances(reading.summary))
        seen = self._observation(reading, branch)
        outcome = self.outcome.sample(reading.summary + self.branches[branch], ending_key)
        return state.then(action, seen), Prediction(seen, *outcome, info={})

    def adapted(self, statistics: Statistics) -> Self:
        return dataclasses.replace(
            self,
            background=Background.of(statistics.frames),
            outcome=self.outcome.adapted(statistics.rewards),
            sensors=self.sensors and self.sensors.adapted(statistics),
        )

    def _learn(
        self, history: History, truth: Truth, keys: PRNGKeyArray
    ) -> tuple[Losses, Observations]:
        reading = self._read(history, truth.action, keys)
        target = self._patches(truth.frame)

        def error(model: Self, reading: Reading, branch: Branches) -> Float[Array, " batch"]:
            total = model._error(model._draw(reading, branch), target)
            if sensors := model.sensors:
                guess = sensors.guess(reading.summary + model.branches[branch])
                total += sensors.error(guess, *map(vector_of, (reading.last, truth.observation)))
            return total

        still = jax.lax.stop_gradient((self, reading))
        numbers = jnp.arange(len(self.branches))
        nearest = jax.lax.map(lambda branch: error(*still, branch[None]), numbers).argmin(0)
        losses = {
            "observation_loss": error(self, reading, nearest),
            "branch_loss": -layers.log_likelihood(self.chances(reading.summary), nearest),
            **self.outcome.losses(reading.summary + self.branches[nearest], truth),
        }
        total = sum(losses.values(), jnp.zeros(()))
        return {"loss": total, **losses}, self._observation(reading, nearest)

    def _read(
        self,
        history: History,
        action: Float[Array, "batch action"],
        wearing: PRNGKeyArray | None = None,
    ) -> Reading:
        past = frame_of(history.observations)
        if wearing is not None and self.shape.levels > 2 and self.settings.wear:
            past = worn(past, self.background, self.settings.wear, wearing)
        taken = jnp.concatenate([history.actions, action[:, None]], axis=1)
        news = self.actions(jax.lax.collapse(layers.features(self.action_layout, taken), 1))
        if self.sensors:
            sensed = self.sensors.read(history.part(vector_of), action)
            news += self.sensors.telling(sensed)
        x = self.embedding(self.background.stacked(past, self.side)) + self.places
        for block in self.blocks:
            x = recomputed(Block.__call__, block, x, news)
        cells, patches = self.widening(x), self._patches(past[:, -1])
        if not self.sensors:
            return Reading(cells, _strongest(cells), patches)
        last = {FRAME: patches, VECTOR: vector_of(history.observation)}
        return Reading(cells, _strongest(cells) + sensed, last)

    def _observation(self, reading: Reading, branch: Branches) -> Observations:
        frame = self._frame(self._draw(reading, branch))
        if not self.sensors:
            return frame
        guess = self.sensors.guess(reading.summary + self.branches[branch])
        return {FRAME: frame, VECTOR: self.sensors.following(guess, vector_of(reading.last))}

    def _patches(self, frame: Frames) -> Grid:
        binary = self.shape.levels == 2
        return to_patches(frame.astype(jnp.float32) if binary else self.background(frame), self.side)

    def _draw(self, reading: Reading, branch: Branches) -> Grid:
        """Logits where pixels are on or off. Shades are what is kept of the last, and a change."""
        last: Grid = frame_of(reading.last)
        x = jax.nn.relu(reading.cells + self.branches[branch][:, None, None])
        if self.keeping is None:
            return self.drawing(x) + KEEPING * (2 * last - 1)
        return self.drawing(x) + jax.nn.sigmoid(self.keeping(x) + 1) * last

    def _error(self, drawn: Grid, target: Grid) -> Float[Array, " batch"]:
        if self.shape.levels == 2:
            errors = optax.sigmoid_binary_cross_entropy(drawn, target)
        else:
            shown = jnp.minimum(4 * jnp.abs(target), 1)
            errors = (drawn - target) ** 2 * (1 + (self.settings.omission - 1) * shown)
        return jax.lax.collapse(errors, 1).sum(-1)

    def _frame(self, drawn: Grid) -> Frames:
        pixels = from_patches(drawn, self.side, self.shape.height, self.shape.width)
        binary = self.shape.levels == 2
        return (pixels > 0).astype(jnp.uint8) if binary else self.background.restore(pixels)


def _strongest(x: Grid) -> Float[Array, "batch channels"]:
    """A mean would drown what is true of one cell alone."""
    return jax.lax.collapse(x, 1, 3).max(1)
