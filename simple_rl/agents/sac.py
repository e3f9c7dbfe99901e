"""Soft actor-critic on real steps, which leans on the model as far as it is measured to deserve.

With a model, a part of each batch is dreamed on for a few steps. The actor's gradient goes back
through those steps, and the critics learn from them too. Both count by `Trust`: at 0, this is plain
soft actor-critic.
"""

import dataclasses
import functools
import math
import operator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.agents.algorithm import Agent, Algorithm, Experience
from simple_rl.agents.critics import Critics
from simple_rl.agents.rollout import where
from simple_rl.agents.scales import STEPS_FOR_CLASSES, TYPICAL_REWARD, Scales
from simple_rl.agents.soft_values import Dreamed, CriticBatch, SoftValues, Starts
from simple_rl.agents.trust import Trust
from simple_rl.config.binding import part
from simple_rl.config.ranges import Depth, Positive, Range, Share, Size, Weight, Width
from simple_rl.data.batches import Buffer, History
from simple_rl.models.simulator import Simulator
from simple_rl.policies.squashed import SquashedActor
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Optimizer, Scalars, Task, Terms, Weighted
from simple_rl.trainer.update import apply_gradients, train_step

CRITIC_UPDATES = 2  # In an iteration, for one of the actor.
TARGET_RATE = 0.04
FIRST_TEMPERATURE, TEMPERATURE_RATE = 0.02, 0.01
EARLY_STEPS, EARLY_FACTOR = 1000, 3  # The first real steps get more iterations each.
WONDER_HALF_LIFE = 1000  # Real steps.
# While nothing is known: of each real entry, and of the discrete ones as a share of the most.
WONDERING_ENTROPY, WONDERING_CLASS_ENTROPY = 0.5, 0.4
OFFLINE_ITERATIONS = 1000  # In each epoch.
# The policy is the actor's moving average, over this share of the iterations so far. The actor
# itself is always trying something that no real step has yet put to the test.
AVERAGED_SHARE, MOST_AVERAGED = 0.05, 1500
APPRAISED_STEPS, APPRAISAL_PERIOD = 128, 500
FOCUS_WEIGHT = 0.03


class Memory(NamedTuple):
    lead: SquashedActor  # The actor's weights, less the policy's.
    critics: Critics
    targets: Critics
    actor_optimizer: optax.OptState
    critic_optimizer: optax.OptState
    log_temperatures: Float[Array, " 2"]
    trust: Trust
    appraised: Int[Array, " 2"]  # When it was measured: the held-out steps, and the iteration.
    dreams: Starts  # Where the last iteration's dreams ended.
    beliefs: Float[Array, " dreams"]  # The chance that each goes on from there.


class Acted(NamedTuple):
    """What the actor's loss finds on its way."""

    entropies: Float[Array, " 2"]
    report: Scalars
    dreamed: Dreamed | None = None


