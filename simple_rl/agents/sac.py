"""Soft actor-critic (Haarnoja et al., 2018) on real steps, with model-based value expansion.

    V(s) = Q(s, a) + alpha (H(pi(. | s)) - target entropy),  a ~ pi(. | s)

The critics regress on `r + discount V(s')`, the actor ascends `V`, and `alpha` is tuned toward the
target entropy. A part of each batch is also dreamed on for a few steps. There `V` is a
lambda-return whose lambda is the `Trust` in the model. The actor's gradient goes back through the
model, as in SAC-SVG (Amos et al., 2021), and the critics learn from those steps too (Feinberg et
al., 2018). At a trust of 0, this is plain SAC.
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
from annotated_types import Interval
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from numpy.typing import NDArray

from simple_rl.agents.algorithm import Agent, Algorithm, Experience
from simple_rl.agents.critics import Critics
from simple_rl.agents.rollout import where
from simple_rl.agents.scales import STEPS_FOR_CLASSES, TYPICAL_REWARD, Scales
from simple_rl.agents.soft_values import CriticBatch, Expansion, SoftValues, Starts
from simple_rl.agents.trust import Trust
from simple_rl.config.binding import part
from simple_rl.config.types import Count, Depth, Positive, Share, Size, Weight, Width
from simple_rl.data.batches import Buffer, History
from simple_rl.models.simulator import Simulator
from simple_rl.nets.layers import MLP, Linear
from simple_rl.policies.distributions import Noise, Sampling
from simple_rl.policies.squashed import SquashedActor
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Optimizer, Scalars, Task, Terms, Weighted
from simple_rl.trainer.update import apply_gradients, train_step

CRITIC_UPDATES = 2  # In an iteration, for one of the actor.
FIRST_TEMPERATURE, TEMPERATURE_RATE = 0.02, 0.01
EARLY_STEPS, EARLY_FACTOR = 700, 6  # The first real steps get more iterations each.
# In real steps. Where an episode can end, exploring soon costs more than it finds.
EXPLORATION_HALF_LIFE, HALF_LIFE_WITH_ENDINGS, IMITATION_HALF_LIFE = 6000, 1000, 3000
EXTRA_STEPS_HALF_LIFE = 600  # In rewarded steps.
# Target entropies while nothing is known, in the units of `entropy` and `class_entropy`.
EXPLORING_ENTROPY, EXPLORING_CLASS_ENTROPY = 0.2, 0.4
OFFLINE_ITERATIONS = 1000  # In each epoch.
# The policy is the actor's Polyak average, over this share of the iterations so far. The actor
# itself is always trying something that no real step has yet put to the test.
AVERAGED_SHARE, MOST_AVERAGED = 0.05, 1500
ATTENTION_WEIGHT = 0.03


class SACState(NamedTuple):
    actor_offset: SquashedActor  # The actor's weights, less those of their moving average.
    critics: Critics
    targets: Critics
    actor_optimizer: optax.OptState
    critic_optimizer: optax.OptState
    log_temperatures: Float[Array, " 2"]
    trust: Trust
    reward_scale: Float[Array, ""]  # That the critics have learned, or 0 before any reward.
    dreams: Starts  # Where the last iteration's dreams ended.
    continuation: Float[Array, " dreams"]  # The chance that each goes on from there.


class ActorOutputs(NamedTuple):
    """What the actor's loss finds on its way."""

    entropies: Float[Array, " 2"]
    report: Scalars
    expansion: Expansion | None = None


