"""Everything that a run has learned, as one pytree, and how it begins."""

import dataclasses
import logging
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from simple_rl.agents.algorithm import Agent, Algorithm
from simple_rl.agents.reward_classifier import RewardClassifier
from simple_rl.core import seeds
from simple_rl.core.errors import UsageError
from simple_rl.data.batches import Batch, WindowSampler
from simple_rl.models.model import HasTrunk, StackedEnsemble, WorldModel
from simple_rl.policies.incremental import IncrementalPolicy
from simple_rl.policies.policy import Policy
from simple_rl.run.settings import SimPLe, stored_codecs
from simple_rl.spaces.codec import Codecs
from simple_rl.storage import trees
from simple_rl.storage.checkpoints import Checkpoints
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.early_stopping import Best
from simple_rl.trainer.loop import Loop, TrainState
from simple_rl.trainer.static import pinned
from simple_rl.trainer.tasks import EvalTask, Optimizer, Task, Terms
from simple_rl.trainer.warm_start import take_weights

log = logging.getLogger(__name__)
# In a checkpoint's names.
MODEL_WEIGHTS, POLICY_WEIGHTS, CLONE_WEIGHTS = "model/weights/", "agent/policy/", "clone/"
REWARD_WEIGHTS = "rewards/weights/"
REWARD_BATCH = 64


class State(NamedTuple):
    model: TrainState | None
    agent: Agent
    cloning: Any  # The state of its optimiser.
    clone: Policy | None = None  # Of a log's controller, for the verdict to compare with.
    rewards: TrainState | None = None  # Under `SimPLe.reward_classes`.

    @property
    def world(self) -> tuple[WorldModel, RewardClassifier | None]:
        assert self.model is not None
        return self.model.weights, self.rewards and self.rewards.weights


def model_loop(settings: SimPLe) -> Loop:
    """The supervised trainer, set to train the world model on windows of the buffer."""
    trainer, model = settings.trainer, settings.model
    assert model is not None
    window = trainer.batch_size, model.history, model.steps, model.masks_readings
    return Loop(
        [Task(_loss, WindowSampler("training", *window), trainer.optimizer, after=_after)],
        [EvalTask(_loss, WindowSampler("held_out", *window), trainer.held_out_batches)],
        seed=seeds.derive(settings.seed, "world_model"),
        name="world_model",
        shard_weights=settings.devices.shard_weights,
    )


def reward_loop(settings: SimPLe) -> Loop:
    window, batches = (REWARD_BATCH, 1, 1, False), settings.trainer.held_out_batches
    return Loop(
        [Task(_loss, WindowSampler("training", *window))],
        [EvalTask(_loss, WindowSampler("held_out", *window), batches)],
        seed=seeds.derive(settings.seed, "reward_model"),
        name="reward_model",
        shard_weights=settings.devices.shard_weights,
    )


def _loss(model: WorldModel | RewardClassifier, batch: Batch, keys: PRNGKeyArray) -> Terms:
    return model.loss(batch, keys)


def _after(model: WorldModel, steps: Int[Array, ""]) -> WorldModel:
    return model.after(steps)


def first_state(settings: SimPLe, codecs: Codecs) -> State:
    def generator(name: str) -> np.random.Generator:
        return np.random.default_rng(seeds.derive(settings.seed, name, "weights"))

    learner, layouts = settings.learner, codecs.layouts
    learner.check(layouts.action)
    policy = settings.policy.create(layouts, generator("policy"))
    model = settings.model and settings.model.create(layouts, generator("world_model"))
    networks = learner.first_networks(policy, layouts, generator("learner"))
    if settings.policy_from_model or settings.share_trunk:
        _check_trunks(model, getattr(policy, "actor", None), settings)
    modelling = model_loop(settings).tasks[0] if model else None
    cloning = settings.cloning.task(1) if settings.cloning.steps else None
    start = compiled("start", _start, modelling, learner, cloning)
    host = None
    with suppress(RuntimeError):  # JAX_PLATFORMS may leave it out.
        host = jax.local_devices(backend="cpu")[0]
    with devices.single_precision(), jax.default_device(host):  # No one GPU may have the room.
        state: State = jax.device_get(start(*pinned((model, policy, networks))))
    if classes := settings.reward_classes:
        classifier = classes.create(layouts, generator("reward_model"))
        with devices.single_precision():
            state = state._replace(rewards=jax.device_get(reward_loop(settings).start(classifier)))
    if isinstance(settings.policy, IncrementalPolicy) and settings.offline and cloning:
        state = state._replace(clone=state.agent.policy)
    if state.model and settings.trainer.check_every:
        return state._replace(model=state.model._replace(best=Best.first(state.model.weights)))
    return state


