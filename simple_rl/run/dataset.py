"""What a learner reads: the store, up to the end of some epoch."""

import functools
from typing import NamedTuple

from simple_rl.agents.reward_classifier import RewardClassifier
from simple_rl.data.hindsight import Hindsight
from simple_rl.data.replay import Replay
from simple_rl.data.statistics import Statistics
from simple_rl.data.store import INITIAL, EpisodeStore
from simple_rl.models.model import WorldModel
from simple_rl.models.simulator import Simulator
from simple_rl.run.settings import SimPLe
from simple_rl.run.supervisor import Envelope
from simple_rl.spaces.codec import Codecs
from simple_rl.trainer import devices


class Summary(NamedTuple):
    """What the collector needs to know of the steps that were read."""

    steps: int
    informative_steps: int
    envelope: Envelope


class Dataset:
    def __init__(
        self,
        settings: SimPLe,
        codecs: Codecs,
        store: EpisodeStore,
        time_limit: int | None,
        to_import: int = 0,
        to_collect: int = 0,
        relabel: Hindsight | None = None,
    ) -> None:
        """With room for the stored steps, and for those still to be imported or collected."""
        self.settings, self.codecs, self.time_limit = settings, codecs, time_limit
        self.rules, self._store, self.relabel = settings.rules(codecs), store, relabel
        self.to_collect = to_collect
        initial = store.steps(INITIAL) + to_import
        masks = settings.model and settings.model.masks_readings
        self.replay = Replay(
            codecs,
            (initial + store.collected_steps + to_collect) * (1 + settings.relabel * bool(relabel)),
            settings.trainer.held_out.fitted(initial),
            *(settings.initial_share, settings.reward_clip, settings.recency, time_limit),
            bad_readings=("masked" if masks else "avoided") if settings.log.files else "none",
            imitates=bool(settings.cloning.steps or settings.baseline.controller),
        )
        self.buffer, self._next = self.replay.buffer(), INITIAL

    def read(self, last_epoch: int) -> None:
        """Extends the prefix. The buffers that were handed out before stay as they were."""
        for epoch in range(self._next, last_epoch + 1):
            batches = self._store.batches(epoch)
            if (
                epoch != INITIAL
                and self.settings.log.files
                and self.rules
                and self.rules.knows_reward
            ):
                batches = map(self.rules.rewarded, batches)  # As the log's rows were.
            self.replay.extend(batches, epoch == INITIAL, self.relabel)
        if last_epoch >= self._next:
            self.buffer, self._next = devices.replicate(self.replay.buffer()), last_epoch + 1
            vars(self).pop("statistics", None)

    @functools.cached_property
    def statistics(self) -> Statistics:
        return self.replay.statistics()

    @property
    def summary(self) -> Summary:
        """Only a run with a baseline has any use for an envelope."""
        layout = self.codecs.observation.layout if self.settings.baseline.controller else None
        envelope = Envelope.of(self.replay, layout) if layout else Envelope()
        return Summary(self.replay.steps, int(self.buffer.informative_steps), envelope)

    def simulator(self, model: WorldModel, rewards: RewardClassifier | None = None) -> Simulator:
        settings, placed = self.settings.model, self.settings.devices.placed
        assert settings is not None
        return Simulator(
            *(placed(model), self.buffer, settings.history, settings.masks_readings),
            *(self.codecs.observation.layout, self.rules),
            reward_model=rewards and placed(rewards),
            reward_range=self.settings.reward_range,
        )
