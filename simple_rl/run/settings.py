"""The loop's settings, and their making from gin. `docs/config.md` explains each."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import optax
from annotated_types import Interval

from simple_rl.agents.algorithm import Algorithm
from simple_rl.agents.awr import AWR
from simple_rl.agents.backprop import Backprop
from simple_rl.agents.cloning import Cloning
from simple_rl.agents.dqn import DQN
from simple_rl.agents.ppo import PPO
from simple_rl.agents.reinforce import REINFORCE
from simple_rl.agents.reward_classifier import RewardClasses
from simple_rl.agents.sac import SAC
from simple_rl.config.binding import Builder, part
from simple_rl.config.parsing import Config, Reference, read_stored
from simple_rl.config.types import Count, Depth, Positive, Share, Size, Weight
from simple_rl.data.split import HeldOut
from simple_rl.envs.making import Env
from simple_rl.logs.settings import Log
from simple_rl.models.branching import Branching
from simple_rl.models.ensemble import Ensemble
from simple_rl.models.model import ModelSettings
from simple_rl.models.narx import NARX
from simple_rl.models.recurrent import Recurrent
from simple_rl.models.rules import Rules
from simple_rl.models.serialized import Serialized
from simple_rl.models.video import Video
from simple_rl.nets.transformer import Transformer
from simple_rl.policies.architectures import ARCHITECTURES, MLPPolicy
from simple_rl.policies.distributions import Sampling
from simple_rl.policies.policy import PolicySettings
from simple_rl.run.baseline import Baseline
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.images import Images
from simple_rl.spaces.limits import Limits
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.trainer.devices import Devices
from simple_rl.trainer.optimizers import mlp_weights, muon
from simple_rl.trainer.shampoo import shampoo
from simple_rl.trainer.tasks import Optimizer


@dataclass(frozen=True)
class Trainer:
    """How the world model is trained."""

    optimizer: Optimizer = part("Optimizer", Optimizer())
    batch_size: Size = 320
    first_steps: Count = 1000
    steps: Count = 600
    steps_per_real_step: Positive | None = None  # In place of `steps`, unless offline.
    later_rate: Positive = 1.0
    final_rate: Share = 0.05
    held_out: HeldOut = part("HeldOut", HeldOut())
    held_out_batches: Size = 4
    # Early stopping: the steps between evaluations, and how many may be clearly worse.
    check_every: Size | None = None
    patience: Size = 5


@dataclass(frozen=True)
class Dreams:
    count: Size = 80
    horizon: Size = 48
    iterations: Count = 40
    multipliers: tuple[Weight, ...] = ()
    final_rate: Share = 0.2
    from_beginnings: Share = 0.0
    penalty: Weight = 0.5
    curiosity: Weight = 2.0


@dataclass(frozen=True)
class Eval:
    episodes: Count | None = None  # None: as many as the budget allows.
    every: Size | None = None
    max_steps: Size = 10_000
    temperature: Weight = 0.0
    other_temperatures: tuple[Weight, ...] = ()
    random_episodes: Count = 0  # After the last epoch, to compare the policy with.
    # A scenario that training never sees: in the place of `Env`'s options, and over its arguments.
    reset_options: dict[str, Any] | None = None
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Saving:
    seconds: Weight = 60.0
    tensorboard: bool = True
    histograms: bool = False


@dataclass(frozen=True)
class SimPLe:
    seed: Annotated[int, Interval(ge=0)] = 0
    n_epochs: Annotated[int, Interval(ge=1, le=1_000_000)] = 10
    real_steps_per_epoch: Count = 1000
    steps: Size | None = None  # The budget of real steps, which then decides `n_epochs`.
    taper: Size | None = None  # Past so many real steps, each new one gets fewer updates.
    continue_episodes: bool = False
    reset_steps: Count = 0  # For so many, under a dense reward, long episodes are cut.
    hidden_state: bool | None = False  # None: measured on the first steps.
    real_streams: Depth = 1
    real_workers: Depth | None = None
    temperature: Weight = 1.0
    longest_hold: Depth = 32
    noise_hold: Depth = 1
    class_noise_hold: Depth = 1
    fruitless_steps: Count | None = None
    relabel: Annotated[int, Interval(ge=0, le=64)] = 0
    initial_episodes: str | None = None
    initial_share: Share | None = None
    initial_model: str | None = None
    recency: Annotated[float, Interval(ge=0, le=100)] = 0.0
    reward_clip: Positive | None = None
    reward_range: tuple[float, float] | None = None  # Of dreamed rewards.
    reward_classes: RewardClasses | None = None
    reward_fn: Callable[..., Any] | None = None
    done_fn: Callable[..., Any] | None = None
    model_free_epochs: Count = 0
    learn_from_real_steps: bool = False
    final_epoch_decay: bool = False
    policy_from_model: bool = False
    share_trunk: bool = False
    recording: str | None = None  # Set by `collect`: who chose the actions.
    model: ModelSettings | None = part("Ensemble", Ensemble())
    policy: PolicySettings = part("MLPPolicy", MLPPolicy())
    learner: Algorithm = part("PPO", PPO())
    env: Env = part("Env", Env())
    baseline: Baseline = part("Baseline", Baseline())
    log: Log = part("Log", Log())
    limits: Limits = part("Limits", Limits())
    images: Images | None = None
    trainer: Trainer = part("world_model/Trainer", Trainer())
    dreams: Dreams = part("Dreams", Dreams())
    eval: Eval = part("Eval", Eval())
    cloning: Cloning = part("Cloning", Cloning())
    saving: Saving = part("Saving", Saving())
    devices: Devices = part("Devices", Devices())

    def __post_init__(self) -> None:
        if self.log.files:
            object.__setattr__(self, "log", self.log.with_context(self.limits.names))

    @property
    def collection_sampling(self) -> Sampling:
        temperature, epsilon = self.learner.sampling
        return Sampling(temperature * self.temperature, epsilon)

    @property
    def offline(self) -> bool:
        return self.real_steps_per_epoch == 0

    @property
    def counts_every_step(self) -> bool:
        """Whether `steps` covers evaluation too."""
        return bool(self.baseline.controller) or not self.env.repeatable

    @property
    def training_steps(self) -> int | None:
        """Evaluation gets a fifth of the budget, or 35% if the baseline is to be scored too."""
        if self.steps is None or not self.counts_every_step or self.eval.episodes == 0:
            return self.steps
        return self.steps - self.steps * (35 if self.baseline.controller else 20) // 100

    def learns_after(self, epoch: int) -> bool:
        first = min(self.baseline.epochs, self.n_epochs) if self.baseline.controller else 1
        return epoch + 1 >= first

    @property
    def trains_policy(self) -> bool:
        """A recording has none, and neither has a log that says nothing of what is good."""
        imitation = self.cloning.steps and not isinstance(self.learner, Backprop)
        goal = self.reward_fn or self.log.track or self.log.reward or imitation
        return not self.recording and bool(goal or not self.log.files)

    def rules(self, codecs: Codecs) -> Rules | None:
        known = self.reward_fn or self.log.track or self.done_fn
        given = self.reward_fn, self.done_fn, self.reward_clip, bool(self.log.track)
        return Rules(codecs, *given) if known else None

    def dreams_in(self, epoch: int) -> bool:
        return self.model is not None and epoch >= self.model_free_epochs

    @property
    def off_policy(self) -> bool:
        return self.learner.replays(self.real_steps_per_epoch, 0) is not None

    def on_policy_in(self, epoch: int) -> bool:
        """Whether the policy learns from the very steps that it takes in this epoch."""
        wanted = self.learn_from_real_steps or not self.dreams_in(epoch)
        return wanted and not self.offline and not self.off_policy


CONFIGURABLES = (
    *(SimPLe, Env, Baseline, Log, Limits, Images),
    *(Trainer, Optimizer, HeldOut, Dreams, Eval, Saving, Devices),
    *(Ensemble, NARX, Recurrent, Serialized, Transformer, Branching, Video, RewardClasses),
    *(PPO, DQN, REINFORCE, AWR, SAC, Backprop, Cloning, *ARCHITECTURES.values()),
)
KNOWN = {each.__name__: each for each in (optax, muon, shampoo, mlp_weights, *CONFIGURABLES)}


@dataclass(frozen=True)
class Resolved:
    settings: SimPLe
    values: dict[str, str]  # Every value in force, as gin text.
    imports: list[str]
    folders: list[Path]  # Where the imports were found.

    def replace(self, **values: Any) -> "Resolved":
        """With other values of `SimPLe`'s own plain settings."""
        texts = self.values | {f"SimPLe.{name}": repr(value) for name, value in values.items()}
        settings = dataclasses.replace(self.settings, **values)
        return dataclasses.replace(self, settings=settings, values=texts)

    @property
    def text(self) -> str:
        """Given to `--config`, it repeats the run."""
        sections: dict[str, list[str]] = {"imports": [f"{line}\n" for line in self.imports]}
        for key in sorted(self.values, key=lambda key: not key.startswith("SimPLe.")):
            sections.setdefault(key.rpartition(".")[0], []).append(f"{key} = {self.values[key]}\n")
        return "\n".join("".join(sorted(lines)) for lines in sections.values() if lines)


def resolve(config: Config, folders: Sequence[Path] = ()) -> Resolved:
    builder = Builder(config, KNOWN, folders)
    settings = builder.build(Reference("SimPLe", call=True))
    builder.check_all_used()
    return Resolved(settings, builder.in_force, builder.imports, builder.folders)


def stored_config(directory: RunDirectory) -> Config:
    """As it was last accepted. Reading it imports nothing."""
    return read_stored(Manifest.read(directory).config)


def stored(directory: RunDirectory) -> Resolved:
    return resolve(stored_config(directory), import_folders([directory]))


def import_folders(directories: Iterable[RunDirectory]) -> list[Path]:
    manifests = [Manifest.read(directory) for directory in directories if directory.begun]
    return [Path(folder) for manifest in manifests for folder in manifest.import_folders]


def stored_codecs(directory: RunDirectory) -> Codecs:
    return Codecs.from_json(Manifest.read(directory).spaces)
