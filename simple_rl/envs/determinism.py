"""An env's state cannot be saved, but an episode's seed and stored actions lead back to it."""

import math
from typing import NamedTuple

import numpy as np

from simple_rl.data.episodes import FLAGS, EpisodeBatch, Step
from simple_rl.envs.stepping import Earlier, Steppable, begun, stepped
from simple_rl.spaces.codec import Codec, Codecs
from simple_rl.storage.archive import Arrays


class Difference(NamedTuple):
    """Between a stored step and its repeat."""

    step: int
    what: str
    of_reward: bool = False  # Or of the episode's end, while the observations agree.

    def __str__(self) -> str:
        return f"step {self.step} {self.what}"


def first_difference(
    env: Steppable, codecs: Codecs, episode: EpisodeBatch, seed: int, name: str
) -> Difference | None:
    """Takes the episode again. If nothing differs, the env stands at its end."""
    seen = begun(env, codecs, seed, name)
    if not _agree(seen, episode, 0):
        return Difference(0, "begins at another observation")
    flags = {x: y for x, y in episode.arrays.items() if x.startswith(FLAGS)}
    for index in range(episode.steps):
        action = codecs.action.member(values_at(episode, codecs.action, index))
        notes = {x: y[index] for x, y in flags.items() if not np.isnan(y[index])}
        step = stepped(env, codecs, seen, action, notes, f"{name}, step {index}")
        if found := difference(step, episode, index):
            return found
        seen = step.next_observation
    return None


def difference(step: Step, episode: EpisodeBatch, index: int) -> Difference | None:
    if not (_agree(step.observation, episode, index) and _agree(step.action, episode, index)):
        return Difference(index, "begins at another observation")
    if not _agree(step.next_observation, episode, index + 1):
        return Difference(index, "leads to another observation")
    paid = float(episode.arrays["rewards"][index])
    if not math.isclose(step.reward, paid, rel_tol=1e-6):
        return Difference(index, f"paid {paid:g}, and now pays {step.reward:g}", True)
    last = index + 1 == episode.steps
    ends = last and episode.terminated[0], last and episode.truncated[0]
    if (step.terminated, step.truncated) != ends:
        return Difference(index, "differs in whether it ends the episode", True)
    return None


def values_at(episode: EpisodeBatch, codec: Codec, index: int) -> Arrays:
    """One step's observation or action."""
    return {field.name: episode.arrays[field.name][index] for field in codec.fields}


def latest_steps(episode: EpisodeBatch, codecs: Codecs, count: int) -> Earlier:
    return [
        (
            codecs.observation.encode_one(values_at(episode, codecs.observation, index)),
            codecs.action.encode_one(values_at(episode, codecs.action, index)),
        )
        for index in range(max(episode.steps - count, 0), episode.steps)
    ]


def _agree(values: Arrays, episode: EpisodeBatch, index: int) -> bool:
    return all(np.array_equal(x, episode.arrays[name][index]) for name, x in values.items())