def _start(
    modelling: Task | None,
    learner: Algorithm,
    cloning: Task | None,
    model: WorldModel | None,
    policy: Policy,
    networks: Any,
) -> State:
    return State(
        TrainState(model, (modelling.start(model),)) if modelling else None,
        Agent(policy, learner.first_memory(policy, networks)),
        cloning.start(policy) if cloning else None,
    )


def with_earlier_model(state: State, run: str, codecs: Codecs) -> State:
    """Starts the world model from an earlier run's, which may be smaller or have more members."""
    directory = RunDirectory.existing(run)
    theirs = stored_codecs(directory)
    if not (facts := Manifest.read(directory).log) or facts["with_env"]:
        codecs.check_same(theirs, f"the run {run}")
    elif (ours := _columns(codecs)) != _columns(theirs):  # A further log may have other bounds.
        raise UsageError(f"the run {run} has the columns {_columns(theirs)}, and this one {ours}")
    saved = Checkpoints(directory.checkpoints).newest()
    assert state.model is not None
    stored = trees.under(MODEL_WEIGHTS, saved.arrays if saved else {})
    if isinstance(model := state.model.weights, StackedEnsemble):
        stacked = (name for name in stored if name.split("/")[0] in model.STACKED)
        stored |= {name: stored[name][: model.settings.members] for name in stacked}
    weights, taken = take_weights(model, stored)
    learned = trees.to_arrays(Task.of(Optimizer()).partition(model)[0]).keys()
    if len(learned & {*taken.whole, *taken.partly}) <= len(learned & {*taken.unused}):
        raise UsageError(f"{run} holds no world model that fits this one")
    log.info(
        "world model from %s: %d arrays whole, %d in part, %d fresh, %d unused",
        *(run, *map(len, taken)),
    )
    return state._replace(model=state.model._replace(weights=weights))


def with_earlier_weights(state: State, run: str) -> State:
    """The model, the policy and any critics of an earlier run with the same architecture."""
    saved = Checkpoints(RunDirectory.existing(run).checkpoints).newest()
    critics = (f"agent/memory/{name}" for name in ("critics/", "targets/", "reward_scale"))
    wanted = MODEL_WEIGHTS, REWARD_WEIGHTS, POLICY_WEIGHTS, *critics
    taken = {
        name: x for name, x in (saved.arrays if saved else {}).items() if name.startswith(wanted)
    }
    try:
        return trees.from_arrays(state, trees.to_arrays(state) | taken)
    except trees.Misfit as error:
        raise UsageError(
            f"{error}. To use only the policy of {run}, give its policy.safetensors as the baseline"
        ) from error


def _columns(codecs: Codecs) -> list[str]:
    return [part.name for layout in codecs.layouts for part in layout.parts]


def trunk_to_policy(state: State, both_torsos: bool = False) -> State:
    assert state.model is not None
    policy: Any = state.agent.policy
    torsos = {"actor": policy.actor, "critic": policy.critic if both_torsos else None}
    copies = {
        name: dataclasses.replace(torso, trunk=state.model.weights.trunk)
        for name, torso in torsos.items()
        if torso is not None
    }
    return state._replace(agent=state.agent._replace(policy=dataclasses.replace(policy, **copies)))


def trunk_to_model(state: State) -> State:
    assert state.model is not None
    actor: Any = state.agent.policy.actor
    weights = dataclasses.replace(state.model.weights, trunk=actor.trunk)
    return state._replace(model=state.model._replace(weights=weights))


def _check_trunks(model: Any, torso: Any, settings: SimPLe) -> None:
    def shape(owner: Any) -> Any:
        return jax.tree.structure(owner.trunk), [
            leaf.shape for leaf in jax.tree.leaves(owner.trunk)
        ]

    if not (
        isinstance(model, HasTrunk) and isinstance(torso, HasTrunk) and shape(model) == shape(torso)
    ):
        raise UsageError(
            "SimPLe.policy_from_model and SimPLe.share_trunk need a model and a policy with the "
            "same trunk, such as Serialized and TransformerPolicy, or Video and VideoPolicy, of "
            f"equal sizes; these are {settings.model} and {settings.policy}"
        )
