"""`policy.safetensors`: all that a policy needs to act, and nothing that could run code."""

import dataclasses
import hashlib
import os
import re
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from simple_rl.envs.codec import Codecs
from simple_rl.envs.making import Env, names_code
from simple_rl.policies import acting
from simple_rl.policies.distributions import Sampling
from simple_rl.policies.policy import PolicySettings
from simple_rl.policies.towers import ARCHITECTURES
from simple_rl.process import seeds
from simple_rl.process.errors import Error, UsageError
from simple_rl.storage import archive, trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.directory import RunDirectory

# The env's other settings are written only if set, so that a policy's bytes outlive a new one.
FIRST = ("id", "kwargs", "legacy_gym", "repeatable", "atari_100k")


def policy_bytes(
    weights: Arrays, settings: PolicySettings, codecs: Codecs, temperature: float, env: Env
) -> bytes:
    record: Any = settings
    notes = {
        "architecture": type(settings).__name__,
        "settings": dataclasses.asdict(record),
        "spaces": codecs.to_json(),
        "temperature": temperature,
        "env": {
            name: x for name, x in vars(env).items() if name in FIRST or x != getattr(Env, name)
        },
    }
    return archive.pack("policy", weights, notes)


class LoadedPolicy:
    """Takes the env's own observation, and gives a member of its action space."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UsageError(f"there is no policy at {path}")
        content = path.read_bytes()
        arrays, notes = archive.unpack("policy", content, path)
        self.name = f"policy {hashlib.sha256(content).hexdigest()[:12]}"
        if notes["architecture"] not in ARCHITECTURES:
            raise Error(
                f"{path} needs the architecture {notes['architecture']!r}, which is unknown"
            )
        settings = ARCHITECTURES[notes["architecture"]].from_json(notes["settings"])
        self.codecs = Codecs.from_json(notes["spaces"])
        self.observation_space, self.action_space = (codec.space for codec in self.codecs)
        self.temperature: float = notes["temperature"]
        self.env = Env(**notes["env"])
        self.action_repeat = self.env.action_repeat  # Apply each action for so many steps.
        template = settings.create(self.codecs.layouts, np.random.default_rng(0))
        self._policy = trees.from_arrays(template, arrays)
        self.player = acting.player(self._policy, Sampling(self.temperature))
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Begins an episode. With the env's seed, it samples just as an evaluation would."""
        seed = secrets.randbits(31) if seed is None else int(seed)
        self._choose = self.player(seeds.derive(seed, "actions"))

    def __call__(self, observation: Any) -> Any:
        codec = self.codecs.observation
        return self.codecs.action.decode(self._choose(codec.encode_one(codec.split(observation))))


def load_policy(path: str | os.PathLike[str]) -> LoadedPolicy:
    """Loads a policy file, or a run directory's latest policy."""
    return LoadedPolicy(RunDirectory(path).policy if Path(path).is_dir() else Path(path))


def portable(env: Env) -> Env:
    """The env as a policy file names it: not at all, if that would take code or a path."""
    plain = env.id is not None and not names_code(env.id)
    env = dataclasses.replace(env, repeatable=True, given=())
    if plain and _is_plain([*env.kwargs.values(), *(env.reset_options or {}).values()]):
        return env
    return dataclasses.replace(env, id=None, kwargs={}, legacy_gym=False, reset_options=None)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return not re.search(r"[/\\]", value)
    return value is None or isinstance(value, int | float)
