"""Everything that a run has learned, as one pytree, and how it begins."""

import dataclasses
import logging
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from simple_rl.data.batches import Batch, Buffer
from simple_rl.envs.codec import Codecs
from simple_rl.learners.learner import Agent
from simple_rl.pipeline.settings import SimPLe
from simple_rl.process import seeds
from simple_rl.process.errors import UsageError
from simple_rl.storage import trees
from simple_rl.storage.checkpoints import Checkpoints
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.ledger import Manifest
from simple_rl.training.loop import Loop, TrainState
from simple_rl.training.tasks import Batches, EvalTask, Task, Terms
from simple_rl.training.warm_start import take_weights
from simple_rl.world.model import WorldModel

log = logging.getLogger(__name__)
MODEL_WEIGHTS, POLICY_WEIGHTS = "model/weights/", "agent/policy/"  # In a checkpoint's names.


class State(NamedTuple):
    model: TrainState | None
    agent: Agent
    cloning: Any  # The state of its optimiser.


def model_loop(settings: SimPLe) -> Loop:
    """The supervised trainer, set to train the world model on windows of the buffer."""
    trainer, model = settings.trainer, settings.model
    assert model is not None

    def loss(weights: WorldModel, batch: Batch, keys: PRNGKeyArray) -> Terms:
        return weights.loss(batch, keys)

    def batches(pool: str) -> Batches:
        def draw(buffer: Buffer, key: PRNGKeyArray, step: jax.Array) -> Batch:
            rows = getattr(buffer, pool).draw(key, trainer.batch_size)
            return buffer.table.batch(rows, model.history, model.steps)

        return draw

    return Loop(
        [Task(loss, batches("training"), trainer.optimizer, after=lambda x, n: x.after(n))],
        [EvalTask(loss, batches("held_out"), trainer.held_out_batches)],
        seed=seeds.derive(settings.seed, "world_model"),
        name="world_model",
    )


def first_state(settings: SimPLe, codecs: Codecs) -> State:
    def generator(name: str) -> np.random.Generator:
        return np.random.default_rng(seeds.derive(settings.seed, name, "weights"))

    settings.learner.check(codecs.layouts.action)
    policy = settings.policy.create(codecs.layouts, generator("policy"))
    model = settings.model and settings.model.create(codecs.layouts, generator("world_model"))
    if settings.policy_from_model or settings.share_trunk:
        _check_trunks(model, policy.actor, settings)

    def start(model: WorldModel | None, policy: Any) -> State:
        trained = None if model is None else model_loop(settings).start(model)
        cloning = settings.cloning.task(1).start(policy) if settings.cloning.steps else None
        return State(trained, Agent(policy, settings.learner.start(policy)), cloning)

    state: State = jax.device_get(jax.jit(start)(model, policy))
    return state


def with_earlier_model(state: State, run: str, codecs: Codecs) -> State:
    """Starts the world model from that of an earlier run, which may be smaller."""
    directory = RunDirectory.existing(run)
    codecs.check_same(stored_codecs(directory), f"the run {run}")
    saved = Checkpoints(directory.checkpoints).newest()
    assert state.model is not None
    stored = trees.under(MODEL_WEIGHTS, saved.arrays if saved else {})
    weights, taken = take_weights(state.model.weights, stored)
    if not taken.whole and not taken.partly:
        raise UsageError(f"{run} holds no world model that fits this one")
    log.info(
        "world model from %s: %d arrays whole, %d in part, %d fresh, %d unused",
        *(run, *map(len, taken)),
    )
    return state._replace(model=state.model._replace(weights=weights))


def stored_codecs(directory: RunDirectory) -> Codecs:
    return Codecs.from_json(Manifest.read(directory).spaces)


def trunk_to_policy(state: State, both_towers: bool = False) -> State:
    assert state.model is not None
    policy: Any = state.agent.policy
    towers = {"actor": policy.actor, "critic": policy.critic if both_towers else None}
    copies = {
        name: dataclasses.replace(tower, trunk=state.model.weights.trunk)
        for name, tower in towers.items()
        if tower is not None
    }
    return state._replace(agent=state.agent._replace(policy=dataclasses.replace(policy, **copies)))


def trunk_to_model(state: State) -> State:
    assert state.model is not None
    actor: Any = state.agent.policy.actor
    weights = dataclasses.replace(state.model.weights, trunk=actor.trunk)
    return state._replace(model=state.model._replace(weights=weights))


def _check_trunks(model: Any, tower: Any, settings: SimPLe) -> None:
    def shape(owner: Any) -> Any:
        return jax.tree.structure(owner.trunk), [
            leaf.shape for leaf in jax.tree.leaves(owner.trunk)
        ]

    if not (hasattr(model, "trunk") and hasattr(tower, "trunk") and shape(model) == shape(tower)):
        raise UsageError(
            "SimPLe.policy_from_model and SimPLe.share_trunk need a model and a policy with the "
            "same trunk, such as Serialized and TransformerPolicy of equal sizes; these are "
            f"{settings.model} and {settings.policy}"
        )
