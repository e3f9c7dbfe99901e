"""The structure of a Gymnasium space: its leaves, and its record in JSON."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from simple_rl.core.errors import UsageError

MAX_NESTING = 16
MAX_FIELDS = 1_000
MASK = "action_mask"  # Its key, in an info or in a Dict observation.

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"  # Of an observation in the goal form.

Space = spaces.Space[Any]
Path = tuple[Any, ...]
LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Spaces(NamedTuple):
    """All that a run needs to know of where its steps come from."""

    observation: Space
    action: Space
    time_limit: int | None = None
    has_goals: bool = False
    copies: int = 1  # Of a vector env.


def leaves(space: Space, path: Path = (), listed: bool = False) -> Iterator[tuple[Path, Space]]:
    """Unless as `listed`, by name, so that the order of an env's parts does not matter."""
    if len(path) > MAX_NESTING:
        raise UsageError(f"a space nests deeper than the limit of {MAX_NESTING} levels")
    if isinstance(space, spaces.Dict):
        for key in space.spaces if listed else sorted(space.spaces, key=str):
            yield from leaves(space[key], (*path, key), listed)
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from leaves(part, (*path, index), listed)
    elif isinstance(space, LEAVES):
        yield path, space
    else:
        key = "/".join(map(str, path))
        where = f" of the part {key!r}" * bool(path)
        way = f"leave it out of the observation with Env.ignore = [{key!r}], or " * bool(path)
        raise UsageError(
            f"the space {space}{where} is not supported; {way}wrap the env so that it uses Box, "
            "Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple"
        )


def without(space: Space, key: str) -> Space:
    """A Dict, less the part that this key names, with '/' between levels."""
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {}
    names, (first, _, rest) = {str(name): name for name in parts}, key.partition("/")
    if key in names:
        del parts[names[key]]
    elif first in names:
        parts[names[first]] = without(parts[names[first]], rest)
    else:
        there = f"it has {list(names)}" if names else "only a Dict has keys"
        raise UsageError(f"Env.ignore: the observation has no part {key!r}; {there}")
    return spaces.Dict(list(parts.items()))


def assemble(space: Space, leaf_at: Callable[[Path], Any], path: Path = ()) -> Any:
    """A value with the nesting of `space`."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(part, leaf_at, (*path, key)) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(part, leaf_at, (*path, i)) for i, part in enumerate(space.spaces))
    return leaf_at(path)


def outline(space: Space, *more: str) -> list[Any]:
    """What makes two spaces alike: their parts' shapes and classes, and `more` of their records."""
    keys = ("shape", "n", "nvec", "start", *more)
    records = [(path, to_json(leaf)) for path, leaf in leaves(space)]
    return [(path, [record.get(key) for key in keys]) for path, record in records]


def to_json(space: Space) -> dict[str, Any]:
    match space:
        case spaces.Dict():
            keys = sorted(space.spaces, key=str)
            order = {"order": list(space.spaces)} if keys != list(space.spaces) else {}
            return {"type": "Dict", "parts": [[x, to_json(space[x])] for x in keys], **order}
        case spaces.Tuple():
            return {"type": "Tuple", "parts": [to_json(part) for part in space.spaces]}
        case spaces.Box():
            details = {"low": _bound(space.low), "high": _bound(space.high)}
        case spaces.Discrete():
            details = {"n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            details = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case _:
            details = {"n": np.asarray(space.n).tolist()}  # type: ignore[attr-defined]
    kind = next(kind for kind in LEAVES if isinstance(space, kind)).__name__
    shape = [int(size) for size in space.shape or ()]
    return {"type": kind, "shape": shape, "dtype": str(space.dtype), **details}


def from_json(record: dict[str, Any]) -> Space:
    match record["type"]:
        case "Dict":
            parts = dict(record["parts"])
            return spaces.Dict([(x, from_json(parts[x])) for x in record.get("order", parts)])
        case "Tuple":
            return spaces.Tuple(map(from_json, record["parts"]))
        case "Box":
            shape, dtype = tuple(record["shape"]), record["dtype"]
            low, high = (np.array(record[end], dtype) for end in ("low", "high"))
            low, high = (np.resize(end, shape) for end in (low, high))
            return spaces.Box(low, high, shape, dtype)
        case "Discrete":
            return spaces.Discrete(record["n"], start=record["start"], dtype=record["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(record["nvec"], record["dtype"], start=record["start"])
    return spaces.MultiBinary(record["n"])


def _bound(bound: Any) -> Any:
    """One value where all are alike, and infinity as text, which JSON lacks."""
    values = bound.ravel()
    values = values[:1] if (values == values[:1]).all() else values
    return [str(value) if math.isinf(value) else value for value in values.tolist()]
