"""Hindsight: a stretch of an episode, told as if its goal had been what it came to achieve."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simple_rl.core import seeds
from simple_rl.data.episodes import Episode
from simple_rl.envs.goals import ACHIEVED, DESIRED

log = logging.getLogger(__name__)
STRETCH = 16  # The steps in a copy. Its goal was achieved in any of them, or soon after.

# (achieved goals, desired goals) to (rewards, terminations), by the env's own rules.
Judge = Callable[[NDArray[Any], NDArray[Any]], tuple[NDArray[Any], NDArray[np.bool_]]]


class Hindsight:
    """Makes `copies` relabelled steps for each real one. They depend on the episode alone."""

    def __init__(self, judge: Judge, copies: int, seed: int) -> None:
        self._judge, self._copies, self._seed = judge, copies, seed
        self._warned = False

    def __call__(self, episode: Episode) -> Iterator[tuple[int, Episode]]:
        achieved, desired = (episode.arrays[f"observations/{x}"] for x in (ACHIEVED, DESIRED))
        if not self._explains(episode, achieved, desired):
            return
        generator = np.random.default_rng(seeds.derive(self._seed, achieved.tobytes().hex()))
        for _ in range(self._copies):
            offset = generator.integers(STRETCH)
            for start in range(-int(offset), episode.steps, STRETCH):
                first, end = max(start, 0), min(start + STRETCH, episode.steps)
                latest = min(end + STRETCH, episode.steps)
                yield (
                    first,
                    self._copy(
                        episode, first, end, achieved[generator.integers(first, latest) + 1]
                    ),
                )

    def _copy(self, episode: Episode, first: int, end: int, goal: NDArray[Any]) -> Episode:
        achieved = episode.arrays[f"observations/{ACHIEVED}"][first : end + 1]
        goals = np.broadcast_to(goal, achieved.shape)
        rewards, terminated = self._judge(achieved[1:], goals[1:])
        steps = int(terminated.argmax()) + 1 if terminated.any() else end - first
        arrays = {
            name: array[first : first + steps + name.startswith("observations")]
            for name, array in episode.arrays.items()
        }
        arrays |= {f"observations/{DESIRED}": goals[: steps + 1], "rewards": rewards[:steps]}
        return Episode(arrays, bool(terminated.any()), False)

    def _explains(self, episode: Episode, achieved: NDArray[Any], desired: NDArray[Any]) -> bool:
        """The rules must give what really happened, or they would not give what might have."""
        try:
            rewards, terminated = self._judge(achieved[1:], desired[1:])
            same = np.isclose(rewards, episode.arrays["rewards"], rtol=1e-3, atol=1e-5).all()
            reason = "they give other rewards or endings than the env did"
            if same and not terminated[:-1].any() and terminated[-1] >= episode.terminated:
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
