"""Hindsight experience replay (Andrychowicz et al., 2017), with the strategy "future".

A stretch of an episode is copied with a goal that it achieved, and the env's reward for that goal.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simple_rl.core import seeds
from simple_rl.data.episodes import EpisodeBatch
from simple_rl.spaces.structure import ACHIEVED, DESIRED

log = logging.getLogger(__name__)
STRETCH = 16  # The steps in a copy. Its goal was achieved in any of them, or soon after.

# (achieved goals, desired goals) to (rewards, terminations), by the env's own rules.
GoalReward = Callable[[NDArray[Any], NDArray[Any]], tuple[NDArray[Any], NDArray[np.bool_]]]


class Hindsight:
    """Makes `copies` relabelled steps for each real one. They depend on the episode alone."""

    def __init__(self, reward: GoalReward, copies: int, seed: int) -> None:
        self._reward, self._copies, self._seed = reward, copies, seed
        self._warned = False

    def __call__(self, batch: EpisodeBatch) -> Iterator[EpisodeBatch]:
        """A copy is held out where the steps that it copies are."""
        for episode in batch.split():
            achieved, desired = (episode.arrays[f"observations/{x}"] for x in (ACHIEVED, DESIRED))
            if not self._explains(episode, achieved, desired):
                continue
            generator = np.random.default_rng(seeds.derive(self._seed, achieved.tobytes().hex()))
            for _ in range(self._copies):
                for start in range(-int(generator.integers(STRETCH)), episode.steps, STRETCH):
                    first, end = max(start, 0), min(start + STRETCH, episode.steps)
                    future = generator.integers(first, min(end + STRETCH, episode.steps)) + 1
                    yield self._copy(episode, first, end, achieved[future])

    def _copy(
        self, episode: EpisodeBatch, first: int, end: int, goal: NDArray[Any]
    ) -> EpisodeBatch:
        achieved = episode.arrays[f"observations/{ACHIEVED}"][first : end + 1]
        goals = np.broadcast_to(goal, achieved.shape)
        rewards, terminated = self._reward(achieved[1:], goals[1:])
        steps = int(terminated.argmax()) + 1 if terminated.any() else end - first
        relabelled = {f"observations/{DESIRED}": goals[: steps + 1], "rewards": rewards[:steps]}
        arrays = episode.part(first, first + steps) | relabelled
        return EpisodeBatch.one(arrays, bool(terminated.any()), False)

    def _explains(
        self, episode: EpisodeBatch, achieved: NDArray[Any], desired: NDArray[Any]
    ) -> bool:
        """The rules must give what really happened, or they would not give what might have."""
        try:
            rewards, terminated = self._reward(achieved[1:], desired[1:])
            same = np.isclose(rewards, episode.arrays["rewards"], rtol=1e-3, atol=1e-5).all()
            reason = "they give other rewards or endings than the env did"
            if same and not terminated[:-1].any() and terminated[-1] >= episode.terminated[0]:
                return True
        except Exception as error:
            reason = f"they raised {error!r:.200}"
        if not self._warned:
            log.warning(
                "some goals are not relabelled: asked with an empty info, the env's compute_reward "
                "and compute_terminated do not explain an episode; %s",
                reason,
            )
        self._warned = True
        return False
