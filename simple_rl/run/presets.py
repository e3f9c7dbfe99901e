"""Which preset a run gets when none is named. It goes by the spaces and the source of the steps."""

from typing import NamedTuple

from gymnasium.spaces import Box

from simple_rl.config.binding import Builder
from simple_rl.config.parsing import Binding, Config, Reference
from simple_rl.envs import games
from simple_rl.envs.making import Env
from simple_rl.envs.pool import PoolCache
from simple_rl.run.settings import KNOWN, stored_codecs, stored_config
from simple_rl.spaces import structure
from simple_rl.spaces.images import looks_like_image
from simple_rl.storage.directory import RunDirectory


class Presets(NamedTuple):
    default: str
    ppo: str  # The SimPLe recipe for the same observations.


VECTORS, IMAGES = Presets("general", "base"), Presets("pixels", "images")
PLANT = Presets("plant", "base")
OWN = (
    *("Env.", "Log.", "Eval.", "Saving.", "Baseline.", "Cloning.steps", "SimPLe.seed"),
    *("SimPLe.steps", "SimPLe.n_epochs", "SimPLe.initial_", "SimPLe.real_streams"),
    *("SimPLe.real_workers", "SimPLe.real_steps_per_epoch", "SimPLe.policy_from_model"),
)
INHERITED = "Env.given", "Env.track", "Env.ignore", "Env.action_repeat"


def fitting(asked: Config, pools: PoolCache) -> Presets:
    """The games are known by name. Any other env is opened, to see its spaces."""
    named = asked.value("Env.id") or pools.factory
    if not named:  # The spaces come with the log, or with the episodes.
        if names_log(asked):
            return Presets("log", "log")
        run = RunDirectory(str(asked.value("SimPLe.initial_episodes")))
        return IMAGES if run.begun and stored_codecs(run).observation.images else VECTORS
    settings: Env = Builder(asked, KNOWN).build(Reference("Env", call=True))
    if games.is_atari(settings.id) and settings.kwargs.get("obs_type") != "ram":
        return Presets("arcade", "atari_cpu")
    if "MinAtar/" in (settings.id or ""):
        return Presets("small_arcade", "minatar")
    spaces = pools(settings).spaces
    seen, taken = ([leaf for _, leaf in structure.leaves(space)] for space in spaces[:2])
    if any(map(looks_like_image, seen)):
        return IMAGES
    analog = any(map(_is_continuous, seen)) and all(map(_is_continuous, taken))
    return PLANT if asked.value("Baseline.controller") and analog else VECTORS


def _is_continuous(space: structure.Space) -> bool:
    return isinstance(space, Box) and space.dtype != bool


def inherited(run: RunDirectory) -> dict[str, Binding]:
    """What a run takes over from the one that is its baseline: how it learns, but not where."""
    bindings = stored_config(run).bindings.items()
    return {key: x for key, x in bindings if key in INHERITED or not key.startswith(OWN)}


def names_log(config: Config) -> bool:
    return any(key.startswith("Log.") for key in config.bindings)


def lacks_one(config: Config) -> bool:
    """Whether a config of a log includes no preset, and is no run's whole config either."""
    whole = "SimPLe.trainer" in config.bindings or any(x.ours for x in config.bindings.values())
    return names_log(config) and not whole
