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
from simple_rl.envs.fields import flat_mask
from simple_rl.envs.making import HOSTING, Env, names_code
from simple_rl.envs.spaces import MASK
from simple_rl.policies import acting
from simple_rl.policies.distributions import Sampling
from simple_rl.policies.policy import PolicySettings
from simple_rl.policies.towers import ARCHITECTURES
from simple_rl.process import seeds
from simple_rl.process.errors import UsageError
from simple_rl.storage import archive, trees
from simple_rl.storage.archive import Arrays
from simple_rl.storage.directory import RunDirectory

# The env's other settings are written only if set, so that a policy's bytes outlive a new one.
FIRST = ("id", "kwargs", "legacy_gym", "repeatable", "atari_100k")


def policy_bytes(
    weights: Arrays,
    settings: PolicySettings,
    codecs: Codecs,
    temperature: float,
    env: Env,
    from_log: bool = False,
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
    return archive.pack("policy", weights, notes | ({"log": True} if from_log else {}))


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
        self.env = Env(**notes["env"])
        self.action_repeat = self.env.action_repeat  # Apply each action for so many steps.
        template = settings.create(self.codecs.layouts, np.random.default_rng(0))
        self.network = trees.from_arrays(template, arrays)
        self.player = acting.player(self.network, Sampling(self.temperature))
        self._from_log = notes.get("log", False)
        self.reset()

    def reset(self, seed: int | None = None, action: Any = None) -> None:
        """Begins an episode. With the env's seed, it samples just as an evaluation would.

        `action` says where the actuators stand, so that the first move keeps `Limits.rate` too.
        """
        seed, codec = secrets.randbits(31) if seed is None else int(seed), self.codecs.action
        standing = None if action is None else codec.encode_one(codec.split(action))
        self._choose = self.player(seeds.derive(seed, "actions"), (), standing)

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        seeing, acting = self.codecs
        arrays = seeing.split(observation, mask=mask)
        if mask is not None and not acting.layout.mask:
            raise ValueError("this policy was trained without action masks, and takes none")
        if mask is not None and not seeing.beside:
            [own] = (field for field in seeing.fields if field.path == (MASK,))
            arrays[own.name] = own.check(flat_mask(mask).reshape(own.shape))
        action = acting.decode(self._choose(seeing.encode_one(arrays)))
        return {name: float(x) for name, x in action.items()} if self._from_log else action


def load_policy(path: str | os.PathLike[str]) -> LoadedPolicy:
    """Loads a policy file, or a run directory's latest policy."""
    return LoadedPolicy(RunDirectory(path).policy if Path(path).is_dir() else Path(path))


def portable(env: Env) -> Env:
    """The env as a policy file names it: not at all, if that would take code or a path."""
    plain = env.id is not None and not names_code(env.id)
    usual = {name: getattr(Env, name) for name in ("repeatable", "given", *HOSTING)}
    env = dataclasses.replace(env, **usual)
    if plain and _is_plain([*env.kwargs.values(), *(env.reset_options or {}).values()]):
        return env
    return dataclasses.replace(env, id=None, kwargs={}, legacy_gym=False, reset_options=None)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return not re.search(r"[/\\]", value)
    return value is None or isinstance(value, int | float)
