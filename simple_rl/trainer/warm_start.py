"""Starts a model from the weights of another, which may be smaller."""

import os
from typing import Any, NamedTuple

from simple_rl.core.errors import UsageError
from simple_rl.storage import trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.checkpoints import Checkpoints
from simple_rl.trainer.static import pinned, unpinned


class Taken(NamedTuple):
    """The names of the weights, by what became of them."""

    whole: list[str]
    partly: list[str]  # The stored array filled the leading corner of a larger one.
    fresh: list[str]
    unused: list[str]


def warm_start(weights: Any, directory: str | os.PathLike[str]) -> tuple[Any, Taken]:
    """Takes what fits, by name, from the newest checkpoint that a `Loop` left in `directory`."""
    saved = Checkpoints(directory).newest()
    if saved is None:
        raise UsageError(f"{directory} holds no checkpoint")
    weights, taken = take_weights(pinned(weights), trees.under("weights/", saved.arrays))
    return unpinned(weights), taken


def take_weights(weights: Any, stored: Arrays) -> tuple[Any, Taken]:
    arrays = {name: array.copy() for name, array in trees.to_arrays(weights).items()}
    taken = Taken([], [], [], [])
    for name, array in arrays.items():
        old = stored.get(name)
        if old is None or old.ndim != array.ndim or any(map(int.__gt__, old.shape, array.shape)):
            taken.fresh.append(name)
            continue
        array[tuple(map(slice, old.shape))] = old
        (taken.whole if old.shape == array.shape else taken.partly).append(name)
    taken.unused.extend(sorted(set(stored) - {*taken.whole, *taken.partly}))
    return trees.from_arrays(weights, arrays), taken