@dataclass(frozen=True)
class SAC(Algorithm):
    optimizer: Optimizer = part("policy/Optimizer", Optimizer())
    critic_optimizer: Optimizer = part("critic/Optimizer", Optimizer())
    iterations: Positive = 0.8  # For each real step.
    batch_size: Annotated[int, Interval(ge=2, le=10**6)] = 64
    width: Width = 128  # Of the critics.
    depth: Depth = 2
    discount: Annotated[float, Interval(ge=0, le=0.9999)] | None = None  # None: see `Scales`.
    target_rate: Share = 0.1  # Of the target critics' moving average, in an iteration.
    steps: Depth | None = None  # Of real rewards in a target. None fits the action space.
    extra_steps: Count = 0  # So many more at first, as in BBF (Schwarzer et al., 2023).
    entropy: float = -0.7  # Wanted of each continuous dimension. A uniform one has 0.69.
    class_entropy: Share = 0.4  # Wanted of the discrete dimensions, as a share of the most.
    dreams: Size = 32
    horizon: Depth = 2
    rollout_epsilon: Share = 0.0  # The chance of random discrete actions in a dream's first step.
    persistence: Share = 0.95  # The chance that a trusted dream goes on in the next iteration.
    curiosity: Weight = 1.0  # In typical rewards, for each multiple of the usual disagreement.
    penalty: Weight = 0.3  # A cost in the same units, in its place where nothing is explored.
    imitation: Weight = 1.0  # Of the cloning loss, where there is an expert. It decays.

    def replays(self, new_steps: int, earlier_steps: int) -> int:
        early = 1 + (EARLY_FACTOR - 1) * math.exp(-earlier_steps / EARLY_STEPS)
        return math.ceil(self.iterations * (new_steps * early or OFFLINE_ITERATIONS))

    def explorer(self, agent: Agent) -> SquashedActor:
        actor: SquashedActor = jax.tree.map(operator.add, agent.policy, agent.memory.actor_offset)
        return actor

    def after_cloning(self, agent: Agent) -> Agent:
        critics = dataclasses.replace(agent.memory.critics, encoder=agent.policy.encoder)
        return agent._replace(memory=agent.memory._replace(critics=critics, targets=critics))

    def first_networks(
        self, policy: SquashedActor, layouts: Layouts, generator: np.random.Generator
    ) -> Critics:
        inputs = len(policy.body.layers[0].weight)
        critics = Critics.create(generator, inputs, [self.width] * self.depth, layouts.action)
        return dataclasses.replace(critics, encoder=policy.encoder)

    def first_memory(self, policy: SquashedActor, networks: Critics) -> SACState:
        layout = policy.layouts.observation
        nothing = layout.make(lambda shape, kind: jnp.zeros((self.dreams, *shape), kind))
        history = History.first(nothing, policy.layout.blank, policy.frames)
        return SACState(
            actor_offset=jax.tree.map(jnp.zeros_like, policy),
            critics=networks,
            targets=networks,
            actor_optimizer=self._actor_task.start(policy),
            critic_optimizer=_task(self.critic_optimizer).start(networks),
            log_temperatures=jnp.full(2, math.log(FIRST_TEMPERATURE), jnp.float32),
            trust=Trust.none(),
            reward_scale=jnp.zeros(()),
            dreams=Starts(history, jnp.zeros(self.dreams, jnp.int32)),
            continuation=jnp.zeros(self.dreams),
        )

    def evaluated(
        self, agent: Agent, world: Simulator, rows: NDArray[np.int32], seed: int
    ) -> Agent:
        measure = compiled("trust", SAC._measured_trust, self)
        trust = measure(*devices.replicate((agent, world, rows, np.uint32(seed))))
        return agent._replace(memory=agent.memory._replace(trust=trust))

    def _measured_trust(
        self, agent: Agent, world: Simulator, rows: Int[Array, " batch"], seed: Int[Array, ""]
    ) -> Trust:
        world = world.for_training()
        values, memory = self._values(agent, world.buffer)
        return values.evaluated(world, memory.trust, rows, devices.key_at(seed))

    def adapted(self, agent: Agent, policy: SquashedActor, real: Buffer) -> Agent:
        renormalize = compiled("renormalize", _renormalized)
        found: Agent = renormalize(*devices.replicate((agent, policy, real)))
        return found

    def _values(self, agent: Agent, real: Buffer) -> tuple[SoftValues, SACState]:
        """By the target critics. The memory comes back in the present units of reward."""
        policy = self.explorer(agent)
        scales = Scales.of(real, self.discount, bool(policy.layout.classes))
        memory = _rescaled(_with_background(agent.memory, policy), scales.reward, real)
        wanted, _ = self._entropies(policy.layout, _exploration_weight(real))
        temperatures = jnp.exp(memory.log_temperatures)
        return SoftValues(policy, memory.targets, scales, temperatures, wanted), memory

    def learn_from(
        self, agent: Agent, experience: Experience, clock: Clock
    ) -> tuple[Agent, Scalars]:
        real = experience.real
        values, memory = self._values(agent, real)
        policy = values.policy
        actor_key, rows_key, target_key = jax.random.split(clock.key, 3)
        wanted, ranges = self._entropies(policy.layout, _exploration_weight(real))

        def objective(actor: SquashedActor) -> Any:
            ours = dataclasses.replace(values, policy=actor)
            loss, outputs = self._actor_loss(ours, experience, memory, actor_key)
            return loss + self._imitation(actor, real, jax.random.fold_in(actor_key, 1)), outputs

        gradients, (entropies, report, expansion) = jax.grad(objective, has_aux=True)(policy)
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
        batches = [values.real(real.table, rows, *self._steps(policy.layout, real), target_key)]
        if expansion:
            batches.append(expansion.batch)
            memory = memory._replace(
                dreams=expansion.ends, continuation=self.persistence * expansion.whole_trust
            )
        memory, losses = self._train_critics(memory, batches, clock)
        policy = dataclasses.replace(policy, encoder=memory.targets.encoder)
        policy, actor_offset = averaged(agent.policy, policy, clock.iteration)
        report |= norms | losses | {"discount": values.scales.discount, "entropy": entropies.sum()}
        return Agent(policy, memory._replace(actor_offset=actor_offset)), report

    def _steps(self, layout: Layout, real: Buffer) -> tuple[Int[Array, ""], int]:
        """The n of n-step targets, now and at most. A long target brings a late reward to features
        that cannot yet carry it, and a short one tells actions apart.
        """
        least = self.steps or (STEPS_FOR_CLASSES if layout.classes else 1)
        extra = self.extra_steps * 0.5 ** (real.rewarded_steps / EXTRA_STEPS_HALF_LIFE)
        return least + jnp.round(extra).astype(jnp.int32), least + self.extra_steps

    @property
    def _actor_task(self) -> Task:
        return dataclasses.replace(Task.of(self.optimizer), trainable=_all_but_the_encoder)

    def _actor_loss(
        self, values: SoftValues, experience: Experience, memory: SACState, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], ActorOutputs]:
        """Minus the value of states. Those that are dreamed on weigh more as the trust grows."""
        rows_key, act_key, dream_key, going_key, *noise_keys = jax.random.split(key, 6)
        real, world, frames = experience.real, experience.world, values.policy.frames
        count = self.dreams if world else 0
        rows = real.steps.draw(rows_key, max(self.batch_size // 2, 2 * self.dreams))
        decision = values.act(real.table.history(rows[count:], frames), act_key)
        entropies, (_, plain) = decision.details.entropies, values.of(decision)
        report = {"value": plain.mean() / values.scales.reward}
        if not world:
            return -plain.mean(), ActorOutputs(entropies.mean(0), report)
        starts = Starts(real.table.history(rows[:count], max(frames, world.frames)), rows[:count])
        if world.frames <= frames:  # Or a dream's end would lack what the model reads.
            starts = where(
                jax.random.bernoulli(going_key, memory.continuation), memory.dreams, starts
            )
        draw = functools.partial(Noise.draw, values.policy.layout)
        first = draw(noise_keys[0], (1, count), Sampling(epsilon=self.rollout_epsilon))
        later = draw(noise_keys[1], (self.horizon, count), Sampling())
        noise = jax.tree.map(lambda *x: jnp.concatenate(x), first, later)
        found = values.expanded(
            world, memory.trust, starts, noise, self._curiosity(real), dream_key
        )
        share = 1 - memory.trust.value
        value = (found.values.sum() + share * plain.sum()) / (count + share * len(plain))
        entropies = jnp.concatenate([entropies, found.entropies]).mean(0)
        report["trust"] = memory.trust.value
        return -value, ActorOutputs(entropies, report, found)

    def _imitation(self, actor: SquashedActor, real: Buffer, key: PRNGKeyArray) -> Any:
        """Keeps the actor near the expert until the critics know better, as in DAPG (Rajeswaran et
        al., 2018).
        """
        if real.expert is None:
            return 0.0
        rows = real.expert.draw(key, self.batch_size // 2)
        terms = actor.cloning_loss(real.table.history(rows, actor.frames), real.table.actions[rows])
        own_steps = jnp.maximum(real.steps.size - real.expert.size, 0)
        return self.imitation * 0.5 ** (own_steps / IMITATION_HALF_LIFE) * jnp.mean(terms["loss"])  # type: ignore[arg-type]

    def _curiosity(self, real: Buffer) -> Float[Array, ""]:
        """The weight of novelty in a dreamed reward: a bonus that decays, or else a penalty."""
        bonus, cost = self.curiosity * _exploration_weight(real), self.penalty * real.has_signal
        return TYPICAL_REWARD * jnp.where(_explores(real), bonus, -cost)

    def _train_critics(
        self, memory: SACState, batches: list[CriticBatch], clock: Clock
    ) -> tuple[SACState, Scalars]:
        critics, optimizer = memory.critics, memory.critic_optimizer
        task = _task(self.critic_optimizer)
        for turn in range(CRITIC_UPDATES):
            batch = jax.tree.map(functools.partial(_share, turn), *batches)
            critics, optimizer, report = train_step(
                task, critics, optimizer, batch, clock.key, clock.iteration
            )
        targets = optax.incremental_update(critics, memory.targets, self.target_rate)
        memory = memory._replace(critics=critics, critic_optimizer=optimizer, targets=targets)
        return memory, {f"critic_{name}": value for name, value in report.items()}

    def _entropies(self, layout: Layout, exploration: Float[Array, ""]) -> tuple[Any, Any]:
        """The targets for the continuous and the discrete dimensions, and a large miss of each."""
        most = float(np.log(layout.classes).sum())
        each = self.entropy + exploration * max(EXPLORING_ENTROPY - self.entropy, 0)
        spread = self.class_entropy * most + exploration * most * max(
            EXPLORING_CLASS_ENTROPY - self.class_entropy, 0
        )
        wanted = jnp.array([each * layout.reals, spread], jnp.float32)
        return wanted, np.float32([layout.reals or 1, most or 1])  # type: ignore[arg-type]


def averaged(
    average: SquashedActor, actor: SquashedActor, iteration: Int[Array, ""]
) -> tuple[SquashedActor, SquashedActor]:
    """The average one iteration later, and the actor's offset from it."""
    rate = 1 / jnp.clip(AVERAGED_SHARE * iteration, 1, MOST_AVERAGED)
    # Not optax.incremental_update, whose rounding would move what is frozen, such as normalisers.
    average = jax.tree.map(lambda old, new: old + rate * (new - old), average, actor)
    return average, jax.tree.map(operator.sub, actor, average)


def _explores(real: Buffer) -> Bool[Array, ""]:
    """Not offline, nor with an expert."""
    return (real.steps.size > real.steps.initial_size) & (real.expert is None)


def _exploration_weight(real: Buffer) -> Float[Array, ""]:
    """From 1, it decays as rewards come that say something. It is 0 while they lead the way."""
    half_life = jnp.where(real.has_endings, HALF_LIFE_WITH_ENDINGS, EXPLORATION_HALF_LIFE)
    return _explores(real) * (1 - real.guidance) * 0.5 ** (real.informative_steps / half_life)


def _rescaled(memory: SACState, scale: Float[Array, ""], real: Buffer) -> SACState:
    """The critics keep their values in new units, as in Pop-Art (van Hasselt et al., 2016)."""
    ratio = jnp.where(memory.reward_scale > 0, scale / memory.reward_scale, 1)
    critics, targets = (
        dataclasses.replace(x, heads=optax.tree.scale(ratio, x.heads))
        for x in (memory.critics, memory.targets)
    )
    known = jnp.where(real.rewarded_steps > 0, scale, 0)
    return memory._replace(critics=critics, targets=targets, reward_scale=known)


def _renormalized(agent: Agent, policy: SquashedActor, real: Buffer) -> Agent:
    """With the normalisers of `policy`. Each first layer is refitted, to keep its outputs."""
    history = real.table.history(real.steps.draw(devices.key_at(0), 512), policy.frames)
    old, new = agent.policy.numbers(history), policy.numbers(history)
    varies = new.var(0) > 1e-6
    slope = jnp.where(varies, ((old - old.mean(0)) * new).mean(0) / new.var(0), 1)
    shift = (old - slope * new).mean(0)

    def refitted(body: MLP) -> MLP:
        first, count = body.layers[0], len(slope)
        weight = first.weight.at[:count].multiply(slope[:, None])
        layer = Linear(weight, first.bias + shift @ first.weight[:count])
        return dataclasses.replace(body, layers=(layer, *body.layers[1:]))

    memory = agent.memory
    policy, offset = (
        dataclasses.replace(x, body=refitted(x.body)) for x in (policy, memory.actor_offset)
    )
    critics, targets = (
        dataclasses.replace(x, bodies=tuple(map(refitted, x.bodies)))
        for x in (memory.critics, memory.targets)
    )
    return Agent(policy, memory._replace(actor_offset=offset, critics=critics, targets=targets))


def _with_background(memory: SACState, policy: SquashedActor) -> SACState:
    """The actor's is the one that is fitted to the data."""
    if not policy.encoder:
        return memory
    both = memory.critics, memory.targets
    background = policy.encoder.background
    critics, targets = (eqx.tree_at(lambda x: x.encoder.background, x, background) for x in both)
    return memory._replace(critics=critics, targets=targets)


def _all_but_the_encoder(policy: SquashedActor) -> Any:
    chosen = jax.tree.map(lambda _: True, policy)
    return dataclasses.replace(chosen, encoder=jax.tree.map(lambda _: False, policy.encoder))


def _share(turn: int, *columns: Array) -> Array:
    return jnp.concatenate([x[turn::CRITIC_UPDATES] for x in columns])


def _task(optimizer: Optimizer) -> Task:
    return Task(_critic_loss, lambda batches, key, step: batches, optimizer)


def _critic_loss(critics: Critics, batch: CriticBatch, keys: PRNGKeyArray) -> Terms:
    inputs, nll = batch.numbers, None
    if critics.encoder and batch.frames:
        seen, nll = critics.encoder.with_loss(batch.frames)
        inputs = jnp.concatenate([inputs, seen], axis=-1)
    loss = ((critics(inputs, batch.actions) - batch.targets) ** 2).sum(0)
    terms = {"loss": loss}
    if nll is not None:
        terms = {"loss": loss + ATTENTION_WEIGHT * nll, "focus_loss": nll}
    return {name: Weighted(term, batch.weights) for name, term in terms.items()}