@dataclass(frozen=True)
class SAC(Algorithm):
    optimizer: Optimizer = part("policy/Optimizer", Optimizer())
    critic_optimizer: Optimizer = part("critic/Optimizer", Optimizer())
    iterations: Positive = 1.0  # For each real step.
    batch_size: Annotated[int, Range(2, 10**6)] = 128
    width: Width = 128  # Of the critics.
    depth: Depth = 2
    discount: Annotated[float, Range(0, 0.9999)] | None = None  # None fits the episodes' length.
    steps: Depth | None = None  # Of real rewards in a target. None fits the action space.
    entropy: float = -0.3  # Wanted of each real entry. A uniform one has 0.69.
    class_entropy: Share = 0.4  # Wanted of the discrete entries, as a share of the most.
    dreams: Size = 32
    horizon: Depth = 3
    rollout_epsilon: Share = 0.0  # The chance that a dream's first step takes random classes.
    persistence: Share = 0.95  # The chance that a trusted dream goes on in the next iteration.
    curiosity: Weight = 1.0  # In typical rewards, for each multiple of the usual disagreement.
    penalty: Weight = 0.3  # A cost in the same units, which stays.
    final_rate: Share = 0.3  # Within each epoch the actor's rate falls to this share of itself.

    def replays(self, new_steps: int, earlier_steps: int) -> int:
        early = 1 + (EARLY_FACTOR - 1) * math.exp(-earlier_steps / EARLY_STEPS)
        return math.ceil(self.iterations * (new_steps * early or OFFLINE_ITERATIONS))

    def explorer(self, agent: Agent) -> SquashedActor:
        actor: SquashedActor = jax.tree.map(operator.add, agent.policy, agent.memory.lead)
        return actor

    def first_networks(
        self, policy: SquashedActor, layouts: Layouts, generator: np.random.Generator
    ) -> Critics:
        inputs = len(policy.body.layers[0].weight)
        critics = Critics.create(generator, inputs, [self.width] * self.depth, layouts.action)
        return dataclasses.replace(critics, encoder=policy.encoder)

    def first_memory(self, policy: SquashedActor, networks: Critics) -> Memory:
        layout = policy.layouts.observation
        nothing = layout.make(lambda shape, kind: jnp.zeros((self.dreams, *shape), kind))
        history = History.first(nothing, policy.layout.blank, policy.frames)
        return Memory(
            lead=jax.tree.map(jnp.zeros_like, policy),
            critics=networks,
            targets=networks,
            actor_optimizer=self._actor_task.start(policy),
            critic_optimizer=_task(self.critic_optimizer).start(networks),
            log_temperatures=jnp.full(2, math.log(FIRST_TEMPERATURE), jnp.float32),
            trust=Trust(*jnp.zeros(len(Trust._fields))),
            appraised=jnp.zeros(2, jnp.int32),
            dreams=Starts(history, jnp.zeros(self.dreams, jnp.int32)),
            beliefs=jnp.zeros(self.dreams),
        )

    def learn_from(
        self, agent: Agent, experience: Experience, clock: Clock
    ) -> tuple[Agent, Scalars]:
        policy, real, world = self.explorer(agent), experience.real, experience.world
        memory = _with_backdrop(agent.memory, policy)
        trust_key, actor_key, rows_key, target_key = jax.random.split(clock.key, 4)
        wanted, ranges = self._entropies(policy.layout, _wonder(real))
        classes, temperatures = bool(policy.layout.classes), jnp.exp(memory.log_temperatures)
        scales = Scales.of(real, self.discount, classes)
        values = SoftValues(policy, memory.critics, scales, temperatures, wanted)
        if world:
            memory = _appraised(memory, values, world, clock._replace(key=trust_key))

        def objective(actor: SquashedActor) -> Any:
            ours = dataclasses.replace(values, policy=actor)
            return self._actor_loss(ours, experience, memory, actor_key)

        gradients, (entropies, report, dreamed) = jax.grad(objective, has_aux=True)(policy)
        task, rate = self._actor_task, clock.rate_factor
        policy, actor_optimizer, norms = apply_gradients(
            task,
            policy,
            memory.actor_optimizer,
            task.partition(gradients)[0],
            clock.iteration,
            rate,
        )
        lack = jnp.clip((wanted - entropies) / ranges, -1, 1)
        log_temperatures = jnp.clip(memory.log_temperatures + TEMPERATURE_RATE * lack, -14, 2)
        memory = memory._replace(actor_optimizer=actor_optimizer, log_temperatures=log_temperatures)

        rows = real.steps.draw(rows_key, CRITIC_UPDATES * self.batch_size)
        slow = dataclasses.replace(policy, encoder=memory.targets.encoder)
        later = dataclasses.replace(values, policy=slow, critics=memory.targets)
        steps = self.steps or (STEPS_FOR_CLASSES if classes else 1)
        lessons = [later.real(real.table, rows, steps, target_key)]
        if dreamed:
            lessons.append(dreamed.lessons)
            memory = memory._replace(dreams=dreamed.ends, beliefs=self.persistence * dreamed.belief)
        memory, losses = self._train_critics(memory, lessons, scales, clock)
        policy = dataclasses.replace(policy, encoder=memory.critics.encoder)
        policy, lead = averaged(agent.policy, policy, clock.iteration)
        report |= norms | losses | {"discount": scales.discount}
        return Agent(policy, memory._replace(lead=lead)), report

    @property
    def _actor_task(self) -> Task:
        return dataclasses.replace(Task.of(self.optimizer), trainable=_all_but_the_eyes)

    def _actor_loss(
        self, values: SoftValues, experience: Experience, memory: Memory, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Acted]:
        """Minus the value of states. Those that are dreamed on count the more, the more the model
        is trusted.
        """
        rows_key, act_key, dream_key, going_key = jax.random.split(key, 4)
        real, world, frames = experience.real, experience.world, values.policy.frames
        count = self.dreams if world else 0
        rows = real.steps.draw(rows_key, max(self.batch_size // 2, count + 1))
        starts = Starts(real.table.history(rows, max(frames, world.frames if world else 0)), rows)
        if world and world.frames <= frames:  # Or the memory would lack what the model reads.
            going = jax.random.bernoulli(going_key, memory.beliefs)
            first = where(going, memory.dreams, jax.tree.map(lambda x: x[:count], starts))
            starts = jax.tree.map(lambda x, all: jnp.concatenate([x, all[count:]]), first, starts)
        acts = values.act(starts.history, act_key, self.rollout_epsilon)
        entropies = acts[1].details.entropies.mean(0)
        _, plain = values.of(jax.tree.map(lambda x: x[count:], acts[1]))
        report = {"entropy": entropies.sum(), "value": plain.mean() / values.scales.reward}
        if not world:
            return -plain.mean(), Acted(entropies, report)
        starts, acts = jax.tree.map(lambda x: x[:count], (starts, acts))
        curiosity = self._curiosity(real)
        dreamed = values.dreamed(
            world, memory.trust, starts, acts, self.horizon, curiosity, dream_key
        )
        if world.frames > frames:
            dreamed = dreamed._replace(ends=memory.dreams)
        share = 1 - dreamed.trust
        value = (dreamed.values.sum() + share * plain.sum()) / (count + share * len(plain))
        report |= {"trust": memory.trust.of(jnp.ones(()))}
        return -value, Acted(entropies, report, dreamed)

    def _curiosity(self, real: Buffer) -> Float[Array, ""]:
        """Offline there is only the penalty."""
        return TYPICAL_REWARD * (self.curiosity * _wonder(real) - self.penalty * real.has_signal)

    def _train_critics(
        self, memory: Memory, lessons: list[CriticBatch], scales: Scales, clock: Clock
    ) -> tuple[Memory, Scalars]:
        critics, optimizer, task = (
            memory.critics,
            memory.critic_optimizer,
            _task(self.critic_optimizer),
        )
        for turn in range(CRITIC_UPDATES):
            batch = jax.tree.map(functools.partial(_share, turn), *lessons)
            batch = batch._replace(targets=batch.targets.clip(scales.low, scales.high))
            critics, optimizer, report = train_step(
                task, critics, optimizer, batch, clock.key, clock.iteration
            )
        targets = optax.incremental_update(critics, memory.targets, TARGET_RATE)
        memory = memory._replace(critics=critics, critic_optimizer=optimizer, targets=targets)
        return memory, {f"critic_{name}": value for name, value in report.items()}

    def _entropies(self, layout: Layout, wonder: Float[Array, ""]) -> tuple[Any, Any]:
        """Those wanted of the real and of the discrete entries, and the size of a large miss."""
        most = float(np.log(layout.classes).sum())
        each = self.entropy + wonder * max(WONDERING_ENTROPY - self.entropy, 0)
        spread = self.class_entropy * most + wonder * most * max(
            WONDERING_CLASS_ENTROPY - self.class_entropy, 0
        )
        wanted = jnp.array([each * layout.reals, spread], jnp.float32)
        return wanted, np.float32([layout.reals or 1, most or 1])  # type: ignore[arg-type]


def averaged(
    average: SquashedActor, actor: SquashedActor, iteration: Int[Array, ""]
) -> tuple[SquashedActor, SquashedActor]:
    """The average one iteration later, and the actor's lead over it."""
    rate = 1 / jnp.clip(AVERAGED_SHARE * iteration, 1, MOST_AVERAGED)
    # Not optax.incremental_update, whose rounding would move what is frozen, such as normalisers.
    average = jax.tree.map(lambda old, new: old + rate * (new - old), average, actor)
    return average, jax.tree.map(operator.sub, actor, average)


def _wonder(real: Buffer) -> Float[Array, ""]:
    """How much is still to be explored: from 1, it falls as the steps show what pays."""
    online = real.steps.size > real.steps.initial_size
    return online * 0.5 ** (real.evidence / WONDER_HALF_LIFE)


def _appraised(memory: Memory, values: SoftValues, world: Simulator, clock: Clock) -> Memory:
    """Measures the trust on new held-out steps, before the critics have learned them by heart.

    While none come, it measures on the newest again, which can only flatter the critics.
    """
    pool, (seen, when) = world.buffer.held_out, memory.appraised
    places = pool.size - 1 - jnp.arange(APPRAISED_STEPS)
    counts = places >= jnp.where(pool.size > seen, seen, 0)

    def measured() -> tuple[Trust, Array]:
        rows = pool.rows[jnp.maximum(places, 0)]
        trust = values.appraised(world, memory.trust, rows, counts, clock.key)
        return trust, jnp.stack([pool.size, clock.iteration])

    due = (pool.size > seen) | (clock.iteration >= when + APPRAISAL_PERIOD)
    trust, appraised = jax.lax.cond(due, measured, lambda: (memory.trust, memory.appraised))
    return memory._replace(trust=trust, appraised=appraised)


def _with_backdrop(memory: Memory, policy: SquashedActor) -> Memory:
    """The actor's is the one that is fitted to the data."""
    if not policy.encoder:
        return memory
    both = memory.critics, memory.targets
    background = policy.encoder.background
    critics, targets = (eqx.tree_at(lambda x: x.encoder.background, x, background) for x in both)
    return memory._replace(critics=critics, targets=targets)


def _all_but_the_eyes(policy: SquashedActor) -> Any:
    chosen = jax.tree.map(lambda _: True, policy)
    return dataclasses.replace(chosen, encoder=jax.tree.map(lambda _: False, policy.encoder))


def _share(turn: int, *columns: Array) -> Array:
    return jnp.concatenate([x[turn::CRITIC_UPDATES] for x in columns])


def _task(optimizer: Optimizer) -> Task:
    return Task(_critic_loss, lambda lessons, key, step: lessons, optimizer)


def _critic_loss(critics: Critics, batch: CriticBatch, keys: PRNGKeyArray) -> Terms:
    inputs, nll = batch.numbers, None
    if critics.encoder and batch.frames:
        seen, nll = critics.encoder.studied(batch.frames)
        inputs = jnp.concatenate([inputs, seen], axis=-1)
    loss = ((critics(inputs, batch.actions) - batch.targets) ** 2).sum(0)
    terms = {"loss": loss}
    if nll is not None:
        terms = {"loss": loss + FOCUS_WEIGHT * nll, "focus_loss": nll}
    return {name: Weighted(term, batch.weights) for name, term in terms.items()}
