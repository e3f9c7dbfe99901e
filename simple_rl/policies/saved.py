"""`policy.safetensors`: all that a policy needs to act, and nothing that could run code."""

import dataclasses
import hashlib
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from simple_rl.core import seeds
from simple_rl.core.errors import UsageError
from simple_rl.data.batches import Observations
from simple_rl.envs.making import HOSTING, Env, names_code
from simple_rl.envs.stepping import Feedback
from simple_rl.logs.settings import coming_name
from simple_rl.policies import acting
from simple_rl.policies.architectures import ARCHITECTURES
from simple_rl.policies.distributions import Sampling
from simple_rl.policies.policy import PolicySettings
from simple_rl.policies.range_check import NO_DATA, DataRange, ObservationRefused, RangeCheck
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.fields import flat_mask
from simple_rl.spaces.layouts import vector_of
from simple_rl.spaces.structure import MASK
from simple_rl.storage import archive, trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.directory import RunDirectory

Verdict = Literal["better", "not shown", "worse", "unsupported"]


class Period(NamedTuple):
    """The time between two calls of a policy."""

    length: float
    unit: str

    @classmethod
    def of_log(cls, facts: dict[str, Any] | None) -> Self | None:
        """`facts` are as `Manifest.log`."""
        if not facts or not facts["period"]:
            return None
        return cls(facts["period"], "seconds" if facts["dated"] else "units of the log's time")


def policy_bytes(
    weights: Arrays,
    settings: PolicySettings,
    codecs: Codecs,
    temperature: float,
    env: Env,
    data_range: DataRange,
    log: dict[str, Any] | None = None,
) -> bytes:
    """`log` is as `Manifest.log`."""
    record: Any = settings
    notes = {
        "architecture": type(settings).__name__,
        "settings": dataclasses.asdict(record),
        "spaces": codecs.to_json(),
        "temperature": temperature,
        "env": vars(portable(env)),
        "log": bool(log and not log["with_env"]),
        "range": np.nan_to_num(np.array(data_range, np.float32)).tolist(),  # JSON lacks infinity.
        "valid": log["valid"] if log else [],
        "ahead": log["ahead"] if log else {},
        "period": Period(env.period, "seconds") if env.period else Period.of_log(log),
        "verdict": None,
    }
    return archive.pack("policy", weights, notes)


def with_verdict(path: Path, verdict: Verdict | None) -> bytes:
    """The bytes of this policy file, with the verdict in the place of any that it has."""
    weights, notes = archive.unpack("policy", path.read_bytes(), path)
    return archive.pack("policy", weights, notes | {"verdict": verdict})


class LoadedPolicy:
    """Takes the env's own observation, and gives a member of its action space."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UsageError(f"there is no policy at {path}")
        content = path.read_bytes()
        arrays, notes = archive.unpack("policy", content, path)
        self.name = f"policy {hashlib.sha256(content).hexdigest()[:12]}"
        if notes["architecture"] not in ARCHITECTURES:
            raise UsageError(
                f"{path} needs the architecture {notes['architecture']!r}, which is not built in"
            )
        settings = ARCHITECTURES[notes["architecture"]].from_json(notes["settings"])
        self.codecs = Codecs.from_json(notes["spaces"])
        self.observation_space, self.action_space = (codec.space for codec in self.codecs)
        self.temperature: float = notes["temperature"]
        self.env = Env(**notes["env"] | {"given": ()})
        self.action_repeat = self.env.action_repeat  # Apply each action for so many steps.
        template = settings.create(self.codecs.layouts, np.random.default_rng(0))
        self.network = trees.from_arrays(template, arrays)
        self.behavior = acting.behavior(self.network, Sampling(self.temperature))
        self.verdict: Verdict | None = notes["verdict"]
        self.period = notes["period"] and Period(*notes["period"])
        self._from_log, layout = notes["log"], self.codecs.observation.layout
        data = DataRange(*np.broadcast_to(np.array(notes["range"], float), (2, layout.reals)))
        self.range_check = RangeCheck(layout, data, self._from_log, notes["valid"])
        self.ahead: dict[str, int] = notes["ahead"]  # How many coming values it reads, by column.
        self._filter = self.codecs.action.filter()
        self._latest: NDArray[np.float64] | None = None
        self.reset()

    def reset(self, seed: int | None = None, action: Any = None) -> None:
        """Begins an episode. With the env's seed, it samples just as an evaluation would.

        `action` says where the actuators stand, so that the first move keeps `Limits.rate` too.
        A position past its bounds counts as the bound.
        """
        standing = None if action is None else self._standing(action)
        self._seed = seeds.derive(secrets.randbits(31) if seed is None else int(seed), "actions")
        self._begin(standing)

    def __call__(
        self, observation: Any, mask: Any = None, applied: Any = None, ahead: Any = None
    ) -> Any:
        """Raises `ObservationRefused` on a failed sensor, and keeps its memory as it was.

        `applied` is the action that was really applied in the last step, if it may not be ours.
        `ahead` has the coming values of each column of `Log.ahead`, the next row's first.
        """
        coming = self._coming(observation, ahead)
        if applied is not None and self._latest is None:
            self._begin(self._standing(applied))
        elif applied is not None:
            self._latest = self._standing(applied)
            self._feedback = Feedback(applied=self._filter.standing(self._latest))
        if mask is not None and not self.codecs.action.layout.mask:
            raise ValueError("this policy was trained without action masks, and takes none")
        try:
            seen = self._checked({**observation, **coming} if coming else observation, mask)
        except ValueError as error:
            if self._latest is None:  # The next move starts from the action that is held.
                self._begin(self._filter.middle)
            raise ObservationRefused(str(error), self._member(self._latest)) from None
        proposed, self._feedback = self._act(seen, self._feedback), Feedback()
        if not np.isfinite(proposed).all():  # Its memory would keep the fault.
            self._begin(self._filter.middle if self._latest is None else self._latest)
            raise ObservationRefused(
                "the network's action is not finite", self._member(self._latest)
            )
        self._latest = self._filter(self._filter.decode(proposed), self._latest)
        return self._member(self._latest)

    def _begin(self, standing: NDArray[np.float64] | None) -> None:
        before = None if standing is None else self._filter.standing(standing).astype(np.float32)
        self._act, self._latest = self.behavior(self._seed, (), before), standing
        self._feedback = Feedback()

    def _standing(self, action: Any) -> NDArray[np.float64]:
        return self.codecs.action.flatten(self.codecs.action.clipped(action))

    def _coming(self, observation: Any, ahead: Any) -> dict[str, Any]:
        """As parts of the observation, which may hold them already, as `load_world`'s does."""
        if ahead is None and all(coming_name(*each) in observation for each in self.ahead.items()):
            return {}
        if not isinstance(ahead, Mapping) or not self.ahead:
            raise ValueError(f"ahead must be a dict, with so many values by column: {self.ahead}")
        for column, count in self.ahead.items():
            if np.ndim(values := ahead.get(column, ())) != 1 or len(values) < count:
                raise ValueError(f"ahead needs the next {count} values of {column!r}")
        leads = ((x, *pair) for x, n in self.ahead.items() for pair in enumerate(ahead[x][:n], 1))
        return {coming_name(column, lead): value for column, lead, value in leads}

    def _checked(self, observation: Any, mask: Any) -> Observations:
        """The network's input. The ValueError says what is wrong with the observation."""
        codec, check = self.codecs.observation, self.range_check
        arrays = codec.split(observation, mask=mask)
        if mask is not None and not codec.beside:
            [own] = (field for field in codec.fields if field.path == (MASK,))
            arrays[own.name] = own.check(flat_mask(mask).reshape(own.shape))
        seen = codec.encode_one(arrays)
        reals = vector_of(seen).ravel()[: codec.layout.reals]
        for at in np.flatnonzero(~check(reals)):
            why = f"is outside {check.low[at]:.4g} to {check.high[at]:.4g}"
            why = "stands for no data" if reals[at] == NO_DATA else why
            raise ValueError(
                f"{codec.labels()[at]} holds {reals[at]:g}, which {why}; has its sensor failed?"
            )
        return seen

    def _member(self, action: Any) -> Any:
        """A flat action as the caller gets it."""
        member = self.codecs.action.member(self.codecs.action.unflatten(action))
        return {name: float(x) for name, x in member.items()} if self._from_log else member


def load_policy(path: str | os.PathLike[str]) -> LoadedPolicy:
    """Loads a policy file, or a run directory's latest policy."""
    return LoadedPolicy(RunDirectory(path).policy if Path(path).is_dir() else Path(path))


def portable(env: Env) -> Env:
    """The env as a policy file names it: not at all, if that would take code or a path."""
    plain = env.id is not None and not names_code(env.id)
    usual = {name: getattr(Env(), name) for name in ("given", "track", *HOSTING)}
    env = dataclasses.replace(env, repeatable=not env.period, **usual)
    if plain and _is_plain([*env.kwargs.values(), *(env.reset_options or {}).values()]):
        return env
    return dataclasses.replace(env, id=None, kwargs={}, legacy_gym=False, reset_options=None)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return not re.search(r"[/\\]", value)
    return value is None or isinstance(value, int | float)
